import pytest

from tests.sql.shop import query


def with_credits(url):
    query(url, "create table credits (order_id text not null, cents integer check (cents > 0))")
    return url


@pytest.fixture
def postgres(postgres_url):
    return with_credits(postgres_url)


@pytest.fixture
def sqlite(tmp_path):
    return with_credits(f"sqlite:///{tmp_path}/shop.db")


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def url(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def is_async(request):
    return request.param


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "store")
