"""Turns annotations, as people write them, into types that pydantic accepts."""

import ast
import collections.abc
import inspect
import linecache
import operator
import sys
import types
import typing
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any, TypeVar

import typing_extensions

T = TypeVar("T")


class Names:
    """The names that the annotations of a function or class may use, also those that its module never defines."""

    def __init__(self, owner: Any) -> None:
        module = sys.modules.get(getattr(owner, "__module__", ""))
        self._globals: dict[str, Any] = getattr(owner, "__globals__", None) or getattr(module, "__dict__", {})
        self._qualified_name: str = getattr(owner, "__qualname__", "")
        self.found: dict[str, Any] = {each.__name__: each for each in getattr(owner, "__type_params__", ())}
        if inspect.isclass(owner):
            self.found[owner.__name__] = owner
        self._modules = [self._globals]
        """The owner's module, and those of the classes in its hints, whose fields may need names too."""

    def resolve(self, annotation: Any) -> Any:
        """The annotation with every string in it evaluated."""
        holder = types.SimpleNamespace(__annotations__={"hint": annotation})
        hint = self.supply(lambda: typing.get_type_hints(holder, self._globals, self.found, True)["hint"])
        parts = [hint]
        for part in parts:
            parts += typing.get_args(part)
            if inspect.isclass(part) and (module := sys.modules.get(part.__module__)):
                self._modules.append(vars(module))
        return hint

    def supply(self, evaluate: Callable[[], T]) -> T:
        """Call `evaluate`, and look up each name that it misses, so that nothing else is imported."""
        tried: set[str] = set()
        while True:
            try:
                return evaluate()
            except NameError as error:
                if not error.name or error.name in tried:
                    raise
                tried.add(error.name)
                self._find(error.name)

    def _find(self, name: str) -> None:
        for scope in self._enclosing_scopes():
            if name in scope:
                self.found[name] = scope[name]
                return
        for module in self._modules:
            for statement in _type_checking_statements(module, name):
                code = compile(ast.Module([statement], []), "<TYPE_CHECKING>", "exec")
                self.supply(partial(exec, code, module, self.found))
            if name in self.found:
                return

    def _enclosing_scopes(self) -> Iterator[collections.abc.Mapping[str, Any]]:
        """The class around a method, and the bodies around a definition for as long as they are running."""
        outer = self._qualified_name.split(".")[:-1]
        if outer and inspect.isclass(owner := self._globals.get(outer[0])):
            yield vars(owner)
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if frame.f_globals is self._globals and frame.f_code.co_name in outer:
                yield frame.f_locals


def _type_checking_statements(namespace: dict[str, Any], name: str) -> Iterator[ast.stmt]:
    """The imports and aliases under a module's `if TYPE_CHECKING:` that define `name`, and nothing else."""
    source = "".join(linecache.getlines(namespace.get("__file__") or "", namespace))
    for block in ast.parse(source).body:
        if isinstance(block, ast.If) and "TYPE_CHECKING" in ast.unparse(block.test):
            for statement in (node for each in block.body for node in ast.walk(each)):
                match statement:
                    case ast.Import() | ast.ImportFrom():
                        statement.names = [n for n in statement.names if (n.asname or n.name.split(".")[0]) == name]
                        if statement.names:
                            yield statement
                    case ast.Assign(targets=[ast.Name(id=defined)]) | ast.AnnAssign(target=ast.Name(id=defined)):
                        if defined == name:
                            yield statement


def declared_parameters(function: Any) -> list[inspect.Parameter]:
    return list(inspect.signature(function, **_leniently("annotation_format")).parameters.values())


def _leniently(option: str) -> dict[str, Any]:
    """From Python 3.14, reading annotations fails on a name that is not defined, unless this format is asked for."""
    return {option: typing_extensions.Format.FORWARDREF} if sys.version_info >= (3, 14) else {}


def portable(hint: Any, rebuilt: dict[type, Any]) -> Any:
    """The hint without the forms that pydantic refuses or only validates lazily.

    `rebuilt` remembers each TypedDict that was replaced, since one may be used twice or refer to itself.
    """
    if hint is typing.LiteralString:
        return str
    if typing.is_typeddict(hint):
        return rebuilt.get(hint) or _portable_typed_dict(hint, rebuilt)
    origin, old = typing.get_origin(hint), typing.get_args(hint)
    new = tuple(portable(argument, rebuilt) for argument in old)
    if origin in (collections.abc.Iterable, collections.abc.Collection):
        return types.GenericAlias(list, new or Any)
    if all(map(operator.is_, old, new)):
        return hint
    return reduce(operator.or_, new) if origin is types.UnionType else origin[new if len(new) > 1 else new[0]]


def _portable_typed_dict(hint: Any, rebuilt: dict[type, Any]) -> Any:
    """Before Python 3.12, pydantic accepts only the TypedDict of `typing_extensions`."""
    names = Names(hint)
    written = inspect.get_annotations(hint, **_leniently("format"))
    fields = {name: names.resolve(annotation) for name, annotation in written.items()}
    for name in hint.__optional_keys__:
        if typing.get_origin(fields[name]) not in (typing.Required, typing.NotRequired):
            fields[name] = typing.NotRequired[fields[name]]
    rebuilt[hint] = copy = typing.cast(Any, typing_extensions.TypedDict)(hint.__name__, fields)
    copy.__annotations__ = {name: portable(field, rebuilt) for name, field in fields.items()}
    copy.__doc__ = hint.__doc__
    return copy
