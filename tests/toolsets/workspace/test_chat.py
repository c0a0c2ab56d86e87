"""The coding agent, from the command line."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import forks
from tests.support.command import ROOT, Outlast, wait_for
from tests.support.strict_server import MODELS, Call, StrictServer
from tests.toolsets.workspace.rig import BUILD, BUILT, runs, shell, write

CHAT = "chat", "--workspace", ".", "--model", MODELS["openai-chat"], "-s", "s"


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_chat_takes_its_build_up_again_and_its_files_can_be_rewound(folder, number):
    with StrictServer([[Call(*write("f", "x")), Call(*shell(BUILD))], "It failed."]) as server:
        outlast = Outlast(folder, preload=[forks.PROVIDERS], **server.env())
        try:
            with outlast.started(*CHAT) as process:
                print("Build it.\ny", file=process.stdin, flush=True)
                wait_for(runs, process)
                process.send_signal(number)
                advice = process.communicate()[1]
        finally:
            Path("go").touch()
        resumed = outlast(*CHAT) if number == signal.SIGKILL else outlast.follow(advice, "chat")
    assert "Needs approval" in advice and resumed.stdout == "It failed.\n"
    assert server.requests[-1].last.text == BUILT and len(runs()) == 1 and server.refusals == []
    rewound = outlast("rewind", "s", "2", "--files").stdout
    assert f"Restored {folder}/f\nNot taken back: {BUILD}\n" in rewound and not Path("f").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [([], "Name an agent"), (["--workspace", "."], "needs --model"), (["--workspace", ".", "-A", "a:b"], "not both")],
)
def test_chat_says_what_it_lacks(folder, options, cause):
    assert cause in Outlast(folder)("chat", *options, code=2).stderr


def test_the_example_runs_its_checks_unasked_and_nothing_else(folder):
    with StrictServer([Call(*shell("git status")), Call(*shell("git status; touch x"))]) as server:
        outlast = Outlast(folder, preload=[forks.PROVIDERS], OUTLAST_MODEL=MODELS["openai-chat"], **server.env())
        waiting = outlast("run", "Look.", "-A", f"{ROOT}/examples/coding_agent.py:agent", code=3).stderr
    assert server.requests[-1].last.text.startswith("Exit status") and "touch x" in waiting and not Path("x").exists()


@pytest.mark.slow
def test_the_demo(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "outlast.cli", "demo", "build"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "kill -9" in done.stdout and "the build ran once" in done.stdout
    assert "Exit status 0.\ncompiling version 1.5\n42 tests passed" in done.stdout
