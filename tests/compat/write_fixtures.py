"""Has a release leave sessions behind, on files and on PostgreSQL. Run it once for each release, and never again:

python -m tests.compat.write_fixtures CHECKOUT/src tests/fixtures/release-NAME
"""

import json
import shutil
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from tests.compat.versions import KILLED, Version
from tests.support.postgres import Cluster


def crashed(moment, old, plan):
    assert old("run", plan, kill=moment) == KILLED


def waiting(old, plan):
    assert old("run", plan)["status"] == "waiting"


def waiting_after_a_crash(moment, old, plan):
    crashed(moment, old, plan)
    assert old("resume")["status"] == "waiting"


def answered(first, old, plan):
    first(old, plan)
    for question in old("pending"):
        old("answer", question["id"], question["kind"], question["arguments"]["order"])


def crashed_once_approved(old, plan):
    answered(waiting, old, plan)
    assert old("resume", kill="after") == KILLED


def crashed_with_mail(old, plan):
    crashed("after", old, plan)
    old("send", "Any news?")


# The tool, and how the release leaves its call. Each name is the id of a session, and of its order.
CASES = {
    "crashed-after": ("pay", partial(crashed, "after")),
    "crashed-before": ("pay", partial(crashed, "before")),
    "crashed-retry": ("again", partial(crashed, "after")),
    "crashed-verify": ("checked", partial(crashed, "before")),
    "crashed-approved": ("big", crashed_once_approved),
    "crashed-mail": ("pay", crashed_with_mail),
    "approval": ("big", waiting),
    "doubt": ("asks", partial(waiting_after_a_crash, "before")),
    "held-happened": ("pay", partial(waiting_after_a_crash, "after")),
    "held-not-happened": ("pay", partial(waiting_after_a_crash, "before")),
    "approved": ("big", partial(answered, waiting)),
    "bad-denied": ("big", partial(answered, waiting)),
    "resolved": ("asks", partial(answered, partial(waiting_after_a_crash, "before"))),
}


def leave_sessions(old):
    """Returns what the release says of them."""
    unfinished = []
    for case, (name, leave) in CASES.items():
        for id, where in (case, ""), (f"{case}-in-clerk", "clerk "):
            leave(partial(old, session=id), f"<{where}{name} {id}>")
            unfinished.append(id)
    completed = old("run", "<clerk pay completed>", session="completed")
    old("run", "<pay ended>", session="ended")
    old("end", session="ended")
    if (old.source / "outlast" / "guard").exists():
        waiting(partial(old, session="sleeping"), "<instalments sleeping>")
        old("run", "<clerk pay deleted>", session="deleted")
        old("delete", session="deleted")
        old("guarded", "pay", "guard-done")
        old("guarded", "big", "guard-approval")
        for moment in "before", "after":
            assert old("guarded", "pay", f"guard-{moment}", kill=moment) == KILLED
    return {"sessions": old("survey"), "unfinished": unfinished, "completed": completed, "ledger": old.ledger()}


def write(old, target, save_store):
    expected = leave_sessions(old)
    expected["approved"] = sorted(path.name for path in old.folder.glob("approved-*"))
    save_store()
    old("finish_all", expected["unfinished"])
    expected["ledger_once_finished"] = old.ledger()
    target.write_text(json.dumps(expected, separators=(",", ":")) + "\n")


def main(source, target):
    target.mkdir()
    with tempfile.TemporaryDirectory() as folder:
        old = Version(source, f"{folder}/store", Path(folder))
        write(old, target / "files.json", lambda: shutil.copytree(old.store, target / "files"))
    with tempfile.TemporaryDirectory() as folder, Cluster(fsync="off") as cluster:
        old = replace(old, store=cluster.new_database(), folder=Path(folder))
        write(old, target / "postgres.json", lambda: (target / "postgres.sql").write_bytes(cluster.dump(old.store)))


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
