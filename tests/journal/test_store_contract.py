"""Our stores keep the contract that ships with the package."""

from functools import partial

import pytest

from outlast import UsageError
from outlast.journal import FileStore, SessionQuery, open_store
from outlast.journal.disk import Disk
from outlast.testing.stores import OneProcessContract, StoreContract
from tests.simulation.database import SimulatedDatabase
from tests.support import stores

for name in (
    "mail_that_outlives_the_maker_of_its_session_is_listed_and_answered",
    "a_waiting_runner_learns_of_mail_a_crash_and_a_time",
):
    pytest.mark.slow(getattr(StoreContract, f"test_{name}"))


class TestBuiltInStores(StoreContract):
    @pytest.fixture
    def open_store(self, any_store):
        return partial(stores.open_store, any_store)

    @pytest.fixture
    def holds_text(self, any_store):
        return partial(stores.holds_text, any_store)


class TestTheSimulationsDatabase(OneProcessContract):
    @pytest.fixture
    def disk(self):
        disk, database = Disk(), SimulatedDatabase()
        disk.database = lambda home: database
        return disk

    @pytest.fixture
    def open_store(self, tmp_path, disk):
        return partial(FileStore, tmp_path / "store", disk)

    @pytest.fixture
    def holds_text(self, tmp_path, disk):
        tables = disk.database("").connection
        return lambda text: stores.holds_text(str(tmp_path), text) or text.encode() in tables.serialize()


@pytest.mark.parametrize("bad", [{"limit": 0}, {"states": ["nice"]}, {"after": "s"}, {"after": "9" * 30 + "~s"}])
def test_a_bad_query_is_refused(bad):
    with pytest.raises(UsageError):
        SessionQuery(**bad)


def test_a_store_that_is_not_whole_is_told_what_it_lacks():
    class Partial:
        acquire = read = None

    with pytest.raises(UsageError, match=r"not a Partial, which lacks locate, read_line, .*sessions, claim"):
        open_store(Partial())
