"""The business oracle: judges what the services were paid against what people were shown and what tools declare.

It never reads an event or a call id, and it imports nothing of Outlast.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

PAID_ONCE = "paid once"
APPROVED_AS_SHOWN = "approved as shown"
UNDONE_ONCE = "undone once, and for a reason"
ACCOUNTED_FOR = "every payment accounted for"
RULES = (PAID_ONCE, APPROVED_AS_SHOWN, UNDONE_ONCE, ACCOUNTED_FOR)

LINES = 100
"""An order that is paid in steps has lines, numbered from this many times its own number. Each is paid as an order."""
_RECEIPT = re.compile(r"receipt (\d+)/\d+\.")


def orders_with_receipts(text):
    return {int(order) for order in _RECEIPT.findall(text)}


def whole(order):
    """The order that a line belongs to, or the order itself."""
    return order // LINES or order


@dataclass(eq=False)
class Request:
    """One attempt to pay an order or to take a payment back, from the moment that a tool's function begins."""

    tool: object
    """What the tool declared in the deploy that made the request."""
    arguments: dict
    key: str
    process: object
    undoes: str | None = None
    """For an undo, the output of the payment."""
    returned: bool = False
    """Whether the function has ended."""
    delay: float | None = None
    """How long the network holds the request, for as long as it does."""
    receipt: str | None = None
    follows_undo: bool = False
    """Whether a payment under its key had been taken back when it began."""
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
        call = f"{self.tool.name}({self.arguments}) at {self.tool.service} under key {self.key[:8]}"
        return f"the undo of {call}" if self.undoes else call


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
        self._refunds = defaultdict(list)
        """By the receipt of the payment."""
        self._failed, self._shown, self._cancel_asked = set(), set(), False
        self._checked = set()
        """The keys of the payments that a person was told had landed after they were ruled out."""
        self._false_results = []
        """These do harm only if they are recorded. A body also runs to its end when its undos are looked for."""
        self._approvals = Counter()
        self._approved_keys = defaultdict(set)
        self.paid_in_steps = set()
        """Freeing a repeat of such an order lets it go on, and never lets it pay a line again."""

    def under(self, key):
        return [request for request in self.requests if request.key == key]

    # What people and the model do

    def asked_again_on_purpose(self, order):
        self._permits[order].append("the model asked twice")

    def order_failed(self, order):
        self._failed.add(order)

    def order_completed(self, result):
        """A body has reached its end, and its result quotes the receipts that it relied on."""
        for receipt, refunds in self._refunds.items():
            undone = receipt in result and any(not refund.missed for refund in refunds)
            if undone and not self._permits[whole(refunds[0].order)]:
                self._false_results.append(result)

    def undo_asked(self, order):
        self._failed.add(order)

    def undo_accepted(self, order):
        """From now on its lines must be taken back, or be asked about again."""
        self._shown.discard(order)

    def cancel_asked(self):
        self._cancel_asked = True

    def shown(self, pending):
        self._shown.add(pending.arguments.get("order"))
        if "needs checking" in pending.message:
            self._checked.add(pending.idempotency_key)

    def approved(self, shown):
        self._approvals[frozenset(shown.items())] += 1

    def freed(self, unknown, held):
        """A person lets the `held` arguments run, having been shown that the `unknown` ones may have taken effect."""
        if unknown["order"] == held.get("order") and held["order"] not in self.paid_in_steps:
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
        request.follows_undo = any(self._refunds.get(paid.receipt) for paid in self.under(request.key))
        self.requests.append(request)
        if request.undoes and not (self._cancel_asked or whole(request.order) in self._failed):
            self._fail(UNDONE_ONCE, f"{request} began, though the order has not failed and nobody has cancelled")
        if not request.tool.needs_approval(request.arguments):
            return
        shown = frozenset(request.arguments.items())
        keys = self._approved_keys[shown]
        keys.add(request.key)
        if len(keys) > self._approvals[shown]:
            self._fail(APPROVED_AS_SHOWN, f"nobody approved {request}")

    def landed(self, request):
        """Pay, unless the service honours keys and knows this one."""
        if request.undoes:
            self._refund(request)
            return
        payments, tool = self._payments[request.order], request.tool
        for paid in self.under(request.key) if tool.honours_keys else ():
            if paid.receipt and paid.tool.service == tool.service:
                self._count("business: a key stopped a second payment")
                if request.follows_undo and not request.receipt and request.running:
                    self._fail(UNDONE_ONCE, f"{request} took the key of a payment that was undone, so it paid nothing")
                request.receipt = paid.receipt
                return
        payments.append(request)
        request.receipt = f"receipt {request.order}/{len(payments)}."
        self._check_order(request.order)

    def _refund(self, request):
        paid = next((paid for paid in self._payments[request.order] if paid.receipt in request.undoes), None)
        if paid is None:
            self._fail(UNDONE_ONCE, f"{request} has no payment to take back")
        refunds = self._refunds[paid.receipt]
        refunds.append(request)
        request.receipt = f"refund {len(refunds)} of {paid.receipt.removeprefix('receipt ')}"
        self._count("business: a payment is taken back")
        # An excused payment and its repeat are alike. Whichever the undo takes back, the other is the extra one.
        for twin in self.under(paid.key) if paid.written_off else ():
            if twin.receipt and not twin.written_off:
                twin.written_off = paid.written_off
                break
        if sum(not refund.written_off for refund in refunds) > 1:
            self._fail(UNDONE_ONCE, f"the payment by {paid} was taken back twice")

    def _check_order(self, order):
        """An order may be paid once, once more for each permit, and by any request that is excused."""
        counted, excuses = [], []
        payments = sorted(self._payments[order], key=self.requests.index)
        standing = [paid for paid in payments if not self._refunds[paid.receipt]]
        permits = [*self._permits[order], *(self._permits[whole(order)] if order != whole(order) else ())]
        for paid in standing:
            # Another attempt under one key is judged against that key's first payment, even if that was taken back.
            # A slow attempt may land after a later one has been taken back.
            before = [other for other in payments if other not in standing[standing.index(paid) :]]
            same_key = [other for other in before if other.key == paid.key]
            rivals = [other for other in same_key if not other.written_off] or counted
            declared = [declared_repeat(other, paid) for other in rivals]
            if excuse := paid.written_off or (declared and all(declared) and declared[0]):
                excuses.append(excuse)
            else:
                counted.append(paid)
        if len(counted) > 1 + len(permits):
            self._fail(PAID_ONCE, f"order {order} was paid by " + " and by ".join(map(str, counted)))
        if len(standing) > 1:
            for reason in {*excuses, *permits[: max(len(counted) - 1, 0)]}:
                self._count(f"paid again: {reason}")

    def finish(self, stored_text, pending):
        """Whoever reads the session must find each payment's receipt, or a question about it.

        A line that stands while its order never finished needs a question about that order, or about the line itself.
        """
        for result in self._false_results:
            if result.partition("[")[0] in stored_text:
                self._fail(UNDONE_ONCE, f"an order was completed on a payment that had been taken back: {result}")
        keys, finished = {question.idempotency_key for question in pending}, orders_with_receipts(stored_text)
        asked_about = self._shown | {question.arguments.get("order") for question in pending}
        for order, payments in self._payments.items():
            for paid in payments:
                if paid.written_off or self._refunds[paid.receipt]:
                    continue
                told = any(other.receipt and other.receipt in stored_text for other in self.under(paid.key))
                if not (told or paid.key in keys):
                    self._fail(ACCOUNTED_FOR, f"the session shows no trace of the payment by {paid}")
                alone = len(payments) == 1 and order != whole(order)
                if alone and paid.key not in keys | self._checked and whole(order) not in finished | asked_about:
                    self._fail(ACCOUNTED_FOR, f"nobody is told that an unfinished order left the payment by {paid}")
