"""The file store's database in memory, which knows what a power cut may take."""

import sqlite3

from outlast.journal.folder_database import MemoryDatabase
from tests.simulation.loop import current


class SimulatedDatabase(MemoryDatabase):
    """No commit is synced, so a power cut leaves it as it was after any one of them."""

    def __init__(self):
        super().__init__()
        self._commits = [self.connection.serialize()]

    async def transact(self, work, *, write=True):
        changes = self.connection.total_changes
        result = await super().transact(work, write=write)
        if self.connection.total_changes != changes:
            self._commits.append(self.connection.serialize())
            if process := current.get():
                process.point(4)
        return result

    def lose_power(self, random):
        """Returns how many commits were lost."""
        lost = random.randrange(len(self._commits))
        self._commits = [self._commits[-1 - lost]]
        # A connection crashes if it runs a statement that it had cached before `deserialize`.
        self.connection = sqlite3.connect(":memory:", isolation_level=None)
        self.connection.deserialize(self._commits[0])
        return lost
