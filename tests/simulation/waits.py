"""The business oracle for waits: what a tool's body was given, against what the outside world sent, and when."""

WAITS_KEPT = "waits keep their word"
EXPIRED = "expired"
_CLOCK_SKEW = 0.02
"""Outlast's clock runs up to this far ahead of the loop's, so that no two events share a time."""


class Waits:
    def __init__(self, fail, time):
        self._fail, self._time = fail, time
        self.tokens, self._order_of, self._keys = [], {}, set()
        self._values, self._asleep_since, self._signal_takers = {}, {}, {}
        self._at_address = {}

    def _same(self, table, key, value, problem):
        if table.setdefault(key, value) != value:
            self._fail(WAITS_KEPT, f"{problem}: {table[key]!r}, and then {value!r}")

    def body_entered(self, order, key):
        """A new call may go on from a partly done one, and then waits again for the callbacks that had expired."""
        if key not in self._keys:
            self._keys.add(key)
            for token in self.tokens:
                if self._order_of[token] == order and self._at_address.get(token) == EXPIRED:
                    del self._at_address[token]

    def got(self, key, stage, value, address):
        self._same(self._values, (key, stage), value, f"two runs of one body got different values at {stage}")
        if address:
            self.delivered(address, value)

    def delivered(self, token, value):
        """Either side's word on a callback: its sender was told that the value counts, or the body got it."""
        self._same(self._at_address, token, value, "one callback had two outcomes")

    def fell_asleep(self, order, stage):
        self._asleep_since.setdefault((order, stage), self._time())

    def woke(self, order, stage, seconds):
        if (slept := self._time() - self._asleep_since[order, stage]) < seconds - _CLOCK_SKEW:
            self._fail(WAITS_KEPT, f"a sleep of {seconds} s at {stage} of order {order} ended after {slept:.3f} s")

    def took_signal(self, value, taker):
        self._same(self._signal_takers, value, taker, f"the signal {value} went to two waits")

    def token_handed_out(self, token, order):
        if token not in self.tokens:
            self.tokens.append(token)
            self._order_of[token] = order

    def model_was_shown(self, text):
        if any(token in text for token in self.tokens):
            self._fail(WAITS_KEPT, "the model was shown a callback's token")
