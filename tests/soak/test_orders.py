"""A short run of the soak, so that it stays true."""

import pytest

from tests.soak.orders import soak


@pytest.mark.slow
def test_racing_processes_pay_each_order_once_and_pass_no_cap(any_store, tmp_path):
    assert "30 orders paid once" in soak(any_store, tmp_path, kills=40, orders=40, workers=4)
