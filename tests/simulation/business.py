"""The business oracle: judges what the services were paid against what people were shown and what tools declare.

It never reads an event or a call id, and it imports nothing of Outlast.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

PAID_ONCE = "paid once"
APPROVED_AS_SHOWN = "approved as shown"
ACCOUNTED_FOR = "every payment accounted for"

_RECEIPT = re.compile(r"receipt (\d+)/\d+\.")


def orders_with_receipts(text):
    return {int(order) for order in _RECEIPT.findall(text)}


@dataclass(eq=False)
class Request:
    """One attempt to pay an order, from the moment that a tool's function begins."""

    tool: object
    """What the tool declared in the deploy that made the request."""
    arguments: dict
    key: str
    process: object
    returned: bool = False
    """Whether the function has ended."""
    delay: float | None = None
    """How long the network holds the request, for as long as it does."""
    receipt: str | None = None
    missed: bool = False
    """Whether somebody said that it had not happened while it could still land."""
    written_off: str | None = None
    """Who said so, for as long as that excuses a second payment."""

    @property
    def order(self):
        return self.arguments["order"]

    @property
    def running(self):
        return not self.returned and not self.process.dead

    @property
    def may_land(self):
        return not self.receipt and (self.running or self.delay is not None)

    def __str__(self):
        return f"{self.tool.name}({self.arguments}) at {self.tool.service} under key {self.key[:8]}"


def declared_repeat(first, second):
    """The declaration that lets `second` pay the order that `first` pays, or None."""
    old, new, same_arguments = first.tool, second.tool, first.arguments == second.arguments
    if old.name not in new.names and not same_arguments:
        return "a tool renamed with no alias"
    shared = [name for name in new.identity or () if name in first.arguments]
    if any(first.arguments[name] != second.arguments[name] for name in shared):
        return "another identity"
    if old.policy == new.policy == "retry":
        if first.key == second.key and old.service == new.service:
            return "retry at a service that ignores keys"
        if new.identity is None and not same_arguments:
            return "retry with other arguments and no identity"
    return None


class Business:
    def __init__(self, fail, count):
        self._fail, self._count = fail, count
        self.requests = []
        self._payments = defaultdict(list)
        """By order, across all services."""
        self._permits = defaultdict(list)
        """By order, who has allowed one more payment."""
        self._approvals = Counter()
        self._approved_keys = defaultdict(set)

    def under(self, key):
        return [request for request in self.requests if request.key == key]

    # What people and the model do

    def asked_again_on_purpose(self, order):
        self._permits[order].append("the model asked twice")

    def approved(self, shown):
        self._approvals[frozenset(shown.items())] += 1

    def freed(self, unknown, held):
        """A person lets the `held` arguments run, having been shown that the `unknown` ones may have taken effect."""
        if unknown.get("order") == held["order"]:
            self._permits[held["order"]].append("a person freed the held call")

    def person_found_nothing(self, key):
        for request in self.under(key):
            if request.may_land:
                request.missed, request.written_off = True, "a person answered early"

    def verify_found_nothing(self, tool, key):
        """That excuses only a request to its own service that takes longer than the tool said to wait."""
        for request in self.under(key):
            if request.tool.service == tool.service and (request.delay or 0) > tool.settle and not request.running:
                request.missed, request.written_off = True, "verify looked early"

    def receipt_handed_in(self, request):
        """A tool that was given up returned its receipt, and its process has had ample time to record that."""
        later = self.requests[self.requests.index(request) + 1 :]
        if request.written_off and all(other.order != request.order for other in later):
            self._count("business: a late receipt outranks an early answer")
            request.written_off = None

    # What services see

    def began(self, request):
        self.requests.append(request)
        if not request.tool.needs_approval(request.arguments):
            return
        shown = frozenset(request.arguments.items())
        keys = self._approved_keys[shown]
        keys.add(request.key)
        if len(keys) > self._approvals[shown]:
            self._fail(APPROVED_AS_SHOWN, f"nobody approved {request}")

    def landed(self, request):
        """Pay, unless the service honours keys and knows this one."""
        payments, tool = self._payments[request.order], request.tool
        for paid in self.under(request.key) if tool.honours_keys else ():
            if paid.receipt and paid.tool.service == tool.service:
                self._count("business: a key stopped a second payment")
                request.receipt = paid.receipt
                return
        payments.append(request)
        request.receipt = f"receipt {request.order}/{len(payments)}."
        self._check_order(request.order)

    def _check_order(self, order):
        """An order may be paid once, once more for each permit, and by any request that is excused."""
        counted, excuses = [], []
        for paid in sorted(self._payments[order], key=self.requests.index):
            # Another attempt under one key is the same payment, whatever allowed the first attempt.
            rivals = [other for other in counted if other.key == paid.key] or counted
            declared = [declared_repeat(other, paid) for other in rivals]
            if excuse := paid.written_off or (declared and all(declared) and declared[0]):
                excuses.append(excuse)
            else:
                counted.append(paid)
        if len(counted) > 1 + len(self._permits[order]):
            self._fail(PAID_ONCE, f"order {order} was paid by " + " and by ".join(map(str, counted)))
        if len(self._payments[order]) > 1:
            for reason in {*excuses, *self._permits[order][: max(len(counted) - 1, 0)]}:
                self._count(f"paid again: {reason}")

    def finish(self, stored_text, unknown_keys):
        """Whoever reads the session must find each payment's receipt, or a question about its key."""
        for payments in self._payments.values():
            for paid in payments:
                told = any(other.receipt and other.receipt in stored_text for other in self.under(paid.key))
                if not (told or paid.key in unknown_keys or paid.written_off):
                    self._fail(ACCOUNTED_FOR, f"the session shows no trace of the payment by {paid}")
