"""A folded state as bytes, and back. msgspec follows the annotations, so a new field needs no change here."""

from collections.abc import Callable
from functools import cache
from typing import Any, get_args, get_type_hints

import msgspec

from outlast.core.operations.operation import Operation
from outlast.core.state.archive import Archive
from outlast.core.state.session import State


class PackedState(msgspec.Struct, array_like=True):
    state: bytes
    operations: list[bytes]
    """The state names each by its id."""
    archives: list[tuple[bytes, list[bytes]]]
    """The recent entries and the buckets of each. The state names it by its place here."""


@cache
def _operation_fields() -> type[msgspec.Struct]:
    return msgspec.defstruct("OperationFields", list(get_type_hints(Operation).items()))


def pack(state: State, prepare: Callable[[Any], Any] = lambda struct: struct) -> PackedState:
    """`prepare` may replace the state, and the fields of each operation, before they are encoded."""
    packed = PackedState(b"", [], [])
    named: dict[str, Operation] = {}
    unpacked: list[Operation] = []

    def reference(value: Operation | Archive[Any]) -> str | int:
        if isinstance(value, Archive):
            value.compact()
            packed.archives.append((msgspec.json.encode(value.recent), value.buckets))
            return len(packed.archives) - 1
        if value.id not in named:
            named[value.id] = value
            unpacked.append(value)
        return value.id

    packed.state = msgspec.json.encode(prepare(state), enc_hook=reference)
    for operation in unpacked:  # It grows as steps are met.
        fields = _operation_fields()
        own = fields(*(getattr(operation, name) for name in fields.__struct_fields__))
        packed.operations.append(msgspec.json.encode(prepare(own), enc_hook=reference))
    return packed


def unpack(packed: PackedState) -> State:
    """Bytes that `pack` did not make may raise any exception. They can name no class, and so run no code."""
    operations: dict[str, Operation] = {}

    def referent(kind: Any, reference: Any) -> Operation | Archive[Any]:
        if kind is Operation:
            return operations.setdefault(reference, Operation.__new__(Operation))
        [values], (recent, buckets) = get_args(kind), packed.archives[reference]
        return Archive(values, msgspec.json.decode(recent, type=dict[str, values]), buckets)  # type: ignore[valid-type]

    for data in packed.operations:
        fields = msgspec.structs.asdict(msgspec.json.decode(data, type=_operation_fields(), dec_hook=referent))
        vars(referent(Operation, fields["id"])).update(fields)
    return msgspec.json.decode(packed.state, type=State, dec_hook=referent)
