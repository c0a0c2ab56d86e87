"""What a seed chooses before it begins: which faults are on, which tools exist, and how everybody behaves.

One mixture of everything would rarely tell a long story about one order, so a seed's remainder gives it a theme.
Every fifth seed has a narrow focus instead.
"""

from outlast import Limits
from tests.simulation.focuses import FOCUSES
from tests.simulation.kinds import KINDS
from tests.simulation.workflows import Plan, new_plan

FAULTS = {
    "disk: slow": 0.02, "disk: full": 0.015, "disk: short write": 0.2, "disk: sync failed": 0.02,
    "disk: folder sync failed": 0.02,
    "model: slow": 0.1, "model: cut stream": 0.2, "model: bad key": 0.04, "model: stale reasoning": 0.04,
    "model: overflow": 0.15, "model: no summary": 0.4,
    "reply: empty": 0.03, "reply: tool stop with no calls": 0.1, "reply: refusal": 0.03, "reply: pause": 0.05,
    "reply: truncated": 0.05, "reply: reused id": 0.5, "reply: illegal id": 0.2, "reply: doubled call": 0.2,
    "reply: illegal or unknown name": 0.08, "reply: broken arguments": 0.08,
    "tool: slow": 0.15, "tool: fails": 0.15, "tool: long result": 0.3, "tool: unknown before its effect": 0.15,
    "tool: unknown after its effect": 0.3, "verify: cannot tell": 0.4, "verify: raises": 0.2,
    "network: request lands late": 0.2, "network: request lands twice": 0.3, "person: answers early": 0.5,
    "undo: unknown after its effect": 0.2,
}  # fmt: skip
"""The chance of each at each opportunity. A seed turns some off and doubles some, so that none always hides another."""

_PAYMENT_FAULTS = ("tool", "verify", "network", "person", "undo")
_LOST_ANSWERS = {"tool: unknown after its effect": 0.6, "tool: slow": 0}
_LATE_RESULTS = {"tool: slow": 0.7, "tool: unknown before its effect": 0, "person: answers early": 1}
_FAILING_STEPS = {"tool: fails": 0.3, "tool: unknown after its effect": 0.4, "tool: slow": 0}


def focus_of(seed):
    return list(FOCUSES)[seed // 5 % len(FOCUSES)] if seed % 5 == 4 else None


def is_about_payments(seed):
    """These seeds are short, mostly spare the disk and the model, and follow a few orders to their end."""
    return seed % 2 == 1 and not focus_of(seed)


def has_long_work(seed):
    return seed % 4 >= 2 and not focus_of(seed)


def is_about_calls(seed):
    return is_about_payments(seed) and not has_long_work(seed)


class Scenario:
    def __init__(self, seed, random):
        self.plan, self.background, self.talks = None, set(), False
        self.deploy, self.only_actions = None, ()
        self.freeing, self.impatience = 0.4, 0
        """The chances that a person decides on a held call, and that a caller prompts again instead of answering."""
        self.undoing = 0.5
        """The chance that a person has a partly done call undone."""
        self.punctual = True
        """Whether callers see to a wait as soon as they can, or leave it until something else wakes the session."""
        self.calls_per_reply = (1, 1, 2, 3)
        self.snapshot_after = random.choice((0, 100, 2000, None, None, None))
        """The bytes of journal after which a snapshot is due. With None, no journal here grows enough for one."""
        if name := focus_of(seed):
            self._focus_on(FOCUSES[name])
        else:
            self._choose_theme(seed, random)

    def _focus_on(self, focus):
        self.about_payments, self.two_services = True, focus.two_services
        self.rates, self.kinds = dict.fromkeys(FAULTS, 0) | focus.faults, [focus.kind]
        self.mortality, self.delegating = focus.mortality, 0.4 if focus.two_services else 0
        self.deploy, self.deploy_rate = focus.deploy, 0.8 if focus.deploy else 0
        self.only_actions, self.actions = focus.actions, 6 if focus.actions else 0
        self.freeing, self.impatience, self.undoing = focus.freeing, focus.impatience, focus.undoing
        self.calls_per_reply, self.talks, self.punctual = focus.calls_per_reply, focus.talks, focus.punctual
        self.background = {"tools"} if focus.kind.background else set()
        self.calls, self.storm_ends_after, self.limits = 8, 6, Limits(result_chars=400)
        if focus.stages:
            self.plan = Plan(tuple(enumerate(focus.stages)), focus.kind)

    def _choose_theme(self, seed, random):
        self.about_payments = is_about_payments(seed)
        self.two_services = random.random() < 0.5
        (self._follow_orders if self.about_payments else self._mix_everything)(random)
        if has_long_work(seed):
            self._add_long_work(random)
        elif self.about_payments and random.random() < 0.25:
            self.rates |= _LATE_RESULTS
            self.kinds = [random.choice([kind for kind in KINDS if kind.timeout])]
        elif self.about_payments:
            self.rates |= _LOST_ANSWERS

    def _mix_everything(self, random):
        self.rates = {fault: rate * random.choice((0, 0, 0, 1, 1, 2)) for fault, rate in FAULTS.items()}
        self.mortality, self.deploy_rate = random.choice((0, 0.3, 0.6, 0.9)), random.choice((0, 0.05, 0.2))
        self.kinds = random.sample(KINDS, random.choice((1, 1, 2, 3)))
        self.delegating, self.calls = random.choice((0, 0.25, 0.5)), random.randint(3, 24)
        self.actions, self.storm_ends_after = random.randint(1, 12), random.choice((0.1, 1, 3))
        self.limits = Limits(
            steps=random.choice((None, None, None, 3)),
            tokens=random.choice((None, None, None, None, 200)),
            seconds=random.choice((None, None, None, None, 0.05, 1)),
            depth=random.choice((1, 3, 3)),
            children=random.choice((1, 8, 8)),
            calls=random.choice((1, 16, 16)),
            context_tokens=random.choice((None, None, 250)),
            result_chars=400,
        )

    def _follow_orders(self, random):
        self.rates = {
            fault: rate * random.choice((0, 1, 2) if fault.startswith(_PAYMENT_FAULTS) else (0, 0, 0, 0, 0, 0.5))
            for fault, rate in FAULTS.items()
        }
        self.mortality, self.deploy_rate = random.choice((0, 0, 0.3)), random.choice((0, 0.3, 0.7))
        self.kinds = [random.choice(KINDS)]
        self.delegating = 0.5 if self.two_services else random.choice((0, 0, 0.4))
        self.calls = random.randint(4, 12)
        self.actions, self.storm_ends_after = random.randint(0, 2), 6
        self.limits = Limits(result_chars=400)

    def _add_long_work(self, random):
        """A resumable tool, background calls, approvals that expire and talk while waiting, in some mixture."""
        self.background = {name for name in ("tools", "workflow", "helper") if random.random() < 0.25}
        self.talks = random.random() < 0.3
        self.kinds = [kind._replace(approval_timeout=random.choice((None, 0.1))) for kind in self.kinds]
        self.kinds[-1] = self.kinds[-1]._replace(background="tools" in self.background)
        if random.random() < 0.8:
            step = self.kinds[0]._replace(undoable=not self.kinds[0].read_only and random.random() < 0.7)
            if random.random() < 0.5:
                self.kinds[0] = step
            else:
                step = step._replace(name="charge")  # Only the body knows this tool.
            self.plan = new_plan(step, random)
            if step.undoable and self.about_payments and random.random() < 0.4:
                self.rates |= _FAILING_STEPS
