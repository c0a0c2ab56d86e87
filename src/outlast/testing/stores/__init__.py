"""The tests that every `Store` must pass. They need pytest, and pytest-asyncio with `asyncio_mode = "auto"`."""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}.{name}" for name in ("data", "journals", "ledger", "lists", "processes", "writing"))
)

from outlast.testing.stores.data import DataTests  # noqa: E402
from outlast.testing.stores.journals import head  # noqa: E402
from outlast.testing.stores.ledger import LedgerTests  # noqa: E402
from outlast.testing.stores.lists import ListTests  # noqa: E402
from outlast.testing.stores.processes import ProcessTests  # noqa: E402
from outlast.testing.stores.writing import WritingTests  # noqa: E402

__all__ = ["OneProcessContract", "StoreContract"]


class OneProcessContract(WritingTests, ListTests, DataTests, LedgerTests):
    """The part of `StoreContract` that starts no process, for a store that lives in memory."""

    @pytest.fixture
    def store(self, open_store):
        return open_store()

    @pytest.fixture
    def other(self, open_store):
        """The same journals, as another process would see them."""
        return open_store()

    @pytest.fixture
    async def writer(self, store):
        writer = await store.acquire("s")
        yield writer
        await writer.release()

    @pytest.fixture
    async def log(self, writer):
        log = await writer.open("s", 0)
        await log.append(head())
        yield log
        await log.close()


class StoreContract(OneProcessContract, ProcessTests):
    """Subclass it under a name that begins with `Test`, and define two fixtures.

    `open_store` is a function that gives a new `Store` object on one store, which is empty when the test begins. It is
    also called in forked processes. `holds_text` is a function that tells whether a text is anywhere in its storage.
    """
