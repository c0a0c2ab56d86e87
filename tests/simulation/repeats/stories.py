"""What a seed chooses before it begins. Most take the next narrow story, and the others mix everything."""

from datetime import timedelta
from typing import NamedTuple

from tests.simulation.repeats.oracle import DAY, HOUR, WINDOW

EVERY = 7
"""Each seed that is a multiple of this runs in the shop."""

FAULTS = {
    "disk: slow": 0.02, "model: slow": 0.1, "tool: slow": 0.15, "tool: fails": 0.1, "tool: raises before acting": 0.1,
    "tool: raises after acting": 0.25, "network: request lands late": 0.15, "verify: cannot tell": 0.3,
    "host: loses a result": 0.2, "host: gives up waiting": 0.1,
}  # fmt: skip

HOSTS = ("bare", "ids", "seen")
"""What a loop tells the guard: nothing, the ids of calls and replies, or also which results its history holds."""


class Story(NamedTuple):
    tools: tuple
    faults: dict
    """The chance of each. All others are off."""
    chats: int = 1
    hosts: tuple = ()
    """One for each guarded scope."""
    runners: int = 0
    scheduled: bool = False
    actions: tuple = ("run",)
    """The names of what callers do unprompted."""
    calls_per_reply: tuple = (1,)
    delegating: float = 0
    orders: int = 1
    amounts: int = 1
    hooked: bool = False
    misspelt: bool = False
    """Whether the guard is given the options of `wire` under a name that is nearly right."""
    mortality: float = 0
    context_tokens: int | None = None
    snapshot_after: int | None = None
    span: timedelta | None = None
    """Callers and people often stay away for about this long, so that a window or a hold can end."""

    @property
    def rates(self):
        return self.faults


_RAISES = {"tool: raises after acting": 0.6}
_SOME_DOUBTS = {"tool: raises after acting": 0.2, "tool: raises before acting": 0.1}
_REFUND = ("refund",)

STORIES = {
    "raising after acting": Story(_REFUND, _RAISES),
    "twice in one reply": Story(_REFUND, {"tool: slow": 0.2}, calls_per_reply=(2, 3)),
    "two sub-agents": Story(_REFUND, {"tool: slow": 0.2}, calls_per_reply=(1, 2), delegating=0.7),
    "rewinds": Story(_REFUND, {}, actions=("rewind",)),
    "compactions": Story(_REFUND, {}, actions=("compact",), orders=2),
    "forks": Story(_REFUND, {"tool: slow": 0.2, "tool: raises after acting": 0.2}, actions=("fork",)),
    "a slow bank": Story(("transfer",), {"network: request lands late": 0.7}),
    "large amounts": Story(("payout",), {}, amounts=3),
    "any news": Story(("ship",), {}, actions=("run", "send")),
    "hooks": Story(_REFUND, {}, calls_per_reply=(2,), orders=3, amounts=3, hooked=True, delegating=0.3),
    "a guarded library": Story(_REFUND, _RAISES, chats=0, hosts=("seen", "bare")),
    "lost results": Story(_REFUND, {"host: loses a result": 0.4}, chats=0, hosts=HOSTS, actions=("run", "rewind")),
    "a misspelt name": Story(("wire",), {}, chats=0, hosts=("ids",), misspelt=True),
    "schedules": Story(_REFUND, _RAISES, chats=0, runners=2, scheduled=True, mortality=0.3),
    "racing sessions": Story(("credit", "grant"), {"tool: fails": 0.3}, chats=2, hosts=("ids",), orders=3),
    "doubts elsewhere": Story(("credit",), _RAISES | {"tool: raises before acting": 0.3}, chats=2, orders=2),
    "killed claimants": Story(("credit",), {}, chats=2, hosts=("ids",), orders=9, mortality=0.9),
    "killed scripts": Story(_REFUND, {"tool: slow": 0.5, "host: loses a result": 0.5}, chats=0, hosts=("bare",) * 3),
    "racing for a cap": Story(("bonus",), {}, chats=3, hosts=("ids",), orders=9, amounts=3, actions=("resume",)),
    "a sliding window": Story(("coupon",), _SOME_DOUBTS, chats=3, hosts=("ids",), orders=9, amounts=3, span=WINDOW),
    "a rate limit": Story(("drip",), _SOME_DOUBTS, chats=3, hosts=("ids",), orders=9, amounts=3, span=WINDOW),
    "the next day": Story(("credit",), _SOME_DOUBTS, chats=3, hosts=("ids",), span=DAY),
    "yesterday's doubts": Story(_REFUND, _RAISES, chats=3, hosts=("bare",), span=DAY),
    "once an hour": Story(("renew",), _SOME_DOUBTS, chats=2, hosts=("seen",), span=HOUR),
}
_MIXED = len(STORIES)
"""How many seeds mix everything, after each round of the stories."""
_ACTIONS = ("run", "send", "resume", "answer", "cancel", "suspend", "rewind", "compact", "fork", "withhold")
_TOOLS = (
    "refund",
    "refund",
    "credit",
    "credit",
    "grant",
    "renew",
    "bonus",
    "coupon",
    "drip",
    "transfer",
    "payout",
    "charge",
    "wire",
    "notify",
    "ship",
)


def story_of(seed):
    """Its name, or None for a mixture."""
    index = seed // EVERY % (len(STORIES) + _MIXED)
    return list(STORIES)[index] if index < len(STORIES) else None


def chosen(seed, random):
    if name := story_of(seed):
        return STORIES[name]
    hosts = tuple(random.choice(HOSTS) for _ in range(random.choice((0, 0, 1, 2))))
    runners = random.choice((0, 0, 0, 1, 2))
    tools = tuple(dict.fromkeys(random.sample(_TOOLS, random.choice((1, 1, 2)))))
    span = {"coupon": WINDOW, "drip": WINDOW, "renew": HOUR}.get(tools[0]) or random.choice((None, None, DAY))
    return Story(
        tools=tools,
        span=None if runners else span,  # A runner would poll through all that time.
        faults={fault: rate * random.choice((0, 1, 2)) for fault, rate in FAULTS.items()},
        chats=random.choice((0, 1) if hosts else (1, 2, 2)),
        hosts=hosts,
        runners=runners,
        scheduled=bool(runners) and random.random() < 0.4,
        actions=("run", *random.sample(_ACTIONS, 4)),
        calls_per_reply=(1, 1, 2, 3),
        delegating=random.choice((0, 0.3, 0.6)),
        orders=random.choice((1, 2, 3)),
        amounts=random.choice((1, 1, 3)),
        hooked=random.random() < 0.3,
        mortality=random.choice((0, 0.3, 0.7)),
        context_tokens=random.choice((None, None, 400)),
        snapshot_after=random.choice((0, 2000, None, None)),
    )
