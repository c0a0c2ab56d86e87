"""Every Python block in the manual runs. The blocks of a page share one namespace."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.strict_server import Call, StrictServer

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"(<!-- compile only -->\s*)?^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
RUNNER = """
import ast, asyncio, json, sys
for block in json.load(sys.stdin):
    if running := eval(compile(block, "<manual>", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), globals()):
        asyncio.run(running)
"""


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    blocks = BLOCK.findall(page.read_text())
    for _, code in blocks:
        compile(code, page.name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    runnable = json.dumps([code for compile_only, code in blocks if not compile_only])
    # A page may name a real provider, which this server then stands in for.
    with StrictServer(respond) as server:
        environment = {name: value for name, value in os.environ.items() if name != "OUTLAST_STORE"} | server.env()
        done = subprocess.run(
            [sys.executable, "-c", RUNNER],
            input=runnable,
            text=True,
            capture_output=True,
            cwd=tmp_path,
            env=environment,
        )
    assert done.returncode == 0, done.stderr


def respond(seen):
    return Call("refund", {"order": "7", "cents": 500}) if "refund" in seen.tools and not seen.replies else "Done."


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    links = {page: re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()) for page in PAGES}
    assert [(page.name, link) for page in PAGES for link in links[page] if not (page.parent / link).exists()] == []
    assert {str(page.relative_to(ROOT)) for page in PAGES[1:]} <= set(links[PAGES[0]])
