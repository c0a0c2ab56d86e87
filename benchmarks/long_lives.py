"""What a session's past costs a new process: python benchmarks/long_lives.py [STEPS...]

Each session is made by real turns of ten steps, each turn with a request id, and compacts at 20,000 tokens. A copy of
it is opened by a new process, which runs one more turn. The figure is the CPU time of that `run`, without imports.
It is the mean at eight lengths, ten turns apart, so that it depends neither on how full the context happens to be nor
on how long ago a snapshot was saved. Each length is the best of two processes.

`attachments` has one of 2 MB in each turn, and is then compacted until the model is sent the last few.
`guard` is one more call in a scope that has had that many. `read_result` counts the bytes read for one page.
`step` is the CPU of a step in one turn of 1,000 steps, the best of five, with snapshots and without.
Journals are made with no syncs, which changes none of their bytes. Only the file store is measured.
"""

import asyncio
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

from outlast import Agent, Attachment, Guard, Limits, ToolCall
from outlast.journal import FileStore
from outlast.journal.disk import Disk
from outlast.messages import Reply, Text, ToolMessage, UserMessage, text_of
from outlast.runtime.sessions import snapshots
from outlast.testing import ScriptedModel

STEPS_IN_A_TURN = 10


class UnsyncedDisk(Disk):
    async def offload(self, function, *arguments, **_):
        return function(*arguments)

    def sync(self, descriptor):
        pass

    def sync_folder(self, path):
        pass


class CountingStore(FileStore):
    bytes_read = blobs_read = 0

    async def read(self, session_id, offset=0):
        self.bytes_read += len(lines := await super().read(session_id, offset))
        return lines

    async def get_blob(self, root_id, name):
        self.blobs_read += 1
        return await super().get_blob(root_id, name)


class Working(ScriptedModel):
    """Ends a turn with every nth reply, and calls `look_up` in the others."""

    def __init__(self, every):
        super().__init__([])
        self.every = every

    async def reply(self, request, on_text):
        if request.purpose == "summary":
            return Reply((Text("A summary."),))
        if (request.replies + 1) % self.every == 0:
            return Reply((Text("Done."),))
        return Reply((ToolCall(f"c{request.replies}", "look_up", {"order": request.replies}),), "tool_use")


async def look_up(order: int) -> str:
    return f"Order {order} has shipped. " * 10


def agent(every=STEPS_IN_A_TURN):
    return Agent(Working(every), tools=[look_up], limits=Limits(context_tokens=20_000))


async def measured(kind, folder):
    """Runs in the new process."""
    store, worker = CountingStore(folder), agent(1 if kind == "attachments" else STEPS_IN_A_TURN)
    began = time.process_time()
    if kind == "guard":
        await Guard(store).call(look_up, {"order": -1}, scope="s", call_id="last")
    else:
        assert (await worker.run("Go on.", session="s", request_id="last", store=store)).output == "Done."
    print(1000 * (time.process_time() - began), store.blobs_read)


def in_new_process(kind, folder):
    """Milliseconds of CPU, and the number of blobs read."""
    results = []
    for _ in range(2):
        with tempfile.TemporaryDirectory() as copy:
            shutil.copytree(folder, copy, dirs_exist_ok=True)
            command = [sys.executable, __file__, "--measure", kind, copy]
            results.append(tuple(map(float, subprocess.check_output(command).split())))
    return min(results)


async def turns(folder, lengths):
    session, done = agent().session("s", store=FileStore(folder, UnsyncedDisk())), 0
    for steps in lengths:
        samples = []
        for sample in range(8):
            while done < steps // STEPS_IN_A_TURN + 10 * sample:
                await session.run("Go on.", f"request-{(done := done + 1)}")
            samples.append(in_new_process("turn", folder)[0])
        print(f"one more turn after {steps:,} steps: {statistics.mean(samples):.1f} ms", flush=True)


async def attachments(folder):
    session, done = agent(every=1).session("s", store=FileStore(folder, UnsyncedDisk())), 0
    for count in 20, 200:
        while (done := done + 1) <= count:
            await session.run([Attachment(os.urandom(2 * 2**20), "image/png")])
        await session.compact(summarize=False)
        time_taken, blobs = in_new_process("attachments", folder)
        done -= 1
        print(f"one more turn after {count} attachments: {time_taken:.1f} ms, {blobs:.0f} of them live", flush=True)


async def guard(folder):
    guarded, done = Guard(FileStore(folder, UnsyncedDisk())), 0
    for count in 1, 10_000:
        while done < count:
            await guarded.call(look_up, {"order": (done := done + 1)}, scope="s", call_id=f"c{done}")
        print(f"one more guarded call after {count:,}: {in_new_process('guard', folder)[0]:.1f} ms", flush=True)


async def read_result(folder):
    store = CountingStore(folder, UnsyncedDisk())

    async def fetch() -> str:
        return "x" * 50_000

    def read_on(request):
        cut = next(text_of(each.content) for each in request.messages if isinstance(each, ToolMessage))
        store.bytes_read = 0
        return [ToolCall("r", "read_result", {"id": int(re.search(r"id=(\d+)", cut)[1]), "offset": 1000})]

    def report(request):
        assert not isinstance(request.messages[-1], UserMessage) and not request.messages[-1].is_error
        print(f"a page of read_result, among 200 results of 50 KB: {store.bytes_read / 1000:.0f} KB read", flush=True)
        return "Done."

    model = ScriptedModel([*[[ToolCall("f", "fetch", {})]] * 200, read_on, report])
    await Agent(model, tools=[fetch], limits=Limits(result_chars=1000)).run("Go.", session="s", store=store)


async def step(folder):
    best, default = {}, snapshots.TAIL_BYTES
    for number in range(10):
        snapshots.TAIL_BYTES = 2**60 if number % 2 else default
        worker, began = Agent(Working(1000), tools=[look_up], limits=Limits(steps=None)), time.process_time()
        await worker.run("Go.", session=f"s{number}", store=FileStore(folder, UnsyncedDisk()))
        best[number % 2] = min(best.get(number % 2, 1e9), 1000 * (time.process_time() - began))
    snapshots.TAIL_BYTES = default
    print(f"a step without its syncs: {best[0]:.0f} µs with snapshots, {best[1]:.0f} µs without", flush=True)


def main():
    if sys.argv[1:2] == ["--measure"]:
        return asyncio.run(measured(*sys.argv[2:]))
    lengths = sorted(map(int, sys.argv[1:])) or [1000, 20_000, 100_000]
    for workload in step, read_result, attachments, guard, lambda folder: turns(folder, lengths):
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(workload(folder))


if __name__ == "__main__":
    main()
