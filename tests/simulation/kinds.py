"""What each tool declares, which service it pays, and how a deploy may change it."""

from typing import NamedTuple


class Kind(NamedTuple):
    name: str
    policy: str = "report"
    identity: tuple | None = None
    verified: bool = False
    approved_above: int | None = None
    timeout: float | None = None
    settle: float = 0
    fails_on: bool = False
    read_only: bool = False
    undoable: bool = False
    background: bool = False
    approval_timeout: float | None = None
    aliases: tuple = ()
    rush: bool | None = None
    """The default of the argument `rush`, once a deploy has added it."""
    service: str = "bank"
    honours_keys: bool = False

    @property
    def names(self):
        return (self.name, *self.aliases)

    @property
    def undo(self):
        """An undo has none of its step's options."""
        return Kind(self.name, "ask", aliases=self.aliases, service=self.service)

    def needs_approval(self, arguments):
        return self.approved_above is not None and arguments["cents"] > self.approved_above


KINDS = (
    Kind("pay"),
    Kind("ship", identity=("order",), timeout=0.5),
    Kind("put", "retry", timeout=0.5, honours_keys=True),
    Kind("book", "retry", identity=("order",), honours_keys=True),
    Kind("store", "retry", verified=True, approved_above=2),
    Kind("wire", "ask", timeout=0.5),
    Kind("sell", "ask", identity=("order",), verified=True, settle=1),
    Kind("mail", verified=True, timeout=0.5),
    Kind("refund", identity=("order",), approved_above=1),
    Kind("tip", approved_above=2, timeout=0.5, fails_on=True),
    Kind("bill", identity=("order", "cents"), verified=True, approved_above=1, settle=6, honours_keys=True),
    Kind("gift", identity=("order", "cents")),
    Kind("look", read_only=True, timeout=0.5),
)


def family(name):
    """What a tool was called before any deploy renamed it."""
    return name.partition("_")[0]


def at_another_service(kind):
    """A different tool of the same name, as another team might write it."""
    return kind._replace(service="card", verified=not kind.read_only, settle=0)


def redeployed(kind, random, change=None):
    """The tool's next version, and what changed."""
    renamed = kind.name + "_new"
    changes = {
        "renames a tool": {"name": renamed, "aliases": kind.names},
        "renames a tool with no alias": {"name": renamed, "aliases": ()},
        "changes a default": {"rush": not kind.rush},
        "adds to an identity": {"rush": bool(kind.rush), "identity": ("order", "rush")},
        "changes a policy": {"policy": "report" if kind.policy == "retry" else "retry"},
    }
    change = change or random.choice(list(changes)[: 3 if kind.read_only else None])
    return kind._replace(**changes[change]), change
