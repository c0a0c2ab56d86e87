"""The inputs that `make fuzz` starts from, run without the fuzzer."""

import pytest

from tests.fuzz import targets


@pytest.mark.slow
@pytest.mark.parametrize("name", ["reader", "scanner", "history"])
def test_each_target_passes_on_its_seeds(name, tmp_path):
    target, seeds = getattr(targets, name)(tmp_path)
    assert seeds
    for seed in seeds:
        target(seed)
