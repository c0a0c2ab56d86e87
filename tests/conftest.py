import os
import sys

import pytest

from outlast.journal import open_store
from tests.support.postgres import Cluster, sql

# Without cached bytecode, every process that a test starts would compile the whole package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# No agent framework may send traces or look for updates, here or in a process that a test starts.
os.environ.update(
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
    PYDANTIC_AI_NO_BANNER="1",
)


def _fail_if_skipped(report):
    """In CI nothing may be missing, so a skip would only hide a test that never runs."""
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"CI allows no skipped test. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


@pytest.fixture(scope="session")
def postgres_cluster():
    # Tests kill processes, never the machine, so the server loses nothing without fsync.
    with Cluster(fsync="off", shared_buffers="32MB", max_connections=200) as cluster:
        yield cluster


@pytest.fixture
def postgres_url(postgres_cluster):
    """The URL of an empty database. A test may stop or restart the cluster."""
    url = postgres_cluster.new_database()
    yield url
    # The store of a URL lasts as long as the process, and would try for its dropped database once a second.
    open_store(url).close()
    postgres_cluster.start()
    sql(postgres_cluster.url(), f"drop database {url.rpartition('/')[2]} with (force)")


@pytest.fixture(params=["files", pytest.param("postgres", marks=pytest.mark.slow)])
def any_store(request, tmp_path):
    """An empty store of each kind, as the string that `store=` and `--store` take."""
    return str(tmp_path / "store") if request.param == "files" else request.getfixturevalue("postgres_url")
