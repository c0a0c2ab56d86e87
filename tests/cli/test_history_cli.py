"""`outlast check` and `outlast repair`, as real processes."""

import json
import subprocess

import pytest

from outlast.history import repair
from tests.history.test_history import FORMATS, HI, SYSTEM, calls, says
from tests.support import forks
from tests.support.command import EXECUTABLE

COMMAND = [EXECUTABLE]
BROKEN = [HI, *calls("openai-chat", "a")]
MENDED = repair(BROKEN, format="openai-chat").messages


def outlast(*arguments, input="", **streams):
    data = input if isinstance(input, bytes) else input.encode()
    streams = {"stdout": subprocess.PIPE} | streams | ({} if "stdin" in streams else {"input": data})
    done = forks.run([*COMMAND, *map(str, arguments)], stderr=subprocess.PIPE, check=False, **streams)
    return done.returncode, (done.stdout or b"").decode(), done.stderr.decode()


def lines(messages):
    return "".join(json.dumps(message) + "\n" for message in messages)


@pytest.mark.parametrize("format", FORMATS)
def test_the_format_is_told_from_the_content(format):
    code, out, _ = outlast("check", "-", "--json", input=json.dumps(says(format, "user", "Pay.") + calls(format, "a")))
    report = json.loads(out)
    assert (code, report["format"]) == (1, format)
    assert [(problem["severity"], problem["index"]) for problem in report["problems"]] == [("error", 1)]


def test_check_names_the_place_and_the_rule():
    assert outlast("check", "-", input=json.dumps(BROKEN)) == (
        1,
        "message 1, part 0: error c-answered: The call 'a' has no result.\n"
        "1 error, 0 warnings in 2 messages (openai-chat).\n",
        "",
    )


def test_warnings_alone_exit_with_zero():
    code, out, _ = outlast("check", "-", input=json.dumps([HI, SYSTEM]))
    assert code == 0
    assert "0 errors, 1 warning" in out


def test_the_format_is_asked_for_when_it_matters():
    blank = json.dumps([{"role": "user", "content": " "}])
    code, _, err = outlast("check", "-", input=blank)
    assert code == 2
    assert "--format" in err
    assert outlast("check", "-", "--format", "anthropic", input=blank)[0] == 1


@pytest.mark.parametrize(
    "write",
    [
        lambda messages: json.dumps(messages) + "\n",
        lambda messages: json.dumps({"model": "m", "messages": messages, "seed": 7}, indent=2) + "\n",
        lines,
    ],
    ids=["list", "body", "jsonl"],
)
def test_repair_keeps_the_shape_of_its_input(write):
    code, out, err = outlast("repair", "-", input=write(BROKEN))
    assert (code, out) == (0, write(MENDED))
    assert "c-answered" in err


def test_a_file_as_people_save_it_reads_like_a_clean_one():
    text = "\ufeff\r\n" + "\r\n\r\n".join(json.dumps(message, indent=2) for message in BROKEN)
    assert outlast("repair", "-", input=text)[:2] == (0, lines(MENDED))


def test_repair_reports_as_json(tmp_path):
    report = json.loads(outlast("repair", "-", "--json", input=lines(BROKEN))[1])
    assert (report["history"], [change["rule"] for change in report["changes"]]) == (MENDED, ["c-answered"])
    _, out, _ = outlast("repair", "-", "--json", "-o", tmp_path / "new", input=lines(BROKEN))
    assert json.loads(out) == {"format": "openai-chat", "changes": report["changes"]}
    assert (tmp_path / "new").read_text() == lines(MENDED)


@pytest.mark.parametrize("way", ["name", "symlink", "hard link", "stdin", "stdout"])
def test_repair_never_writes_over_its_input(tmp_path, way):
    path, link = tmp_path / "history.jsonl", tmp_path / "link"
    path.write_text(lines(BROKEN))
    (link.symlink_to if way == "symlink" else link.hardlink_to)(path)
    with path.open("r+") as file:
        if way == "stdin":
            code, _, err = outlast("repair", "-", "-o", path, stdin=file)
        elif way == "stdout":
            code, _, err = outlast("repair", path, stdout=file)
        else:
            code, _, err = outlast("repair", path, "-o", path if way == "name" else link)
    assert code == 2
    assert "never writes over" in err
    assert path.read_text() == lines(BROKEN)


def test_control_characters_stay_text():
    label = "\x1b[2J\x9b\u202e[red]"
    history = json.dumps([HI, *calls("openai-chat", label)])
    _, checked, _ = outlast("check", "-", input=history)
    _, written, changes = outlast("repair", "-", input=history)
    assert json.loads(written)[-1]["tool_call_id"] == label
    for shown in (checked, written, changes):
        assert "[red]" in shown
        assert shown.replace("\n", "").isprintable()


def test_output_is_utf8_in_any_locale(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert "'é' has no result" in outlast("check", "-", input=json.dumps([HI, *calls("openai-chat", "é")]))[1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\n", "holds no messages"),
        (lines([HI]) + '{"role": "us', "not JSON at line 2, column 10"),
        (b"[\xff]", "not UTF-8 text, at byte 1"),
        ('{"model": "m"}', "message 0 (counting from 0) has no role"),
        ('{"messages": 7}', "has 7 as its 'messages'"),
        (lines([{"messages": [HI]}] * 2), "one history at a time"),
        (json.dumps({"input": [HI], "previous_response_id": "resp_1"}), "the provider holds the rest"),
        ("[" * 100_000, "limit of 100 levels"),
    ],
    ids=range(8),
)
def test_what_is_no_history_gets_one_sentence(content, cause):
    code, out, err = outlast("check", "-", input=content)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_files_that_cannot_be_used(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(256 * 2**20 + 1)
    for arguments, cause in [
        (["check", tmp_path / "huge"], "limit of 256 MiB"),
        (["check", tmp_path / "absent"], "No such file"),
        (["repair", "-", "-o", tmp_path], "Is a directory"),
    ]:
        code, _, err = outlast(*arguments, input=lines(BROKEN))
        assert code == 2
        assert cause in err


def test_a_journal_is_named_as_one():
    code, _, error = outlast("check", "-", input=lines([{"type": "session_start"}, {"type": "checkpoint"}]))
    assert code == 2 and "is an Outlast journal" in error
