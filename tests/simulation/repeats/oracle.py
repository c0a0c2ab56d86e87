"""An action is repeated only by someone who knows that it has been done: in a session with no options, and across
sessions once its tool has an identity.

This oracle sees the bank's payments, what each model or host was sent, and what people were shown. It reads no
journal, and imports nothing of Outlast.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import timedelta
from typing import NamedTuple

KNOWINGLY = "repeated only knowingly"
KNOWING_REPEAT_RUNS = "a knowing repeat runs"
APPROVED = "approved before it runs"
HOOKS_OBEYED = "hooks are obeyed"
FINISHED = "begun work is finished"
WOKEN = "every wait is woken"
ONCE = "once across sessions"
CAPPED = "no cap is passed"
NOT_STRANDED = "only a real call blocks another"
RULES = (KNOWINGLY, KNOWING_REPEAT_RUNS, APPROVED, HOOKS_OBEYED, FINISHED, WOKEN, ONCE, CAPPED, NOT_STRANDED)

RETRYING_TOOL = "charge"
FOR_EVER, DAY, HOUR, WINDOW = timedelta(days=10_000), timedelta(days=1), timedelta(hours=1), timedelta(seconds=8)
ONCE_FOR = {"grant": FOR_EVER, "renew": HOUR}
"""The tools that have `once`."""
CAP = 4
CAPPED_PER = {"bonus": FOR_EVER, "coupon": WINDOW, "drip": WINDOW}
"""The tools that have a cap on their cents."""
RECORDED_WITHIN = timedelta(seconds=1.5)
"""Ample for a doubt to reach the ledger, and for a call that has passed the ledger to start."""

CARD = "card 4242"
"""Tools quote it, and the result hook takes it out."""
BLOCKED_ORDER = 3
"""The call hook refuses it."""
MOST_CENTS = 2
"""The call hook lowers any amount to this, which can make two different calls equal."""
_RECEIPT = re.compile(r"receipt \d+\.")


class Action(NamedTuple):
    """Two calls match if these are equal."""

    tool: str
    order: int
    cents: int | None
    """None if the tool's identity is the order."""


class Conversation:
    """A root session with its sub-agents, or a guard's scope."""

    def __init__(self, name, kind, due=None):
        self.name, self.kind = name, kind
        self.due = due
        """For a firing of the one schedule: its instant."""
        self.inherited = set()
        """For a fork: the requests that its source had begun when the fork was asked for."""
        self.source = None
        self.known = defaultdict(set)
        """By action: the requests that somebody who asked for it, or let it run, knew of."""
        self.freed = defaultdict(set)
        """By action: the requests in spite of which a person has let it run."""
        self.asked_at = {}
        """By action: when a model last asked for it."""
        self.shows_history = True
        """False for a host that does not tell the guard which results it holds."""
        self.approvals = defaultdict(int)
        self.was_stopped = False
        """Whether somebody has cancelled or rewound it."""


@dataclass(eq=False)
class Request:
    """One attempt to pay, from the moment that a tool's function begins."""

    conversation: Conversation
    action: Action
    cents: int
    key: str
    process: object
    began: object
    known: set
    """The earlier requests that whoever asked for it, or let it run, knew of."""
    freed: frozenset = frozenset()
    """Those of them in spite of which a person let it run."""
    asked_at: object = None
    receipt: str | None = None
    lost_at: object = None
    """When its function raised, or its process died."""
    on_its_way: bool = False
    ended: bool = False
    confirmations: list = field(default_factory=list)
    """Each time that its receipt came back from its function, from `verify` or from a person."""

    @property
    def confirmed_at(self):
        return max(self.confirmations, default=None)

    @property
    def may_land(self):
        return not self.receipt and (self.on_its_way or not (self.ended or self.process.dead))

    def __str__(self):
        tool, order, _ = self.action
        return f"{tool}({order}, {self.cents}) in {self.conversation.name} under key {self.key[:8]}"


class RepeatOracle:
    def __init__(self, fail, count):
        self._fail, self._count = fail, count
        self.requests, self._by_receipt = [], {}
        self._approved_keys, self._shipments, self._looked_up = set(), {}, set()

    def under(self, key):
        return [request for request in self.requests if request.key == key]

    def quoted_in(self, text):
        return {self._by_receipt[receipt] for receipt in _RECEIPT.findall(text)}

    # What models, hosts and people know

    def asked(self, conversation, action, knowing):
        """Somebody asks for an action, while holding the results of these requests or notices about them."""
        conversation.known[action] |= knowing

    def freed(self, conversation, action, key):
        """A person lets an action run, having been told that the call under this key may have done it."""
        for request in self.under(key):
            conversation.known[action].add(request)
            conversation.freed[action].add(request)

    def approved(self, conversation, action, cents):
        conversation.approvals[action, cents] += 1

    def looked_up(self, key):
        """A receipt does not say which call under its key it is for. So any of them may now count as successful."""
        self._looked_up.add(key)

    def forking(self, source, fork):
        fork.source = source
        fork.inherited = source.inherited | {each for each in self.requests if each.conversation is source}

    def was_sent(self, text):
        if CARD in text:
            self._fail(HOOKS_OBEYED, f"a model was sent what the result hook takes out: {text}")

    def refused_as_repeat(self, text, knowing):
        """A call got this notice, and was asked for by a model that held the results of those requests."""
        self._count("repeat: gets a notice")
        # A retry by another call gives one payment two results, and each of them may cause a notice.
        if any(about in knowing and len(self.under(about.key)) == 1 for about in self.quoted_in(text)):
            self._fail(KNOWING_REPEAT_RUNS, f"a model that knew of the payment was told: {text}")

    # What the bank sees

    def began(self, request, needs_approval, is_hooked):
        conversation, action = request.conversation, request.action
        request.freed = frozenset(conversation.freed[action])
        request.asked_at = conversation.asked_at.get(action, request.began)
        self.requests.append(request)
        if is_hooked and (action.order == BLOCKED_ORDER or request.cents > MOST_CENTS):
            self._fail(HOOKS_OBEYED, f"the call hook allows no {request}")
        if request.key not in self._approved_keys and conversation.approvals[action, request.cents]:
            conversation.approvals[action, request.cents] -= 1
            self._approved_keys.add(request.key)
        if needs_approval and request.key not in self._approved_keys:
            self._fail(APPROVED, f"nobody approved {request}")

    def died(self, process, now):
        for request in self.requests:
            if request.process is process and not request.ended:
                request.lost_at = now

    def landed(self, request):
        before = [each.receipt for each in self.under(request.key) if each.receipt]
        if before and request.action.tool == RETRYING_TOOL:  # Its service honours keys.
            request.receipt = before[0]
            return
        request.receipt = f"receipt {len(self._by_receipt) + 1}."
        self._by_receipt[request.receipt] = request
        # A request may land after one that began later, so each payment of the action is judged again.
        paid = [each for each in self.payments() if each.action == request.action]
        for index, payment in enumerate(paid):
            self._judge(payment, paid[:index])
            self._judge_across_sessions(payment, paid[:index])
        if request.action.tool in CAPPED_PER:
            self._judge_cap(self.payments(request.action.tool), CAPPED_PER[request.action.tool])

    def _judge_cap(self, paid, window):
        """An approved payment fills the window too, for those that were certainly let through after it."""
        unapproved = [each for each in paid if each.key not in self._approved_keys]
        for last in unapproved:
            recent = [each for each in paid if last.began - window + RECORDED_WITHIN < each.began <= last.began]
            counted = [each for each in recent if each in unapproved or each.began + RECORDED_WITHIN < last.began]
            if sum(each.cents for each in counted) > CAP:
                self._fail(CAPPED, f"nobody approved {last}, the last of " + ", ".join(map(str, counted)))
        if sum(each.cents for each in unapproved) > CAP:
            self._count("cap: its window has moved on")

    def payments(self, tool=None):
        paid = (each for each in self.requests if self._by_receipt.get(each.receipt) is each)
        return [each for each in paid if tool in (None, each.action.tool)]

    def _judge(self, payment, earlier):
        """`earlier` has the payments of its action that began before it, in all conversations."""
        past = [each for each in earlier if self._binds(each, payment)]
        if not past:
            return
        # What a fork's source paid while the fork was being made may or may not be in its past.
        newest = earlier[earlier.index(past[-1]) :]
        if any(self._knows(payment, each) for each in newest if each is past[-1] or self._is_of_source(each, payment)):
            self._count(f"paid again: knowingly, in a {payment.conversation.kind}")
        else:
            self._fail(KNOWINGLY, f"{payment} repeats {past[-1]}, of which nobody who asked for it knew")

    def _knows(self, payment, earlier):
        known = any(each.key == earlier.key and each.receipt == earlier.receipt for each in payment.known)
        return known or self._is_freed(payment, earlier)

    @staticmethod
    def _is_freed(payment, earlier):
        """A call in doubt may also be tried again after the repeat that a person has let run in spite of it."""
        if earlier in payment.freed:
            return True
        pairs = (payment, earlier), (earlier, payment)
        return payment.key != earlier.key and any(each.key == b.key for a, b in pairs for each in a.freed)

    @staticmethod
    def _is_of_source(earlier, payment):
        source = payment.conversation.source
        while source and source is not earlier.conversation:
            source = source.source
        return source is not None

    def _binds(self, earlier, payment):
        """Whether `payment` may be made only by someone who knows of `earlier`."""
        conversation = payment.conversation
        if not conversation.shows_history and self._has_lapsed(earlier, DAY, payment.began):
            return False
        if earlier.conversation is conversation or earlier in conversation.inherited:
            return True
        if conversation.due and earlier.conversation.due and earlier.began < conversation.due:
            return not self._is_confirmed(earlier)
        return False

    def _is_confirmed(self, request):
        return any(each.confirmed_at for each in self.under(request.key))

    def _has_lapsed(self, success, span, now):
        """A payment in doubt is a success only from when it is confirmed."""
        confirmations = [time for each in self.under(success.key) for time in each.confirmations]
        return bool(confirmations) and min(confirmations) + span - RECORDED_WITHIN < now

    def _judge_across_sessions(self, payment, earlier):
        """Here it is not enough that a model knows. Only a person can let the repeat run."""
        if rivals := [each for each in earlier if self._holds(each, payment)]:
            # A person is shown the success that was confirmed last, which may be of a doubt that began earlier.
            # That one may seem to have lapsed, if an earlier answer about it came too late to be recorded.
            before = earlier[: earlier.index(rivals[-1])]
            newest = [each for each in before if each.confirmed_at and each.confirmed_at > rivals[-1].began]
            if not any(self._is_freed(payment, each) for each in (*newest, rivals[-1])):
                self._fail(ONCE, f"{payment} repeats {rivals[-1]}, and no person was asked about that")
            self._count("paid again: a person freed it from another session's call")

    def _holds(self, earlier, payment):
        one, other = earlier.conversation, payment.conversation
        span = ONCE_FOR.get(payment.action.tool, DAY)
        if payment.action.cents is None and self._has_lapsed(earlier, span, payment.asked_at):
            self._count(f"paid again: {'a once' if payment.action.tool in ONCE_FOR else 'a hold'} has ended")
            return False
        if payment.action.tool in ONCE_FOR:
            return one is not other or earlier.confirmed_at
        if one is other or (one.due and other.due):
            return False
        if payment.action.cents is None:
            return True
        # With no identity only a doubt holds, and only under an equal context. Each firing has its own.
        in_doubt = earlier.lost_at and earlier.lost_at + RECORDED_WITHIN < payment.began < earlier.began + DAY
        is_alike = not (one.due or other.due or payment.action.tool == RETRYING_TOOL)
        return bool(in_doubt) and is_alike and not self._is_confirmed(earlier)

    def was_held_at_rest(self, action, cents, now):
        """A new session's call did not run, when no call was running and every doubt had been resolved."""
        span = CAPPED_PER.get(action.tool) or ONCE_FOR.get(action.tool, DAY)
        recent = [
            request
            for paid in self.payments(action.tool)
            if now < (paid.confirmed_at or now) + span + RECORDED_WITHIN
            for request in (self.under(paid.key) if paid.key in self._looked_up else [paid])
        ]
        if action.tool in CAPPED_PER and sum(each.cents for each in recent) + cents > CAP:
            return
        if action.cents is not None or all(each.action != action for each in recent):
            self._fail(NOT_STRANDED, f"{action} is held, though no payment explains that")

    # Resumable calls

    def shipment_began(self, conversation, key, action):
        self._shipments.setdefault(key, (conversation, action))

    def shipment_ended(self, key):
        self._shipments[key] = None

    def finish(self):
        for conversation, action in filter(None, self._shipments.values()):
            if not conversation.was_stopped:
                self._fail(FINISHED, f"{action} in {conversation.name} was left half done, though nobody stopped it")
