"""`outlast demo`, from a wheel that is installed outside the checkout."""

import os
import subprocess
import sys

import pytest

from tests.support.command import ROOT

pytestmark = pytest.mark.slow


def run(*command, **how):
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=False, **how)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The wheel, unpacked. Its dependencies are those of this environment."""
    folder = tmp_path_factory.mktemp("wheel")
    built = run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT)
    assert built.returncode == 0, built.stderr
    assert run(sys.executable, "-m", "zipfile", "-e", *folder.glob("*.whl"), folder / "site").returncode == 0
    return folder / "site"


def demo(site, folder):
    env = {"PYTHONPATH": str(site), "TMPDIR": str(folder), "OUTLAST_STORE": "mine", "PATH": os.defpath}
    where = run(sys.executable, "-c", "import outlast; print(outlast.__file__)", cwd=folder, env=env).stdout
    assert where.startswith(str(site))
    return run(sys.executable, "-m", "outlast.cli", "demo", cwd=folder, env=env)


def test_the_demo_tells_its_story_and_cleans_up(site, tmp_path):
    done = demo(site, tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    story = done.stdout
    for words in (
        "scripted",
        "kill -9",
        "may have taken effect",
        "is held",
        "Resolved.",
        "Possible repeat",
        "kill -9",
        "Approved.",
        "✓ Checked",
    ):
        assert words in story
        story = story.partition(words)[2]
    assert not list(tmp_path.iterdir())


def test_a_wrong_payment_fails_the_demo(site, tmp_path):
    shop = site / "outlast/cli/demo/shop.py"
    source = shop.read_text()
    shop.write_text(source.replace("print(entry, file=bank)", "print(entry, entry, sep='\\n', file=bank)"))
    try:
        done = demo(site, tmp_path)
    finally:
        shop.write_text(source)
    assert done.returncode == 1 and "The bank file is wrong" in done.stderr and "Checked" not in done.stdout
    assert not list(tmp_path.iterdir())
