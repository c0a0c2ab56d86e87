"""The workflow of one root session. It runs the activity for each wake-up and each timer, and ends when none is left.

Temporal replays this code, so a change to the commands that it issues needs `workflow.patched`.
"""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError

# A lost worker is replaced at once. A failure that needs a pause names its own.
_RETRY = RetryPolicy(initial_interval=timedelta(milliseconds=100), backoff_coefficient=1)
_LONGEST_TURN = timedelta(days=365)


@dataclass
class Order:
    session_id: str
    activity: str
    heartbeat_timeout: float


@workflow.defn(name="OutlastSession", sandboxed=False)
class SessionWorkflow:
    def __init__(self) -> None:
        self._woken = True

    @workflow.signal
    def wake(self) -> None:
        self._woken = True

    @workflow.run
    async def run(self, order: Order) -> None:
        while self._woken:
            if workflow.info().is_continue_as_new_suggested():
                workflow.continue_as_new(order)
            self._woken = False
            try:
                sleep = await workflow.execute_activity(
                    order.activity,
                    order.session_id,
                    start_to_close_timeout=_LONGEST_TURN,
                    heartbeat_timeout=timedelta(seconds=order.heartbeat_timeout),
                    retry_policy=_RETRY,
                )
            except ActivityError:
                if not self._woken:
                    raise
                continue
            if sleep is not None and not self._woken and workflow.patched("timers"):
                with suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self._woken, timeout=sleep)
                self._woken = True
