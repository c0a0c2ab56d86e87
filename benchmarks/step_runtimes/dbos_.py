"""A DBOS workflow on SQLite, with its default settings."""

import asyncio

from dbos import DBOS, SetWorkflowID

from step_runtimes import FOLDER, effect, report

DBOS(
    config={
        "name": "steps",
        "system_database_url": f"sqlite:///{FOLDER}/dbos.sqlite",
        "application_version": "1",
        "enable_otlp": False,
        "log_level": "WARNING",
    }
)


@DBOS.step()
async def step(number: int) -> int:
    return effect(number)


@DBOS.workflow()
async def job(steps: int) -> str:
    for number in range(steps):
        await step(number)
    return "completed"


async def run(id: str, steps: int) -> str:
    if await DBOS.get_workflow_status_async(id):  # `launch` has begun to recover it.
        return await (await DBOS.retrieve_workflow_async(id)).get_result()
    with SetWorkflowID(id):
        return await job(steps)


async def main() -> None:
    DBOS.launch()
    await report(run)
    await asyncio.to_thread(DBOS.destroy)


asyncio.run(main())
