import pytest

from tests.support.postgres import Cluster, sql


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
    postgres_cluster.start()
    sql(postgres_cluster.url(), f"drop database {url.rpartition('/')[2]} with (force)")


@pytest.fixture(params=["files", "postgres"])
def any_store(request, tmp_path):
    """An empty store of each kind, as the string that `store=` and `--store` take."""
    return str(tmp_path / "store") if request.param == "files" else request.getfixturevalue("postgres_url")
