"""The `outlast` command, as real processes."""

import json
import os
import pty
import re
import signal
import subprocess
from importlib.metadata import version
from urllib.parse import urlsplit

import pytest

from outlast.cli.advice import without_password
from tests.support.command import EXECUTABLE, ROOT, Outlast, wait_for
from tests.support.strict_server import PNG

AGENTS = ROOT / "tests/support/cli_agents.py"
A = ("-A", f"{AGENTS}:agent")
NASTY = "[bold]x[/nope] \x1b[2J\x9b\x07\r\u202e"


@pytest.fixture
def outlast(tmp_path):
    return Outlast(tmp_path, preload=["outlast.journal.postgres", "outlast.testing"])


def calls(*names, to="a"):
    return json.dumps([[name, {"to": to}] for name in names])


def delegating(name, prompt):
    return json.dumps([[name, {"message": prompt}]])


def ledger(outlast):
    path = outlast.folder / "ledger"
    return path.read_text().split() if path.exists() else []


def crash(outlast, session, prompt, *options, entries=1):
    wanted = len(ledger(outlast)) + entries
    with outlast.started("run", prompt, "-s", session, *A, *options, HOLD="1") as process:
        wait_for(lambda: len(ledger(outlast)) == wanted, process)


def test_the_answer_alone_goes_to_standard_output(outlast):
    done = outlast("run", calls("pay"), *A)
    assert done.stdout == "Got: paid a\n"
    assert '→ pay  {"to":"a"}' in done.stderr and "✓ pay  paid a" in done.stderr and "paying" in done.stderr
    [listed] = outlast.json("ls")
    assert f"Session {listed['id']}" in done.stderr and listed["state"] == "completed"


def test_one_place_for_both_streams_gets_the_answer_once(outlast):
    for _ in range(2):  # The second time, it is the recorded result.
        with outlast.started("run", "hi", "-s", "s", "--request-id", "r", *A, stderr=subprocess.STDOUT) as process:
            assert process.communicate()[0].count("Got: hi") == 1


def test_a_prompt_on_standard_input_with_an_attachment(outlast):
    (outlast.folder / "a.png").write_bytes(PNG)
    result = outlast.json("run", "--attach", "a.png", *A, input="\ufeffone\r\ntwo\r\n")
    assert (result["status"], result["output"]) == ("completed", "Got: one\ntwo in 2 parts")
    assert result["usage"]["input_tokens"] == 0


def test_typed_output_is_json(outlast):
    assert json.loads(outlast("run", "hi", "-s", "s", "-A", f"{AGENTS}:typed").stdout) == {"cents": 5}
    assert outlast.json("resume", "s", "-A", f"{AGENTS}:typed")["output"] == {"cents": 5}


def test_a_dropped_reply_is_marked_and_stays_out_of_the_answer(outlast):
    done = outlast("run", "hi", *A, FAILURES="1")
    assert done.stdout == "Got: hi\n" and re.search(r"Half a sent\n.*Dropping that reply.*\nGot: hi", done.stderr)


def test_a_model_error_prints_the_way_on(outlast):
    failed = outlast("run", "hi", *A, FAILURES="1", KIND="fatal", code=1)
    assert "cut \\u001b[2J" in failed.stderr
    assert outlast.follow(failed.stderr, "resume").stdout == "Got: hi\n"


def test_the_printed_commands_continue_a_waiting_turn(outlast, any_store):
    store = any_store if "://" in any_store else f"{any_store} it's $HOME"
    outlast.env["PGPASSWORD"] = urlsplit(any_store).password or ""
    waiting = outlast("run", delegating("helper", calls("big")), "-s", "s", *A, "--store", store, code=3)
    [question] = outlast.json("pending", "--store", store)
    assert (question["root"], question["kind"], question["arguments"]) == ("s", "approval", {"to": "a"})
    assert re.search(r"s +clerk +waiting .* 1 to decide", outlast("ls", "--store", store).stdout)
    assert f"└─ {question['session_id']}: waiting" in outlast("show", "s", "--store", store).stdout
    assert ledger(outlast) == []

    outlast.follow(waiting.stderr, "approve")
    assert "not pending" in outlast.follow(waiting.stderr, "deny", code=1).stderr
    assert "paid a" in outlast.follow(waiting.stderr, "resume").stdout
    assert ledger(outlast) == ["a"]


def test_a_denial_reaches_the_model(outlast):
    [question] = outlast.json("run", calls("big"), "-s", "s", *A, code=3)["pending"]
    outlast("deny", "s", question["id"], "--reason", "too much")
    assert "too much" in outlast("resume", "s", *A).stdout and ledger(outlast) == []


def test_no_password_is_printed(outlast, postgres_url):
    printed = outlast("run", calls("big"), "-s", "s", *A, "--store", postgres_url, code=3).stderr
    printed += outlast("show", "s", "--store", postgres_url).stdout + outlast("pending", "--store", postgres_url).stdout
    assert urlsplit(postgres_url).password not in printed and "PGPASSWORD" in printed


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("postgresql://u:p%40?w@h:1/d?sslmode=require", "postgresql://u@h:1/d?sslmode=require"),
        ("postgres://h:1/d?pass%77ord=x&sslpassword=y", "postgres://h:1/d"),
        ("a:b@c?password=d", "a:b@c?password=d"),
    ],
)
def test_a_store_loses_only_its_password(given, shown):
    assert without_password(given) == shown


def test_show_foretells_what_resume_does(outlast, any_store):
    outlast.env["OUTLAST_STORE"] = any_store
    names = ("pay", "again", "asks", "checked", "big")
    crash(outlast, "s", json.dumps([[name, {"to": name}] for name in names]), entries=4)
    while (shown := outlast.json("show", "s"))["state"] == "running":
        pass  # PostgreSQL learns of the death a moment later.
    plans = {finding["tool"]: finding["on_resume"] for finding in shown["in_flight"]}
    assert shown["state"] == "crashed"
    assert plans["pay"].startswith("does not run it again") and plans["again"].startswith("runs it again")
    assert plans["asks"].startswith("waits for a person") and plans["checked"].startswith("asks the tool's verify")
    assert {question["tool"] for question in outlast.json("pending")} == set(names)

    questions = {question["tool"]: question["id"] for question in outlast.json("resume", "s", *A, code=3)["pending"]}
    assert set(questions) == {"asks", "big"} and ledger(outlast)[4:] == ["again"]
    outlast("resolve", "s", questions["asks"], "--not-happened")
    assert "known not to have happened" in outlast("show", "s").stdout
    outlast("resume", "s", *A, code=3)
    assert ledger(outlast)[4:] == ["again", "asks"]


def test_show_follows_a_crash_down_the_tree(outlast):
    crash(outlast, "s", delegating("helper", delegating("inner", calls("pay"))))
    shown = outlast("show", "s").stdout
    helper, inner = re.search(r"└─ (helper-\w+): crashed\n +└─ (inner-\w+): crashed", shown).groups()
    assert f'pay {{"to":"a"}} in {inner}\n    It started and has no result' in shown
    assert f"sub-agent of {helper}" in outlast("show", inner).stdout

    (outlast.folder / f".outlast/{inner}.jsonl").unlink()
    shown = outlast("show", "s").stdout
    assert f"{inner}: missing" in shown and "cannot be read" in shown


def test_resume_all_passes_over_trouble(outlast):
    for session in ("a-damaged", "b-crashed"):
        crash(outlast, session, calls("again", to=session))
    journal = outlast.folder / ".outlast/a-damaged.jsonl"
    journal.write_text(journal.read_text().replace('"type":"call_started"', "oops"))
    for session, agent in (("c-mail", "agent"), ("d-other", "limited"), ("e-done", "agent")):
        outlast("run", "hi", "-s", session, "-A", f"{AGENTS}:{agent}")
    outlast("send", "c-mail", input="more")
    outlast("send", "d-other", "more")
    with outlast.started("run", calls("pay"), "-s", "f-busy", *A, HOLD="1") as process:
        wait_for(lambda: len(ledger(outlast)) == 3, process)
        outlast("resume", "f-busy", *A, code=7)
        results = map(json.loads, outlast("resume", "--all", "--json", *A, code=1).stdout.splitlines())
    assert [(result["session_id"], result["status"]) for result in results] == [
        ("a-damaged", "error"),
        ("b-crashed", "completed"),
        ("c-mail", "completed"),
    ]
    shown = outlast("show", "a-damaged", code=1)
    assert "→ again" in shown.stdout and "outlast salvage" in shown.stderr
    assert [question["root"] for question in outlast.json("pending", code=1)] == ["f-busy"]


@pytest.mark.parametrize("how", ["signal", "command"])
def test_cancelling(outlast, how):
    with outlast.started("run", calls("pay"), "-s", "s", *A, HOLD="1") as process:
        wait_for(lambda: ledger(outlast), process)
        process.send_signal(signal.SIGINT) if how == "signal" else outlast("cancel", "s")
        assert "The turn was cancelled." in process.communicate()[1] and process.returncode == 5
    outlast("resume", "s", *A, code=5)
    assert "nothing was cancelled" in outlast("cancel", "s").stdout


@pytest.mark.parametrize("how", ["signal", "command"])
def test_suspending_lets_the_tool_finish(outlast, how):
    with outlast.started("run", calls("pay"), "-s", "s", *A, HOLD="1") as process:
        wait_for(lambda: ledger(outlast), process)
        process.terminate() if how == "signal" else outlast("suspend", "s", "--grace", "100")
        wait_for(lambda: '"suspend"' in (outlast.folder / ".outlast/s.jsonl").read_text(), process)
        (outlast.folder / "go").touch()
        advice = process.communicate()[1]
    assert process.returncode == 4
    assert outlast.follow(advice, "resume").stdout == "Got: paid a\n" and ledger(outlast) == ["a"]


def test_a_limit_has_its_own_code(outlast):
    assert "stopped: steps" in outlast("run", calls("pay"), "-A", f"{AGENTS}:limited", code=6).stderr


def test_chat_asks_in_place(outlast):
    typed = ["hi", calls("big"), "what?", "yes", calls("big", to="b"), "n", "not b", calls("big", to="c"), "l"]
    done = outlast("chat", "-s", "s", *A, input="\n".join(typed), code=3)
    assert done.stdout.splitlines()[:2] == ["Got: hi", "Got: paid a"] and "not b" in done.stdout
    assert outlast("chat", "-s", "s", *A, input="y\n").stdout == "Got: paid c\n"
    assert ledger(outlast) == ["a", "c"]


def test_chat_resumes_a_crash_and_takes_the_resolution(outlast):
    crash(outlast, "s", calls("asks"))
    assert outlast("chat", "-s", "s", *A, input="h\nreceipt 9\n").stdout == "Got: receipt 9\n"
    assert ledger(outlast) == ["a"]


def test_changing_a_session(outlast, any_store):
    outlast.env["OUTLAST_STORE"] = any_store
    outlast("chat", "-s", "s", *A, input="".join(f"{word} {'x' * 4000}\n" for word in ("one", "two", "three")))
    timeline = outlast.json("show", "s")["timeline"]
    _, second, third = (entry["seq"] for entry in timeline if entry["title"].startswith("Checkpoint"))
    prompt = next(entry["seq"] for entry in timeline if entry["kind"] == "user")
    outlast("fork", "s", third, "copy")
    outlast("compact", "copy", "--excerpts")
    outlast("compact", "s", *A)
    outlast("withhold", "s", prompt)
    assert "is not a checkpoint" in outlast("rewind", "s", prompt, code=2).stderr
    outlast("rewind", "s", second)
    outlast("end", "s")
    shown, copy = outlast("show", "s").stdout, outlast("show", "copy", "--full").stdout
    for words in ("A summary.", f"Event {prompt} withheld", f"Rewound to checkpoint {second}", "--full shows all"):
        assert words in shown
    assert "Forked from s" in copy and "compacted" in copy and "three" not in copy and "x" * 4000 in copy
    assert [summary["id"] for summary in outlast.json("ls", "--state", "ended")] == ["s"]
    assert "has ended" in outlast("send", "s", "hi", code=1).stderr


def test_text_stays_text(outlast):
    runs = [outlast("run", calls("pay", "big", to=NASTY), "-s", "s", *A, code=3), outlast("pending")]
    runs += [outlast("run", NASTY, "-s", "s", *A), outlast("show", "s"), outlast("show", "s", "--json")]
    runs += [outlast("run", "hi", "-A", f"{NASTY}:x", code=2), outlast("ls", f"--{NASTY[:-1]}", code=2)]
    for done in runs:
        assert "[bold]x[/nope]" in done.stdout + done.stderr
        assert not re.search("[\x1b\x9b\x07\u202e]", done.stdout + done.stderr), done
    assert NASTY in [entry.get("body") for entry in json.loads(runs[4].stdout)["timeline"]]


def test_a_closed_pipe_is_quiet_and_stops_nothing(outlast):
    reader, writer = os.pipe()
    os.close(reader)
    with outlast.started("run", calls("pay"), "-s", "s", *A, stdout=writer, stderr=writer) as process:
        assert process.wait() == 0
    with outlast.started("show", "s", stdout=writer) as process:
        assert (process.communicate()[1], process.returncode) == ("", 0)
    os.close(writer)


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (("run", "hi", "-A", "nowhere:agent"), 2, "No module named 'nowhere'"),
        (("run", "hi", "-A", f"{AGENTS}:tools"), 2, "not an Agent"),
        (("run", "hi", "--attach", "none.png", *A), 2, "Cannot read the attachment"),
        (("run", "hi", "--request-id", "r", *A), 2, "needs --session"),
        (("run", *A), 2, "empty"),
        (("resume", *A), 2, "--all"),
        (("resume", "s", *A), 1, "no session s"),
        (("show", "../s"), 2, "not a session id"),
        (("show", "s"), 1, "no session s"),
        (("ls", "--state", "asleep"), 2, "not a state"),
        (("ls", "--store", AGENTS), 1, "Not a directory"),
        (("resolve", "s", "x"), 2, "either --happened"),
        (("suspend", "s", "--grace", "nan"), 2, "seconds"),
        (("compact", "s"), 2, "--excerpts"),
    ],
)
def test_a_mistake_gets_a_sentence(outlast, arguments, code, words):
    assert words in outlast(*arguments, code=code).stderr.splitlines()[-1]
    assert not list(outlast.folder.iterdir())


@pytest.mark.parametrize(("arguments", "missing"), [(["show"], "argument"), (["run", "hi"], "option")])
def test_a_missing_argument_is_named(outlast, arguments, missing):
    assert f"Missing {missing}" in outlast(*arguments, code=2).stderr


@pytest.mark.parametrize("command", ["--help", "ls"])
def test_no_heavy_library_is_imported(outlast, command):
    imported = set(re.findall(r"\| +([a-z]\w*)", outlast(command, PYTHONPROFILEIMPORTTIME="1").stderr))
    assert "outlast" in imported
    assert not imported & {"anthropic", "openai", "psycopg", "fastapi", "temporalio", "mcp"}


def test_version(outlast):
    assert outlast("--version").stdout == f"outlast {version('outlast')}\n"


def test_what_a_tools_subprocess_prints_is_progress(outlast):
    done = outlast("run", calls("pay"), *A, "--json")
    assert json.loads(done.stdout)["output"] == "Got: paid a" and "from a program" in done.stderr


def test_a_terminal_that_closes_stops_no_turn(outlast):
    terminal, device = pty.openpty()
    with outlast.started("run", calls("pay"), *A, stderr=device, HOLD="1") as process:
        wait_for(lambda: ledger(outlast), process)
        os.close(terminal)
        os.close(device)
        (outlast.folder / "go").touch()
        assert (process.communicate()[0], process.returncode) == ("Got: paid a\n", 0)


def test_an_answer_that_cannot_be_written_is_an_error_and_is_kept(outlast):
    with open(os.devnull) as unwritable, outlast.started("run", "hi", "-s", "s", *A, stdout=unwritable) as process:
        assert "outlast: Cannot write to standard output" in process.communicate()[1] and process.returncode == 1
    assert outlast("resume", "s", *A).stdout == "Got: hi\n"


def test_a_turn_runs_with_its_standard_streams_closed(outlast):
    command = ["sh", "-c", '"$@" <&- >&- 2>&-', "sh", EXECUTABLE, "run", calls("pay"), "-s", "s", *A]
    subprocess.run(command, cwd=outlast.folder, env=outlast.env, check=True)
    assert outlast("resume", "s", *A).stdout == "Got: paid a\n"


@pytest.mark.parametrize(
    ("file", "source", "given", "complaint"),
    [
        ("desk.py", AGENTS.read_text(), "typo/desk.py", "there is no file typo/desk.py"),
        ("email.py", AGENTS.read_text(), "email.py", "another module is called 'email'"),
        ("desk.py", "import os\nos.environ['NO_SUCH']", "desk", "desk.py, line 2"),
        ("desk.py", "raise SystemExit(0)", "desk", "SystemExit"),
    ],
    ids=["missing", "shadowed", "raises", "exits"],
)
def test_an_agent_that_cannot_be_loaded_says_why(outlast, file, source, given, complaint):
    (outlast.folder / file).write_text(source)
    assert complaint in outlast("run", "hi", "-A", f"{given}:agent", code=2).stderr


def test_pending_refuses_an_empty_id(outlast):
    assert "not a session id" in outlast("pending", "", code=2).stderr


def test_a_tool_that_exits_does_not_pass_for_a_completed_turn(outlast):
    source = "\nimport sys\nasync def leave(): sys.exit(0)\nagent = Agent(Obedient(), tools=[leave])\n"
    (outlast.folder / "desk.py").write_text(AGENTS.read_text() + source)
    assert "called exit(0)" in outlast("run", '[["leave", {}]]', "-s", "s", "-A", "desk:agent", code=1).stderr
    assert "[unknown]" in outlast("resume", "s", "-A", "desk:agent").stdout


@pytest.fixture
def booked(outlast):
    """The agent's option, for a session `t` whose resumable call has booked and waits for its callback."""
    shipper = ("-A", f"{AGENTS}:shipper")
    outlast("run", calls("ship"), "-s", "t", *shipper, code=3)
    asked = outlast("pending").stdout
    assert "[masked]" in asked and "~cb" not in asked + outlast("pending", "--json").stdout
    outlast.follow(asked, "approve")
    outlast("resume", "t", *shipper, code=3)
    return shipper


def test_waits_are_shown_as_healthy_and_each_has_its_verb(outlast, booked):
    [token], shown = ledger(outlast), outlast("show", "t").stdout
    assert "Step book (pay)" in shown and "Callback pickup of ship, until" in shown and "unknown" not in shown
    assert token not in shown + outlast("show", "t", "--json").stdout
    assert outlast.json("show", "t", "--tokens")["waits"][0]["token"] == token
    assert "wakes at" in outlast("ls").stdout and outlast.json("pending") == []
    assert "not JSON" in outlast("complete", token, "{", code=2).stderr
    outlast("complete", token, '{"kg": 2}')
    for _ in range(2):
        outlast("signal", "t", "dock", "--text", "7", "--request-id", "1")
    assert "How many?" in outlast("resume", "t", *booked, code=3).stderr
    [question] = outlast.json("pending")
    assert "does not fit" in outlast("answer", "t", question["id"], "--text", "3", code=2).stderr
    outlast("answer", "t", question["id"], "-", input="\ufeff3\r\n")
    assert json.loads(outlast("resume", "t", *booked).stdout.removeprefix("Got: ")) == [{"kg": 2}, "7", 3]


def test_a_failed_undo_can_be_abandoned_and_followed_up(outlast, booked):
    outlast("complete", *ledger(outlast), "--error", "No lorry.")
    asked = outlast("resume", "t", *booked, code=3).stderr
    assert "Undo book" in outlast("show", "t").stdout
    outlast.follow(asked, "deny")
    assert "partly done" in outlast("resume", "t", *booked).stdout
    [partial] = outlast.json("pending")
    assert "Go on with" in outlast("resolve", "t", partial["id"], "--happened", "--follow-up").stdout


def test_a_newer_journal_is_listed_and_shown_as_far_as_it_can_be_read(outlast):
    outlast("run", "Hello", "-s", "t", *A)
    with open(outlast.folder / ".outlast/t.jsonl", "a") as journal:
        print('{"type":"format","seq":99,"format":99}', file=journal)
    assert re.search("too_new .* upgrade it", outlast("ls").stdout)
    shown = outlast("show", "t", code=1)
    assert "Hello" in shown.stdout and "upgrade" in shown.stderr and "salvage" not in shown.stderr


def test_a_cancel_says_that_steps_are_left_to_undo(outlast, booked):
    assert "undone when you run" in outlast("cancel", "t", "--by", "ann").stdout
    assert "Cancelled by ann" in outlast("show", "t").stdout


def test_an_approval_can_edit_the_arguments_and_name_its_giver(outlast):
    outlast("run", calls("big"), "-s", "t", *A, code=3)
    [asked] = outlast.json("pending")
    assert "JSON object" in outlast("approve", "t", asked["id"], "--arguments", "null", code=2).stderr
    outlast("approve", "t", asked["id"], "--arguments", '{"to": "b"}', "--by", "ann")
    outlast("resume", "t", *A)
    assert ledger(outlast) == ["b"] and "Approved by ann" in outlast("show", "t").stdout


def test_schedules_are_listed_with_their_next_firing(outlast):
    nightly = ("-A", f"{AGENTS}:nightly")
    assert re.search(r"nightly/report .* next at .* 03:00:00 UTC", outlast("schedules", *nightly).stdout)
    assert [each["cron"] for each in outlast.json("schedules", *nightly)] == ["0 3 * * *"]
