import json
import os
import tracemalloc
from codecs import BOM_UTF8
from contextlib import contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outlast.errors import UsageError
from outlast.journal import locks
from outlast.journal.recovery import SessionRecovery, StaleSession

MIB = 1024 * 1024


def event(type, **fields):
    return json.dumps({"type": type, **fields}).encode() + b"\n"


def sized(size, **fields):
    """An event of exactly this many bytes, without its line feed."""
    return event("big", text="x" * (size + 1 - len(event("big", text="", **fields))), **fields)


def marker(context="A", ts="2026-01-01T00:00:00Z"):
    return event("in_flight_start", ts=ts, context=context)


START, CHECKPOINT, OTHER, END = map(event, ["session_start", "checkpoint", "other", "in_flight_end"])
JUNK = b'junk\n[1]\n"type"\n{"no":"type"}\n{"type":[]}\n\xff\xfe\n\0\0\n' + b"[" * 100_000 + b"\n"


def examine(folder, data):
    (folder / "s.jsonl").write_bytes(data)
    return SessionRecovery(folder).detect_stale("s"), SessionRecovery(folder).recover("s")


@contextmanager
def held(path):
    with path.open("rb") as file:
        assert locks.lock(file.fileno())
        yield
        locks.unlock(file.fileno())


# The log; the count and context if it is stale; the tail's length and the events dropped.
LOGS = {
    "no markers": (OTHER * 2, None, (2, 0)),
    "crashed": (START + CHECKPOINT + marker(), (3, "A"), (1, 0)),
    "ended": (marker() + event("session_end"), None, (2, 0)),
    "two markers": (marker() + marker("B"), (2, "B"), (2, 0)),
    "two markers, one end": (marker() + marker("B") + END, None, (3, 0)),
    "half an end": (marker() + END[:12], (2, "A"), (1, 0)),
    "a checkpoint last": (marker() + CHECKPOINT, (2, "A"), (0, 0)),
    "only a checkpoint": (CHECKPOINT, None, (0, 0)),
    "work after the marker": (END + marker() + OTHER * 2, (4, "A"), (4, 0)),
    "an end without its line feed": (marker() + END.strip(), None, (2, 0)),
    "a marker without its line feed": (END + marker().strip(), (2, "A"), (2, 0)),
    "a nested end": (marker() + event("x", inner={"type": "in_flight_end"}, text=END.decode()), (2, "A"), (2, 0)),
    "an escaped end": (marker() + b'{"type":"\\u0069n_flight_end"}', None, (2, 0)),
    "junk around": (JUNK + marker() + JUNK, (17, "A"), (1, 0)),
    "saved by an editor": (BOM_UTF8 + (marker() + b"\n \t\n" + OTHER).replace(b"\n", b"\r\n"), (2, "A"), (2, 0)),
    "a BOM on a blank line": (BOM_UTF8 + b"\n" + marker(), (1, "A"), (1, 0)),
    "a BOM across two chunks": (BOM_UTF8 + b"\n" + marker().ljust(65_533), (1, "A"), (1, 0)),
    "odd text": (b'{"type":"in_flight_start","context":"\xff\xe2\x80\xa8"}', (1, "\ufffd\u2028"), (1, 0)),
}


@pytest.mark.parametrize("name", LOGS)
def test_a_log_is_diagnosed(tmp_path, name):
    data, crash, tail = LOGS[name]
    stale, plan = examine(tmp_path, data)
    assert (stale and (stale.event_count, stale.context)) == crash
    assert (plan.stale, plan.context) == (bool(crash), crash and crash[1])
    assert (plan.in_flight_start is not None) == plan.stale
    assert (len(plan.pending_events), plan.dropped_events) == tail
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("s.jsonl", data)]


@pytest.mark.parametrize("data", [b"", b"\n \n", JUNK], ids=["empty", "blank", "junk"])
def test_a_log_without_events_gives_nothing(tmp_path, data):
    assert examine(tmp_path, data) == (None, None)


def test_what_is_missing_is_not_made(tmp_path):
    recovery = SessionRecovery(tmp_path / "missing")
    assert (recovery.detect_stale("s"), recovery.recover("s"), recovery.list_resumable()) == (None, None, [])
    assert list(tmp_path.iterdir()) == []


def test_the_fields_come_from_the_marker_and_the_last_checkpoint(tmp_path):
    later = event("other", ts="2027-01-01T00:00:00Z")
    stale, plan = examine(tmp_path, CHECKPOINT + OTHER + event("checkpoint", n=2) + marker() + later)
    assert stale == StaleSession("s", str(tmp_path / "s.jsonl"), "2026-01-01T00:00:00Z", "A", 5, live=False)
    assert (plan.last_checkpoint, plan.in_flight_start) == ({"type": "checkpoint", "n": 2}, json.loads(marker()))
    assert plan.pending_events == [json.loads(marker()), json.loads(later)]


def test_a_marker_may_lack_its_fields(tmp_path):
    stale, plan = examine(tmp_path, event("in_flight_start", ts=7))
    assert (stale.last_event_ts, stale.context, plan.context) == ("", "", None)


def test_an_oversized_event_is_skipped_and_evicts_nothing(tmp_path):
    stale, plan = examine(tmp_path, CHECKPOINT + sized(17 * MIB) + marker())
    assert (stale.event_count, plan.stale, len(plan.pending_events), plan.dropped_events) == (3, True, 1, 1)
    stale, plan = examine(tmp_path, marker() + sized(16 * MIB + 1))
    assert (stale.event_count, plan.pending_events, plan.dropped_events) == (2, [json.loads(marker())], 1)


def test_the_tail_keeps_the_newest_events(tmp_path):
    stale, plan = examine(tmp_path, CHECKPOINT + b"".join(event("other", n=n) for n in range(10_002)))
    assert (stale, plan.dropped_events) == (None, 2)
    assert [each["n"] for each in plan.pending_events] == list(range(2, 10_002))


@pytest.mark.parametrize(("excess", "kept"), [(0, [1, 2]), (1, [2])])
def test_the_tail_keeps_the_newest_bytes_without_a_gap(tmp_path, excess, kept):
    _, plan = examine(tmp_path, sized(100, n=0) + sized(8 * MIB + excess, n=1) + sized(8 * MIB, n=2))
    assert ([each["n"] for each in plan.pending_events], plan.dropped_events) == (kept, 3 - len(kept))


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.sampled_from([50, 65_533, 65_534, 65_535, 65_536, 131_071]), max_size=5), st.booleans())
def test_lines_are_whole_wherever_chunks_end(tmp_path_factory, sizes, terminated):
    lines = [marker(), *(sized(size, n=n) for n, size in enumerate(sizes))]
    stale, plan = examine(tmp_path_factory.mktemp("log"), b"".join(lines)[: None if terminated else -1])
    assert (stale.event_count, plan.pending_events) == (len(lines), [json.loads(line) for line in lines])


@pytest.mark.parametrize("bad", ["", "..", "../s", "a..b", "a\\b", "/etc/s", "/s", "a/b/c", "a/", "a\0", "link/s"])
def test_a_bad_id_is_refused(tmp_path, bad):
    (tmp_path / "link").symlink_to(tmp_path.parent)
    for method in SessionRecovery(tmp_path).detect_stale, SessionRecovery(tmp_path).recover:
        with pytest.raises(UsageError):
            method(bad)


def test_the_list_covers_two_levels_newest_first(tmp_path):
    logs = {
        "east.jsonl": marker(ts="2026-01-01T12:00:00+09:00"),
        "2026-06-06/abc.jsonl": marker(ts="2026-01-01T05:00:00Z"),
        "naive.jsonl": marker(ts="2026-01-01T04:00:00"),
        "undated.jsonl": marker(ts="soon"),
        "clean.jsonl": marker() + END,
        "too/deep/s.jsonl": marker(),
        "bad..id.jsonl": marker(),
        "folder.jsonl/notes.txt": marker(),
    }
    for name, data in logs.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    os.mkfifo(tmp_path / "pipe.jsonl")
    found = [stale.session_id for stale in SessionRecovery(tmp_path).list_resumable()]
    assert found == ["2026-06-06/abc", "naive", "east", "undated"]


def test_a_root_and_its_child_are_live_while_the_root_is_locked(tmp_path):
    for name, root in {"root": None, "child": "root", "orphan": "gone", "odd": "\0"}.items():
        (tmp_path / f"{name}.jsonl").write_bytes(event("session_start", root=root) + marker())

    def live():
        return {stale.session_id for stale in SessionRecovery(tmp_path).list_resumable() if stale.live}

    with held(tmp_path / "root.jsonl"):
        assert live() == {"root", "child"}
    assert live() == set()


def test_only_the_tail_of_a_clean_gigabyte_is_read(tmp_path, monkeypatch):
    with (tmp_path / "s.jsonl").open("wb") as file:
        file.seek(1024 * MIB)
        file.write(b"\n" + CHECKPOINT + marker() + END)
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda fd, size, at: sizes.append(size) or pread(fd, size, at))
    assert SessionRecovery(tmp_path).detect_stale("s") is None
    assert len(SessionRecovery(tmp_path).recover("s").pending_events) == 2
    assert 0 < sum(sizes) <= 128 * 1024


def test_memory_on_a_stale_log_is_bounded_by_its_longest_line(tmp_path):
    half = sized(2000) * 10_000 + sized(MIB)
    (tmp_path / "s.jsonl").write_bytes(half + marker() + half)
    tracemalloc.start()
    try:
        stale = SessionRecovery(tmp_path).detect_stale("s")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert stale.event_count == 20_003
    assert peak < 6 * MIB
