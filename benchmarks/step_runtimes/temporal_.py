"""A Temporal workflow of activities, with the default retry policy or, with `attempts`, a limit."""

import asyncio
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client, WorkflowFailureError
from temporalio.common import RetryPolicy, WorkflowIDConflictPolicy
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from step_runtimes import FOLDER, JOB, effect, report


@activity.defn
async def step(number: int) -> int:
    return effect(number)


@workflow.defn
class Job:
    @workflow.run
    async def run(self, steps: int) -> str:
        policy = RetryPolicy(maximum_attempts=JOB.get("attempts", 0))
        for number in range(steps):
            await workflow.execute_activity(
                step, number, start_to_close_timeout=timedelta(seconds=3), retry_policy=policy
            )
        return "completed"


async def main() -> None:
    client, queue = await Client.connect(JOB["address"]), FOLDER.name

    async def run(id: str, steps: int) -> str:
        rejoin = WorkflowIDConflictPolicy.USE_EXISTING
        handle = await client.start_workflow(
            Job.run, steps, id=f"{queue}-{id}", task_queue=queue, id_conflict_policy=rejoin
        )
        try:
            return await handle.result()
        except WorkflowFailureError:
            return "fails"

    # The sandbox would import this module again, and leaving it out only saves Temporal time.
    runner = UnsandboxedWorkflowRunner()
    async with Worker(client, task_queue=queue, workflows=[Job], activities=[step], workflow_runner=runner):
        await report(run)


asyncio.run(main())
