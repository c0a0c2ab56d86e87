"""Reading, finding and changing files."""

import asyncio
import os
import subprocess
from pathlib import Path

import pytest

from tests.toolsets.workspace.rig import edit, read, results_of, search, write

pytestmark = pytest.mark.usefixtures("folder")
BOM = b"\xef\xbb\xbf"


@pytest.mark.parametrize("mark", [b"", BOM])
@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
async def test_a_file_reads_alike_however_it_is_saved_and_an_edit_keeps_that(mark, end):
    Path("f").write_bytes(mark + "é\none\ntwo\nlast".encode().replace(b"\n", end))
    Path("f").chmod(0o750)
    results = await results_of(read("f"), search(text="TWO"), edit("f", "\none\r\ntwo\n", "\n1\n2\r\n3\n"))
    assert results == ["é\none\ntwo\nlast", "f:3: two", "Saved f."]
    assert Path("f").read_bytes() == mark + "é\n1\n2\n3\nlast".encode().replace(b"\n", end)
    assert Path("f").stat().st_mode & 0o777 == 0o750


async def test_an_edit_leaves_the_other_lines_of_a_mixed_file_alone():
    Path("f").write_bytes(b"a\r\nb\nc\r\nd\r\n")
    await results_of(edit("f", "c", "x\ny"))
    assert Path("f").read_bytes() == b"a\r\nb\nx\r\ny\r\nd\r\n"


async def test_text_that_is_missing_or_not_unique_is_refused():
    Path("f").write_text("aaa")
    missing, twice, nowhere = await results_of(edit("f", "b", "c"), edit("f", "aa", "c"), edit("g", "a", "c"))
    assert "is not in f" in missing and "more than once" in twice and "no file g" in nowhere
    assert Path("f").read_text() == "aaa" and not Path("g").exists()


async def test_edits_that_differ_only_in_case_are_two_actions():
    Path("f").write_text("Cart cart")
    await results_of(edit("f", "Cart", "Bag"), edit("f", "cart", "bag"))
    assert Path("f").read_text() == "Bag bag"


async def test_sessions_that_edit_one_file_at_once_lose_nothing():
    Path("f").write_text("abcdef")
    await asyncio.gather(*(results_of(edit("f", letter, letter.upper())) for letter in "abcdef"))
    assert Path("f").read_text() == "ABCDEF"


async def test_a_long_file_comes_in_pages():
    Path("f").write_text("".join(f"{number}\n" for number in range(1, 2_501)))
    Path("wide").write_text("x" * 50_000 + "\ny\n")
    first, last, past, wide = await results_of(
        read("f"), read("f", offset=2_500), read("f", offset=2_501), read("wide")
    )
    assert first.endswith("\n2000\n[Lines 1 to 2000 of 2500. Read on with offset=2001.]")
    assert last == "2500\n[Lines 2500 to 2500 of 2500.]" and "ends at line 2500" in past
    assert "has 50,000 characters" in wide and wide.endswith("offset=2.]") and len(wide) < 31_000


async def test_what_is_no_text_gets_a_clear_answer():
    Path("image").write_bytes(b"\x89PNG\0")
    Path("latin").write_bytes(b"a\ncaf\xe9")
    Path("huge").touch()
    os.truncate("huge", 2**33)
    os.mkfifo("pipe")
    causes = {"image": "binary", "latin": "line 2", "huge": "the limit is", "pipe": "not a regular", ".": "a folder"}
    results = await results_of(*map(read, causes), *(edit(name, "a", "b") for name in causes), search(text="PNG"))
    assert all(cause in result for cause, result in zip([*causes.values()] * 2, results[:-1], strict=True))
    assert results[-1] == "Nothing was found.\n[Too large or unreadable, and so not searched: huge]"


async def test_the_tools_reach_nothing_outside_nor_the_files_of_the_store_or_git(tmp_path):
    (outside := tmp_path / "outside").write_text("session_start")
    Path("link").symlink_to(outside)
    Path("up").symlink_to(tmp_path)
    Path("store").symlink_to(".outlast")
    paths = ["../outside", str(outside), "link", "up/new", ".outlast/new", "store/new", "a/../.git/config"]
    results = await results_of(*map(read, paths), *(write(path, "x") for path in paths), search(text="session_start"))
    assert all("outside the workspace" in result or "out of reach" in result for result in results[:-1])
    assert results[-1] == "Nothing was found." and outside.read_text() == "session_start"
    assert not list(tmp_path.rglob("new")) and not Path(".git").exists()


async def test_a_link_inside_the_folder_stays_a_link():
    Path("link").symlink_to("new/f")
    await results_of(write("link", "x"))
    assert Path("link").is_symlink() and Path("new/f").read_text() == "x"


@pytest.mark.parametrize("repositories", [[], ["."], [".", "src"], ["src"]], ids=str)
async def test_search_finds_by_name_and_text_and_leaves_out_what_git_ignores(repositories):
    for name in ("top.py", "src/é.py", "src/deep/a.txt", "build/out.py"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("one\nf(x)\n")
    Path(".gitignore").write_bytes(BOM + b"build/\r\n")
    for repository in repositories:
        subprocess.run(["git", "init", "-q", repository], check=True)
    results = await results_of(search(name="*.py"), search(name="**/*.py"), search(text="f(", name="src"), search())
    assert results[:3] == ["src/é.py\ntop.py"] * 2 + ["src/deep/a.txt:2: f(x)\nsrc/é.py:2: f(x)"]
    assert results[3].split() == [".gitignore", "src/deep/a.txt", "src/é.py", "top.py"]


async def test_search_is_bounded_and_works_without_git(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    Path("f").write_text(("x" * 1_000 + "needle\n") * 300)
    [result] = await results_of(search(text="needle"))
    assert (
        result.count("needle") == 200 and result.endswith("Narrow the search to see others.]") and len(result) < 40_000
    )
