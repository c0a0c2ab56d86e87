"""The histories that later rewinds go back to. Keeping one at every checkpoint would cost too much."""

from collections import Counter
from collections.abc import Iterable

from msgspec import Struct

from outlast import events as ev
from outlast.core.operations.phases import Inconsistent
from outlast.core.state.history import ModelHistory


class CheckpointNotKept(Exception):
    """A rewind names a checkpoint whose history was not kept. Fold again, with it among `Rewinds.to`."""


class Rewinds(Struct):
    expected: dict[int, int] = {}
    """For each checkpoint, how many rewinds to it are still to come."""
    kept: dict[int, tuple[ModelHistory, ev.Configured]] = {}

    @classmethod
    def to(cls, checkpoints: Iterable[int]) -> "Rewinds":
        return cls(dict(Counter(checkpoints)))

    def passed(self, checkpoint: int, history: ModelHistory, configured: ev.Configured) -> None:
        if checkpoint in self.expected:
            self.kept[checkpoint] = (history.without(()), configured)

    def take(self, checkpoint: int) -> tuple[ModelHistory, ev.Configured]:
        if checkpoint not in self.expected:
            raise CheckpointNotKept
        if checkpoint not in self.kept:
            raise Inconsistent(f"event {checkpoint} is no checkpoint")
        self.expected[checkpoint] -= 1
        if self.expected[checkpoint]:
            return self.kept[checkpoint]
        del self.expected[checkpoint]
        return self.kept.pop(checkpoint)
