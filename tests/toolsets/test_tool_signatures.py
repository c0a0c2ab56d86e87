"""Python's own forms: partials, hints and docstrings as people write them, and arguments as models send them."""

import enum
import functools
import json
import runpy
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal, LiteralString, NotRequired, TypedDict, Unpack

import pytest
from pydantic import BaseModel, Field, SecretStr
from typing_extensions import Doc

from outlast import ToolContext, UsageError, tool
from outlast.toolsets.json_forms import shown


def offered(function):
    return tool(function, name="t").parameters.schema["properties"]


def run(function, **arguments):
    made = tool(function, name="t")
    return made(**made.validate(arguments))


def invoices(db: "NoSuchType", tenant: str, month: str):  # noqa: F821
    """List invoices.

    Args:
        tenant: Whose they are.
        month: Which month.
    """
    return tenant, month


def logged(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


class Books:
    @logged
    def invoices(self, tenant: str, month: str):
        """List invoices."""
        return tenant, month

    __call__ = invoices
    mine = functools.partialmethod(invoices, tenant="secret")


@pytest.mark.parametrize(
    "bound",
    [
        functools.partial(invoices, None, "secret"),
        functools.partial(invoices, db=threading.Lock(), tenant="secret"),
        functools.partial(logged(functools.partial(invoices, None)), tenant="secret"),
        functools.update_wrapper(functools.partial(invoices, None, tenant="secret"), invoices),
        logged(functools.partial(invoices, None, tenant="secret")),
        functools.partial(Books().invoices, tenant="secret"),
        functools.partial(Books(), "secret"),
        Books().mine,
    ],
    ids=range(8),
)
def test_what_a_partial_binds_is_hidden_and_fixed(bound):
    assert list(offered(bound)) == ["month"]
    assert tool(bound, name="t").description == "List invoices."
    assert run(bound, month="May") == ("secret", "May")
    with pytest.raises(ValueError, match="tenant: Extra inputs"):
        run(bound, month="May", tenant="other")


def test_a_partial_of_a_tool_is_refused_as_it_would_drop_the_approval():
    with pytest.raises(UsageError, match="options would be lost"):
        tool(functools.partial(tool(Books().invoices, approval=True), tenant="a"), name="t")


def test_names_that_only_a_type_checker_sees(tmp_path, monkeypatch):
    postponed = "" if sys.version_info >= (3, 14) else "from __future__ import annotations"
    (tmp_path / "typed_shop.py").write_text(f"""
{postponed}
import typing
from dataclasses import dataclass
from pydantic import BaseModel
from outlast import tool
if typing.TYPE_CHECKING:
    import datetime as dt, not_installed
    from decimal import Decimal
    from uuid import UUID
    from not_installed import Pool, Receipt
    from outlast import ToolContext
    Amounts = list[Decimal]

@dataclass
class Line:
    day: dt.date

class Order(BaseModel):
    id: UUID

class Extra(typing.TypedDict):
    tip: Decimal

def pay(amounts: Amounts, line: Line, order: Order, extra: Extra, ctx: ToolContext[Pool], c: ToolContext) -> Receipt:
    ...

def broken(receipt: Receipt): ...

def local():
    class Size(BaseModel):
        n: int
    def pack(size: Size): ...
    return tool(pack)

class Shop:
    Kind = typing.Literal["a"]
    def sell(self, kind: Kind): ...
""")
    monkeypatch.syspath_prepend(tmp_path)
    shop = __import__("typed_shop")
    pay = tool(shop.pay)
    got = pay.validate(
        {"amounts": ["1.5"], "line": {"day": "2026-01-02"}, "order": {"id": "0" * 32}, "extra": {"tip": 1}}
    )
    assert (got["amounts"], got["line"].day, got["order"].id.int) == ([Decimal("1.5")], date(2026, 1, 2), 0)
    assert pay.parameters.context_parameters == ["ctx", "c"]
    assert shop.local().validate({"size": {"n": "1"}})["size"].n == 1
    assert offered(shop.Shop().sell)["kind"]["const"] == "a"

    def elsewhere(lines: list[shop.Line]):
        return lines[0].day

    assert run(elsewhere, lines=[{"day": "2026-01-02"}]) == date(2026, 1, 2)
    with pytest.raises(UsageError, match=r"broken.*not_installed"):
        tool(shop.broken)


def test_a_script_that_is_no_module(tmp_path):
    (tmp_path / "script.py").write_text("""
from typing import TYPE_CHECKING, Optional
from outlast import ToolContext
if TYPE_CHECKING:
    from decimal import Decimal
def pay(amounts: list["Decimal"], ctx: Optional[ToolContext["Pool"]] = None) -> "Receipt":
    return amounts
""")
    assert run(runpy.run_path(str(tmp_path / "script.py"))["pay"], amounts=[1]) == [Decimal(1)]


class Node(TypedDict):
    name: str
    children: NotRequired[list["Node"]]


class Options(TypedDict, total=False):
    colour: str


def test_hints_of_every_form():
    def odd(
        tree: Node,
        other: Node,
        items: Iterable[int],
        word: Literal["no such name"],
        query: Annotated[LiteralString, Field(default="all")],
        a: Annotated[int, "Plain words."] = 1,
        b: Annotated[int, Doc("A note.")] = 2,
        c: int = Field(3, description="A field.", gt=0),
        clock: Callable[[], float] = float,
        lock: threading.Thread | None = None,
        *rest,
        **options: Unpack[Options],
    ):
        return tree, items, c, clock(), options

    schema = offered(odd)
    assert [schema[name]["description"] for name in "abc"] == ["Plain words.", "A note.", "A field."]
    assert list(schema) == ["tree", "other", "items", "word", "query", "a", "b", "c", "colour"]
    tree = {"name": "a", "children": [{"name": "b"}]}
    given = {"tree": tree, "other": tree, "items": ["1"], "word": "no such name"}
    assert run(odd, **given) == (tree, [1], 3, 0, {})
    assert run(odd, **given, c=4, colour="red") == (tree, [1], 4, 0, {"colour": "red"})


@pytest.mark.parametrize(
    "entries",
    [
        "Args:\n    account (str): Its number:\n        ten digits.\n    ctx: Hidden.",
        "Arguments:\n  account:\n    Its number:\n    ten digits.\n\n  ctx: Hidden.",
        "Parameters:\n- `account`: Its number:\n  ten digits.",
        "Parameters\n----------\naccount : str\n    Its number:\n    ten digits.\nctx\n    Hidden.",
        ":param str account: Its number:\n    ten digits.\n:type account: str\n:param ctx: Hidden.",
    ],
    ids=range(5),
)
@pytest.mark.parametrize(
    "after",
    ["Never close one in debt.", "Notes:\n    account: Never one in debt.", "Returns\n-------\naccount\n    It.", ""],
    ids=range(4),
)
def test_a_docstring_loses_nothing(entries, after):
    def close(account: str, ctx: ToolContext): ...

    close.__doc__ = f"Close an account.\n\n{entries}\n\n{after}"
    assert tool(close).description == f"Close an account.\n\n{after}".strip()
    assert offered(close)["account"]["description"] == "Its number:\nten digits."


class Parcel(BaseModel):
    tags: list[str]
    note: str = ""


def test_json_text_is_decoded_only_where_text_is_not_allowed():
    def send(parcels: list[Parcel] | None, sizes: dict[str, tuple[int, list[int]]], either: str | list[int] = ""):
        return parcels, sizes, either

    parcel = json.dumps({"tags": '["a"]', "note": "[1]"})
    assert run(send, parcels=json.dumps([parcel]), sizes='{"a": [1, "[2]"]}', either="[1]") == (
        [Parcel(tags=["a"], note="[1]")],
        {"a": (1, [2])},
        "[1]",
    )
    assert run(send, parcels="null", sizes={})[0] is None
    for bad in ("[", "{}", "[" * 100_000):
        with pytest.raises(ValueError, match="parcels: Input should be a valid array"):
            run(send, parcels=bad, sizes={})


def test_any_value_has_one_json_form():
    @dataclass
    class Login:
        password: SecretStr
        roles: set[str]

    class Plan(BaseModel):
        login: Login
        wipe: bool = Field(True, exclude=True)

    @dataclass
    class Broken:
        unset: int = field(init=False)

    cycle, numbers = [], iter([1])
    cycle.append(cycle)
    plan = Plan(login=Login(SecretStr("hunter2"), set("qwerty")))
    values = [plan, {(1, 2): b"\xff", None: float("nan")}, enum.Enum("Size", "S").S, date(2026, 1, 2), "\ud800"]
    assert json.dumps(shown([*values, cycle, numbers, object(), Broken()])) == json.dumps(
        [
            {"login": {"password": "**********", "roles": list("eqrtwy")}, "wipe": True},
            {"[1,2]": "<binary, in base64: /w==>", "null": "nan"},
            *(1, "2026-01-02", "\ufffd", ["<list>"], "<list_iterator>", "<object>", f"<{Broken.__qualname__}>"),
        ]
    )
    assert list(numbers) == [1]
