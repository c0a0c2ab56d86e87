"""The batch example, killed half-way."""

import re
import subprocess
import sys

import pytest

from tests.support.command import ROOT, Outlast, wait_for
from tests.support.strict_server import MODELS, Call, StrictServer


def clerk(seen):
    invoice, last = int(re.search(r"\d+", seen.items[0].text)[0]), seen.items[-1].text
    is_owed = last.startswith("Post invoice") or "did not take effect" in last
    return Call("post_invoice", {"invoice": invoice}) if is_owed else "Done."


@pytest.mark.slow
def test_a_killed_batch_posts_every_invoice_once_or_names_it(tmp_path):
    books, invoices = tmp_path / "books.txt", [str(number) for number in range(1001, 1061)]
    with StrictServer(clerk) as server:
        outlast = Outlast(tmp_path, OUTLAST_MODEL=MODELS["openai-chat"], **server.env())
        command = [sys.executable, f"{ROOT}/examples/invoices.py", "60"]
        how = {"cwd": tmp_path, "env": outlast.env, "text": True, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, **how) as process:
            wait_for(lambda: books.exists() and len(books.read_text().split()) >= 30, process)
            process.kill()
        named = re.findall(r"Invoice (\d+)", subprocess.run(command, check=False, **how).stdout)
        posted = books.read_text().split()
        assert len(set(posted)) == len(posted) and {*posted, *named} == set(invoices) and len(named) <= 4
        for item in outlast.json("pending"):
            happened = str(item["arguments"]["invoice"]) in posted
            outlast(
                "resolve",
                item["root"],
                item["id"],
                *(["--happened"] if happened else ["--not-happened", "--follow-up"]),
            )
        assert subprocess.run(command, check=True, **how).stdout == "Posted 60 of 60.\n"
    assert sorted(books.read_text().split()) == invoices
