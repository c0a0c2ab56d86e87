"""A value of any type that pydantic validates comes back from its JSON as it was given, or is refused by name."""

import enum
import ipaddress
import json
import re
from collections import deque
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import (
    AfterValidator,
    Base64Bytes,
    BaseModel,
    ConfigDict,
    Field,
    RootModel,
    Secret,
    SecretBytes,
    SecretStr,
    create_model,
    field_serializer,
)

from outlast import UsageError, tool
from outlast.toolsets import results
from outlast.toolsets.outcomes import content_of
from outlast.toolsets.values import arguments_for

Size = enum.Enum("Size", "SMALL LARGE")


class Point(NamedTuple):
    x: int
    y: Decimal


@dataclass
class Parcel:
    size: Size
    sent: date


def record(hint, values):
    model = create_model("Record", value=(hint, Field(alias="theValue")))
    return model, values.map(lambda value: model.model_construct(theValue=value))


KEYS = [
    (str, st.text(max_size=5)),
    (int, st.integers()),
    (date, st.dates()),
    (UUID, st.uuids()),
]
EXACT = [
    *KEYS,
    (Size, st.sampled_from(Size)),
    (bool, st.booleans()),
    (float, st.floats()),
    (Decimal, st.decimals(allow_nan=False, allow_infinity=False)),
    (Fraction, st.fractions(max_denominator=99)),
    (bytes, st.text(max_size=5).map(str.encode)),
    (datetime, st.datetimes(timezones=st.sampled_from([None, UTC])).map(lambda each: each.replace(fold=0))),
    (time, st.times().map(lambda each: each.replace(fold=0))),
    (timedelta, st.timedeltas(timedelta(days=-9_999), timedelta(days=9_999))),
    (Path, st.sampled_from([Path("a/b"), Path("/")])),
    (ipaddress.IPv4Address, st.ip_addresses(v=4)),
    (Literal["a", 1], st.sampled_from(["a", 1])),
    (Point, st.builds(Point, st.integers(), st.just(Decimal("1.10")))),
    (Parcel, st.builds(Parcel)),
]
DOUBTFUL = [
    (bytes, st.binary(max_size=4)),
    (Base64Bytes, st.binary(max_size=4)),
    (str | bytes, st.just(b"ab") | st.just("ab")),
    (dict[Size, int], st.just({Size.SMALL: 1})),
    (str | float, st.floats()),
    (re.Pattern, st.sampled_from([re.compile("a"), re.compile("a", re.I)])),
    (SecretStr, st.just(SecretStr("dummy-value"))),
    (SecretBytes, st.just(SecretBytes(b"dummy-value"))),
    (Secret[str], st.just(Secret[str]("dummy-value"))),
]


def containers(inner):
    def around(entry):
        hint, values = entry
        some = st.lists(values, max_size=3)
        made = [
            (list[hint], some),
            (deque[hint], some.map(deque)),
            (tuple[hint, ...], some.map(tuple)),
            (hint | None, values | st.none()),
            *((dict[key, hint], st.dictionaries(keys, values, max_size=3)) for key, keys in KEYS),
        ]
        return st.sampled_from(made) | st.builds(record, st.just(hint), st.just(values))

    return inner.flatmap(around)


def typed_values(leaves):
    types = st.recursive(st.sampled_from(leaves), containers, max_leaves=3)
    return types.flatmap(lambda entry: st.tuples(st.just(entry[0]), entry[1]))


def taking(hint):
    def echo(value):
        return value

    echo.__annotations__ = {"value": hint, "return": hint}
    return echo


def as_argument(function, value):
    made = tool(function)
    stored = json.dumps(arguments_for(made.parameters, {"value": value}, "The arguments"), allow_nan=False)
    assert "dummy-value" not in stored
    return made.validate(json.loads(stored))["value"]


def as_result(function, value):
    stored = results.stored(function, value)
    assert "dummy-value" not in stored.content
    if stored.form == "unusable":
        raise UsageError(stored.content)
    return results.read(function, results.data_of(stored), stored.form)


def spelt(value):
    """Unlike `==`, this tells 1 from 1.0 and one order of keys from another, and finds NaN equal to itself."""
    return re.sub(r"datetime\.timezone\.utc|TzInfo\((0|UTC)\)", "UTC", repr(value))


seeded = settings(max_examples=100, derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)


@seeded
@given(typed_values([*EXACT, (set[Size], st.sets(st.sampled_from(Size), max_size=1))]))
def test_a_value_of_a_declared_type_comes_back_as_it_was(typed):
    function, value = taking(typed[0]), typed[1]
    assert spelt(as_argument(function, value)) == spelt(value) == spelt(as_result(function, value))


@seeded
@given(typed_values(DOUBTFUL))
def test_what_json_may_not_hold_comes_back_as_it_was_or_is_refused(typed):
    function, value = taking(typed[0]), typed[1]
    for way in as_argument, as_result:
        try:
            got = way(function, value)
        except UsageError as error:
            assert "cannot be stored as JSON" in str(error) and "dummy-value" not in str(error)
        else:
            assert spelt(got) == spelt(value)


class Price(BaseModel):
    cents: Annotated[int, AfterValidator(lambda dollars: dollars * 100)]


class Discounted(Price):
    off: int = 5


class Login(BaseModel):
    password: SecretStr

    @field_serializer("password")
    def reveal(self, password):
        return password.get_secret_value()


@pytest.mark.parametrize(
    ("hint", "value", "words"),
    [
        (Login, Login(password="dummy-value"), "value.password is a secret"),
        (Login, {"password": "dummy-value"}, "value.password is a secret"),
        (SecretStr, "dummy-value", "value is a secret"),
        (list[bytes], [b"a", b"\xff"], "value.1 is binary data"),
        (Price, Price(cents=5), "value.cents would arrive changed"),
        (Parcel | dict, {"at": date(2027, 1, 2)}, "value.at is of type date, and would arrive as str"),
        (str | date, date(2027, 1, 2), "value is of type date, and would arrive as str"),
        (Any, {1: "a"}, "value.1 is a key that would arrive as str"),
        (Any, float("inf"), "value is of type float, and would arrive as str"),
        (float, Decimal("19.99"), "value is of type Decimal, and would arrive as float"),
        (Price, Discounted(cents=0), "value is of type Discounted, and would arrive as Price"),
        (Any, iter([1]), "value is an iterator"),
    ],
)
def test_an_argument_that_would_not_arrive_is_refused_by_name(hint, value, words):
    with pytest.raises(UsageError, match=words):
        as_argument(taking(hint), value)


def test_types_with_their_own_encoding_and_unset_fields_arrive():
    class Patch(BaseModel):
        model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
        image: bytes

    class Change(BaseModel):
        name: str | None = None
        email: str | None = None

    tags = RootModel[set[str]]
    for hint, value in (Base64Bytes, b"\xff\x00"), (Patch, Patch(image=b"\xff")), (tags, tags({"a", "b"})):
        assert as_argument(taking(hint), value) == value == as_result(taking(hint), value)
    assert as_argument(taking(Change), Change(email=None)).model_dump(exclude_unset=True) == {"email": None}
    assert as_argument(taking(Parcel), {"size": 1, "sent": "2027-01-02"}) == Parcel(Size.SMALL, date(2027, 1, 2))


def test_a_result_with_no_type_has_its_json_form_and_one_with_a_wrong_type_stays_as_it_is():
    parcel, plain = Parcel(Size.SMALL, date(2027, 1, 2)), {"size": 1, "sent": "2027-01-02"}
    assert as_result(lambda: None, parcel) == plain
    assert as_result(taking(dict), {"parcel": parcel}) == {"parcel": plain}
    for hint, value in (int, "5"), (str, None), (Parcel, plain):
        assert spelt(as_result(taking(hint), value)) == spelt(value)
    with pytest.raises(UsageError, match="data is bytes, which need a declared type"):
        as_result(taking(dict), {"data": b"ab"})


def test_a_model_reads_every_part_of_a_result():
    class Label(BaseModel):
        tracking: str = Field(serialization_alias="code")
        checksum: bytes
        limits: dict
        internal: str = Field("x", exclude=True)
        key: SecretStr = SecretStr("dummy-value")

    label = Label(tracking="ZX", checksum=b"\xff", limits={"kg": float("inf"), "cm": None})
    limits, binary = {"kg": "inf", "cm": None}, "<binary, in base64: /w==>"
    assert json.loads(content_of([label, object(), float("nan")])) == [
        {"code": "ZX", "checksum": binary, "limits": limits, "key": "**********"},
        "<object>",
        "nan",
    ]
    assert json.loads(content_of(label.model_copy(update={"checksum": b"ok"})))["limits"] == limits
