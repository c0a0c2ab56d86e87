import subprocess

import pytest

from tests.compat.versions import RELEASE, ROOT, Version


@pytest.fixture(scope="session")
def released_source(tmp_path_factory):
    archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks commit {RELEASE[:7]}: run `git fetch --unshallow`")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder / "src"


@pytest.fixture(params=["files", pytest.param("postgres", marks=pytest.mark.slow)])
def store(request, tmp_path):
    return str(tmp_path / "store") if request.param == "files" else request.getfixturevalue("postgres_url")


@pytest.fixture
def old(released_source, store, tmp_path):
    return Version(released_source, store, tmp_path)


@pytest.fixture
def new(store, tmp_path):
    return Version(ROOT / "src", store, tmp_path)
