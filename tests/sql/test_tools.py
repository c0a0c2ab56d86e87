"""What a database tool may do, and what it is refused."""

from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import pytest
from sqlalchemy import Connection, create_engine, text
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import outlast
from outlast import Agent, Guard, Held, OutcomeUnknown, ToolContext, UsageError
from outlast.sql import Database
from tests.sql.shop import CREDIT, ask, credit_tool, credits, engine_for, query
from tests.support.agents import Watched, call

ROW = {"order_id": "7", "cents": 500}


class Base(DeclarativeBase):
    pass


class Credit(Base):
    __tablename__ = "credits"
    order_id: Mapped[str] = mapped_column(primary_key=True)
    cents: Mapped[int]


@dataclass
class Receipt:
    amount: Decimal
    note: str


async def test_a_session_is_flushed_and_a_typed_result_comes_back_from_the_table(url, store, is_async):
    contexts, receipt = [], Receipt(Decimal("5.00"), "naïve \0 '; --")

    def credit(order: str, session: Session, ctx: ToolContext) -> Receipt:
        contexts.append(ctx)
        session.add(Credit(order_id=order, cents=500))
        return receipt

    async def credit_async(order: str, session: "AsyncSession", ctx: ToolContext) -> Receipt:
        with suppress(IntegrityError):
            async with session.begin_nested():
                session.add(Credit(order_id=order, cents=-1))
        return credit(order, session, ctx)

    async with engine_for(url, is_async) as engine:
        made = Database(engine).tool(credit_async if is_async else credit)
        assert list(made.parameters.schema["properties"]) == ["order"]
        assert await Guard(store).call(made, {"order": "7"}, scope="s") is receipt
        again = made(order="7", session=contexts[0], ctx=contexts[0])  # As the runtime makes a second attempt.
        assert (await again if is_async else again) == receipt
    assert (len(contexts), credits(url)) == (1, [("7", 500)])


@pytest.mark.parametrize("error", [ValueError("No such order."), TimeoutError("No such order.")])
async def test_an_exception_rolls_back_and_is_a_plain_failure(url, store, is_async, error):
    def fail():
        raise error

    async with engine_for(url, is_async) as engine:
        assert (await ask("call", credit_tool(engine, fail), store)).endswith("No such order.")
    assert [effect.state for effect in await outlast.effects(store=store)] == ["failed"]
    assert credits(url) == query(url, "select * from outlast_effects") == []


async def test_a_constraint_that_fails_at_the_commit_is_a_plain_failure(postgres, store, is_async):
    query(postgres, "alter table credits add unique (order_id) initially deferred; insert into credits values ('7', 1)")
    async with engine_for(postgres, is_async) as engine:
        assert "duplicate key" in await ask("call", credit_tool(engine), store)
    assert credits(postgres) == [("7", 1)]


ENDINGS = {
    "commit": lambda connection, session: connection.commit(),
    "rollback": lambda connection, session: connection.rollback(),
    "statement": lambda connection, session: connection.execute(text(" COMMIT")),
    "session": lambda connection, session: session.commit(),
    "driver's rollback": lambda connection, session: connection.connection.rollback(),
}


@pytest.mark.parametrize("ending", ENDINGS)
async def test_a_tool_that_ends_its_transaction_is_refused(url, store, ending):
    async with engine_for(url) as engine:

        @Database(engine).tool
        def credit(order: str, cents: int, connection: Connection, session: Session) -> None:
            connection.execute(CREDIT, ROW)
            with suppress(*[UsageError] * (ending != "session")):
                ENDINGS[ending](connection, session)
            connection.execute(CREDIT, ROW)

        assert "must not commit or roll back" in await ask("call", credit, store)
        with engine.begin() as connection:  # The pool's one connection, on which nothing may be left open.
            connection.execute(CREDIT, {"order_id": "8", "cents": 1})
    assert credits(url) == [("8", 1)]


async def test_a_tool_that_commits_through_the_driver_and_then_fails_is_not_run_again(url, store):
    async with engine_for(url) as engine:

        @Database(engine).tool
        def credit(connection: Connection) -> None:
            connection.execute(CREDIT, ROW)
            connection.connection.commit()
            raise ValueError

        with pytest.raises(OutcomeUnknown, match="committed through the database driver"):
            await Guard(store).call(credit, scope="s")
        with pytest.raises(Held):
            await Guard(store).call(credit, scope="s")
    assert credits(url) == [("7", 500)]


async def test_a_result_that_cannot_be_stored_rolls_back(sqlite, store):
    async with engine_for(sqlite) as engine:

        @Database(engine).tool
        def credit(order: str, cents: int, connection: Connection):
            return connection.execute(CREDIT, ROW)

        assert "rolled back, because the tool's value cannot be stored" in await ask("call", credit, store)
    assert credits(sqlite) == []


async def test_an_autocommit_engine_never_commits_a_part(url, store, is_async):
    async with engine_for(url, is_async, isolation_level="AUTOCOMMIT") as engine:
        answer = await ask("call", credit_tool(engine, lambda: 1 / 0), store)
    assert ("ZeroDivisionError" if url.startswith("sqlite") else "set to autocommit") in answer
    assert credits(url) == []


async def test_a_read_only_tool_leaves_nothing(url, store):
    async with engine_for(url) as engine:

        @Database(engine).tool(read_only=True)
        def credit(order: str, cents: int, connection: Connection) -> int:
            connection.execute(CREDIT, ROW)
            return connection.scalar(text("select count(*) from credits"))

        assert await ask("guard", credit, store) == 1
    assert credits(url) == []


async def test_a_role_that_cannot_create_tables_uses_one_made_from_the_ddl(postgres, store):
    role = postgres.rpartition("/")[2]
    query(postgres, f"{Database.DDL}; create role {role} login password 'p'")
    query(postgres, f"grant select, insert, update on credits, outlast_effects to {role}")
    async with engine_for(f"postgresql://{role}:p@{postgres.partition('@')[2]}") as engine:
        assert await ask("call", credit_tool(engine), store) == "Credited 500."


async def test_called_by_hand_it_needs_a_connection(sqlite, store):
    async with engine_for(sqlite) as engine:
        credit = credit_tool(engine)
        with engine.begin() as connection:
            assert credit("7", 1, connection) == "Credited 1."

        def outer() -> str:
            return credit(order="7", cents=2)

        model = Watched(call("outer"), "Done.")
        await Agent(model, tools=[outer]).run("Go.", store=store)
    assert "has no idempotency key here" in model.seen
    assert credits(sqlite) == [("7", 1)]


@pytest.mark.parametrize("host", ["langchain", "pydantic-ai", "openai-agents"])
@pytest.mark.slow
def test_a_plug_in_gives_it_its_key(sqlite, tmp_path, host):
    from tests.integrations.apps import APPS, replies

    engine = create_engine(sqlite)
    credit = credit_tool(engine, description="Give credit.")
    app = APPS[host](tmp_path, replies([("credit", {"order": "7", "cents": 500})]), [credit])
    assert app.send("Go.") == "Done." and app.results == ["Credited 500."]
    assert (credits(sqlite), query(sqlite, "select state from outlast_effects")) == ([("7", 500)], [("done",)])
    engine.dispose()


def test_the_manual_shows_the_ddl():
    assert Database.DDL in Path(__file__).parents[2].joinpath("docs/how-to/sql.md").read_text()


def test_bad_definitions_are_named():
    def plain(connection: Connection): ...
    async def awaited(connection: AsyncConnection): ...
    def unconnected(order: str): ...

    db, async_db = Database(create_engine("sqlite://")), Database(create_async_engine("sqlite+aiosqlite://"))
    for define, problem in [
        (lambda: Database("sqlite://"), "takes an engine"),
        (lambda: db.tool(awaited), "must be a plain function"),
        (lambda: db.tool(unconnected), "parameter of type Connection"),
        (lambda: async_db.tool(plain), "must be async"),
        (lambda: db.tool(plain, settle=5), "takes no settle"),
        (lambda: db.tool(plain, identity=["connection"]), "not among its arguments"),
    ]:
        with pytest.raises(UsageError, match=problem):
            define()
