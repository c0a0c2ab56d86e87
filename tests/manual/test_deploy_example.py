"""examples/deploy.py, judged by its cloud's log."""

import asyncio
import itertools
import subprocess
import sys

import pytest

from examples.deploy import Cloud, main
from tests.support import forks
from tests.support.command import ROOT
from tests.support.victims import Nursery, die, fatal_store

PREPARED = ["create server", "migrate", "start CI"]
LOGS = {
    "yes": [*PREPARED, "switch traffic"],
    "cancel": [*PREPARED, "discard CI run", "roll back", "destroy server"],
}


def person(answer):
    chat = iter(["Any news?"])
    return lambda result: answer if result.pending else next(chat, "")


def actions(folder):
    return [entry["action"] for entry in Cloud(folder / "cloud.log").entries()]


async def deploy(folder, answer, store=None, cloud=Cloud):
    return (await main(cloud(folder / "cloud.log", 0.02), store or folder, person(answer))).status


async def die_in_append(folder, answer, at):
    return await deploy(folder, answer, store=fatal_store(folder, at, share=(0, 0.5, 1)[at % 3]))


async def die_after_effect(folder, answer, at):
    class Fatal(Cloud):
        def do(self, *arguments, **details):
            done = super().do(*arguments, **details)
            return die() if len(self.entries()) == at else done

    return await deploy(folder, answer, cloud=Fatal)


@pytest.mark.parametrize(("answer", "log"), [("yes", "yes"), ("cancel", "cancel"), ("no", "cancel")])
async def test_it_deploys_or_undoes_while_it_reports_and_chats(tmp_path, capsys, answer, log):
    assert await deploy(tmp_path, answer) == ("cancelled" if answer == "cancel" else "completed")
    journal = (tmp_path / "deploy.jsonl").read_text()
    assert actions(tmp_path) == LOGS[log] and "Any news?" in journal and "error rate is 0.1%" in journal
    assert ("v2 is live." in capsys.readouterr().out) == (answer == "yes")


@pytest.mark.slow
@pytest.mark.parametrize("answer", LOGS)
@pytest.mark.parametrize("victim", [die_after_effect, die_in_append])
def test_killed_at_any_point_it_does_each_thing_once(tmp_path, victim, answer):
    with Nursery() as nursery:
        for at in itertools.count(1):
            (folder := tmp_path / str(at)).mkdir()
            killed = nursery.start(victim, folder, answer, at).killed()
            assert asyncio.run(deploy(folder, answer)) == ("completed" if answer == "yes" else "cancelled"), at
            assert actions(folder) == LOGS[answer], at
            if not killed:
                break
    assert at > (len(LOGS[answer]) if victim is die_after_effect else 30)


@pytest.mark.slow
def test_the_script_runs_with_no_key_and_takes_typed_lines(tmp_path):
    command, pipes = [sys.executable, "-u", str(ROOT / "examples/deploy.py")], subprocess.PIPE
    with forks.Popen(command, cwd=tmp_path, env={}, stdin=pipes, stdout=pipes, text=True) as process:
        try:
            assert any("Approve switch_traffic?" in line for line in process.stdout)
            print("yes", file=process.stdin, flush=True)
            assert "v2 is live." in process.stdout.read() and process.wait(60) == 0
        finally:
            process.kill()
    assert actions(tmp_path / "deploy-demo") == LOGS["yes"]
