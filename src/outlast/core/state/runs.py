"""The fold of a session's writers: how the last one stopped, and how long each ran."""

from msgspec import Struct

from outlast import events as ev

SignOfLife = ev.Replied | ev.CallStarted | ev.CallResult | ev.BodyEntered | ev.BodyFailed | ev.TaskCancelled


class Runs(Struct):
    last_stop: ev.InFlightEnd | None = None
    """How the last run ended. None while one is going on, and also if its process died."""
    current: ev.InFlightStart | None = None
    last_sign_of_life: SignOfLife | None = None
    """If its process has died, the run is taken to have lasted until this."""
    suspending: ev.SuspendRequested | None = None
    trace: str | None = None

    def started(self, event: ev.InFlightStart) -> float:
        """Returns how many seconds the run before it took, if that one died."""
        seconds = self._close(self.last_sign_of_life)
        self.last_stop, self.current, self.trace = None, event, event.trace or self.trace
        return seconds

    def stopped(self, event: ev.InFlightEnd) -> float:
        """Returns how many seconds it took."""
        self.last_stop = event
        return self._close(event)

    def _close(self, last: ev.Event | None) -> float:
        start, self.current, self.last_sign_of_life, self.suspending = self.current, None, None, None
        if not (start and last):
            return 0
        return max(0.0, (last.ts - start.ts).total_seconds()) if last.elapsed is None else last.elapsed
