"""The manual is true: its examples run, its links lead somewhere, and its index and references are complete."""

import ast
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import get_args

import griffe
import pytest
import typer.main

from outlast import Session, events, history
from outlast.cli.commands import app
from scripts import draw_operations
from tests.support import forks
from tests.support.strict_server import Call, StrictServer

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]
BLOCK = re.compile(r"(<!-- compile only -->\s*)?^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
RUNNER = """
import ast, asyncio, json, sys
for block in json.load(sys.stdin):
    if running := eval(compile(block, "<manual>", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), globals()):
        asyncio.run(running)
"""
RANDOM_ID = re.compile(r"[0-9a-f]{8,}(-[0-9a-f]{4,})+")


def clean_environment():
    return {name: value for name, value in os.environ.items() if not name.startswith("OUTLAST_")}


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    """The blocks of a page run in order, and share one namespace."""
    blocks = BLOCK.findall(page.read_text())
    for _, code in blocks:
        compile(code, page.name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    runnable = json.dumps([code for compile_only, code in blocks if not compile_only])
    # A page may name a real provider, which this server then stands in for.
    with StrictServer(respond) as server:
        done = forks.run(
            [sys.executable, "-c", RUNNER],
            input=runnable,
            text=True,
            capture_output=True,
            cwd=tmp_path,
            env=clean_environment() | server.env(),
            preload=[forks.PROVIDERS],
        )
    assert done.returncode == 0, done.stderr


def respond(seen):
    return Call("refund", {"order": "7", "cents": 500}) if "refund" in seen.tools and not seen.replies else "Done."


async def test_the_tutorial_prints_what_it_shows(tmp_path):
    """Each `$` line runs, and its output must match the page. There, `...` stands for any lines."""
    page, environment = (DOCS / "tutorial.md").read_text(), clean_environment()
    (tmp_path / "support.py").write_text("\n".join(code for _, code in BLOCK.findall(page)))
    transcript = "".join(re.findall(r"^```console\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    for step in re.split(r"^\$ ", transcript, flags=re.MULTILINE)[1:]:
        command, _, shown = step.partition("\n")
        words, printed = shlex.split(command), ""
        match words:
            case ["export", assignment]:
                environment.update([assignment.split("=")])
            case ["cat", name]:
                printed = (tmp_path / name).read_text()
            case ["CRASH=1", "outlast", *arguments]:
                assert outlast(arguments, tmp_path, environment | {"CRASH": "1"}).returncode == -9
            case ["outlast", "resolve", session, _, *arguments]:
                [pending] = await Session(session, store=tmp_path / ".outlast").pending()
                printed = outlast(["resolve", session, pending.id, *arguments], tmp_path, environment).stdout
            case ["outlast", *arguments]:
                printed = outlast(arguments, tmp_path, environment).stdout
            case _:
                pytest.fail(f"This test cannot run: {command}")
        pattern = "(.*\n)*".join(map(re.escape, RANDOM_ID.sub("ID", shown).split("...\n")))
        assert re.fullmatch(pattern, RANDOM_ID.sub("ID", printed)), f"$ {command}\n{printed}"


def outlast(arguments, folder, environment):
    command = [sys.executable, "-m", "outlast.cli", *arguments]
    return forks.run(command, cwd=folder, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def test_links_lead_to_files():
    """`make docs` also checks anchors. The site holds only docs/, so its pages may link to nothing outside."""
    for page in PAGES:
        within = DOCS if page.is_relative_to(DOCS) else ROOT
        for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", BLOCK.sub("", page.read_text())):
            target = (page.parent / link).resolve()
            assert target.exists() and target.is_relative_to(within.resolve()), f"{page.name} links to {link}"


def test_the_index_and_the_navigation_list_every_guide_under_its_title():
    folder = DOCS / "how-to"
    guides = [page for page in folder.glob("*.md") if page.name != "index.md"]
    titles = [(page.read_text().partition("\n")[0].removeprefix("# "), page.name) for page in guides]
    listed = re.findall(r"\| \[(.*)\]\((.*)\) \|$", (folder / "index.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(titles)
    navigation = re.findall(r"- (\S+\.md)", (folder / ".nav.yml").read_text())
    assert navigation == ["index.md", *(name for _, name in listed)]


def first_cells(page):
    """The first word of each code span in the first column of a reference page's tables."""
    cells = re.findall(r"^\| (.*?) \|", (DOCS / "reference" / page).read_text(), re.MULTILINE)
    return {span.split()[0] for cell in cells for span in re.findall(r"`(.+?)`", cell)}


def test_the_reference_has_every_command_and_flag():
    page = (DOCS / "reference" / "cli.md").read_text()
    commands = typer.main.get_command(app).commands
    assert set(commands) - first_cells("cli.md") == {"demo"}  # It has a section in place of a row.
    # Of a pair such as --elicit and --no-elicit, the page shows the one that changes the default.
    names = {
        name for each in commands.values() for option in each.params for name in option.secondary_opts or option.opts
    }
    flags = {name for name in names if name.startswith("--")}
    assert flags | {"--help", "--version"} == set(re.findall(r"--[a-z][a-z-]*", page))


def test_the_reference_has_every_event():
    assert {event.__struct_config__.tag for event in get_args(events.Stored)} - first_cells("journal.md") == set()


def test_the_reference_has_every_rule_of_a_history():
    source = "".join(file.read_text() for file in (ROOT / "src/outlast/history").glob("*.py"))
    rules = set(re.findall(r'"((?:[acrg]|deepseek|compat)-[a-z-]+)"', source))
    shared = {f"{prefix}-{name}" for prefix in "acrg" for name in ("shape", "unknown")}  # One sentence covers these.
    assert rules - shared == set(re.findall(r"`(\w+-[a-z-]+)`", history.check.__doc__))


@pytest.fixture(scope="module")
def package():
    return griffe.load("outlast", search_paths=[ROOT / "src"], resolve_aliases=True)


def documented(package):
    """The modules and functions that the API reference is made from."""
    text = "".join(page.read_text() for page in (DOCS / "reference" / "api").glob("*.md"))
    return [package.modules_collection[path] for path in re.findall(r"^::: (\S+)", text, re.MULTILINE)]


@pytest.mark.slow
def test_every_public_module_is_in_the_api_reference(package):
    """A module is public if it has `__all__`. Its page then shows every name that is listed there."""

    def public(module):
        below = [member for member in module.members.values() if not member.is_alias and member.is_module]
        return ({module.path} if module.exports else set()).union(*map(public, below))

    assert "outlast.testing" in public(package)
    # The guard's public names are shown under `outlast`, and its `host` is only for Outlast's own plug-ins.
    internal = {"outlast.guard", "outlast.guard.host"}
    assert public(package) - internal - {module.path for module in documented(package)} == set()


def public_names(package):
    return [
        member
        for entry in documented(package)
        for member in (entry.members.values() if entry.is_module else [entry])
        if member.is_public and not member.name.startswith("_")
    ]


def test_every_public_name_has_a_docstring(package):
    names = public_names(package)
    assert "outlast.Agent" in [name.path for name in names]
    assert [name.path for name in names if not (name.final_target if name.is_alias else name).docstring] == []


def test_the_reference_has_every_error(package):
    def is_error(definition):
        return any("Exception" in map(str, ancestor.bases) for ancestor in [definition, *definition.mro()])

    definitions = [name.final_target if name.is_alias else name for name in public_names(package)]
    errors = {definition.name for definition in definitions if definition.is_class and is_error(definition)}
    assert errors - first_cells("errors.md") == {"OutlastError"}


def test_the_diagram_of_an_operation_is_current():
    page = draw_operations.PAGE.read_text()
    assert page == draw_operations.redrawn(page), "Run `make diagram`."
