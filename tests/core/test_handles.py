from contextlib import suppress

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from outlast import handles as h
from outlast.errors import HandleError


def start(store, agent="a", operation="same"):
    identity = h.AgentIdentity(agent, "scout")
    return h.prepare_agent_start(store, identity=identity, operation=h.StartOperation(operation), target="target")


def confirm(store, operation="same", address="here"):
    return h.confirm_agent_started(store, operation_id=operation, address=address)


def deliver(store, operation="same", name="scout", agent="a"):
    return h.prepare_agent_continuation(
        store, agent_id=agent, invoked_name=name, operation=h.ContinueOperation(operation)
    )


def reject(store, disposition, operation="same"):
    return h.reject_agent_effect(store, operation_id=operation, disposition=disposition)


def settle(store, kind="parked", operation="same", result="succeeded", text="new"):
    return h.settle_agent_turn(store, operation_id=operation, outcome=h.AgentTurnOutcome(kind, result, text))


def column(name):
    """Agent "a" in one phase, beside a parked agent "z" that nothing may touch."""
    none = settle(confirm(start(h.HandleStore(), "z"))).store
    parked = settle(confirm(start(none)), text="old").store
    stores = none, start(none), confirm(start(none)), deliver(parked).store, parked
    return stores[COLUMNS.index(name)]


COLUMNS = ["none", "starting", "running-start", "running-continue", "parked"]
TABLE = {
    "start": (lambda s: start(s, operation="other"), "starting error error error error"),
    "start another": (lambda s: start(s, "b"), "starting error error error starting"),
    "confirm": (confirm, "error running - - error"),
    "confirm elsewhere": (lambda s: confirm(s, address="there"), "error running error error error"),
    "confirm other": (lambda s: confirm(s, "other"), "error error error error error"),
    "deliver by a wrong name": (lambda s: deliver(s, name="cook"), "unknown mismatch mismatch mismatch mismatch"),
    "deliver": (deliver, "unknown busy ready,- ready,- ready,running"),
    "deliver other": (lambda s: deliver(s, "other"), "unknown busy busy busy ready,running"),
    "dead": (lambda s: reject(s, "dead"), "- deleted deleted deleted -"),
    "retryable": (lambda s: reject(s, "retryable"), "- deleted deleted old -"),
    "dead other": (lambda s: reject(s, "dead", "other"), "- - - - -"),
    "retryable other": (lambda s: reject(s, "retryable", "other"), "- - - - -"),
    "abandon": (h.abandon_running_agent_turns, "- - (cancelled) (cancelled) -"),
    "park": (settle, "ignored ignored settled,new settled,new ignored"),
    "terminal": (lambda s: settle(s, "terminal"), "ignored ignored settled,deleted settled,deleted ignored"),
    "settle other": (lambda s: settle(s, operation="other"), "ignored ignored ignored ignored ignored"),
}


def describe(before, result):
    """A result in the table's words. A parked handle shows as its status."""
    if not isinstance(result, h.HandleStore):
        return f"{result.kind},{describe(before, result.store)}" if hasattr(result, "store") else result.kind
    if result is before:
        return "-"
    assert result.get("z") == before.get("z")
    handle = result.get("b") or result.get("a")
    return "deleted" if handle is None else handle.last_status if handle.phase == "parked" else handle.phase


@pytest.mark.parametrize("phase", COLUMNS)
@pytest.mark.parametrize("row", TABLE)
def test_each_cell_of_the_table(row, phase):
    transition, cells = TABLE[row]
    store = column(phase)
    try:
        seen = describe(store, transition(store))
    except HandleError:
        seen = "error"
    assert seen == cells.split()[COLUMNS.index(phase)]
    assert store == column(phase)


def test_handles_carry_the_fields_of_their_phase():
    starting, ready = column("starting").get("a"), deliver(column("parked"), "next")
    assert (starting.target, starting.operation) == ("target", h.StartOperation("same"))
    assert ready.handle == ready.store.get("a")
    assert (ready.handle.address, ready.handle.operation) == ("here", h.ContinueOperation("next"))
    assert [handle.identity.id for handle in ready.store] == ["z", "a"]
    assert settle(h.HandleStore()).reason == "unknown-operation"


@pytest.mark.parametrize(
    ("result", "text", "status"),
    [
        ("succeeded", " two\n\t words ", "two words"),
        ("failed", "x" * 500, "x" * 120),
        ("succeeded", "", ""),
        ("cancelled", "anything", "(cancelled)"),
    ],
)
def test_a_status_is_short_and_survives_a_failed_delivery(result, text, status):
    parked = settle(column("running-start"), result=result, text=text).store
    assert parked.get("a").last_status == status
    assert reject(deliver(parked).store, "retryable") == parked


def test_one_operation_cannot_hold_two_agents():
    with pytest.raises(HandleError, match="another agent"):
        deliver(column("starting"), agent="z")


agents, operations = st.sampled_from("abc"), st.sampled_from("wxyz")


class Family(RuleBasedStateMachine):
    """Any order of transitions agrees with three plain collections."""

    def __init__(self):
        super().__init__()
        self.store, self.starting, self.running, self.parked = h.HandleStore(), {}, {}, set()
        self.continued = set()

    def is_free(self, operation):
        return operation not in self.starting | self.running

    @rule(agent=agents, operation=operations)
    def start(self, agent, operation):
        if self.is_free(operation) and self.store.get(agent) is None:
            self.starting[operation] = agent
        with suppress(HandleError):
            self.store = start(self.store, agent, operation)

    @rule(operation=operations)
    def confirm(self, operation):
        if operation in self.starting:
            self.running[operation] = self.starting.pop(operation)
            self.continued.discard(operation)
        with suppress(HandleError):
            self.store = confirm(self.store, operation)

    @rule(agent=agents, operation=operations)
    def deliver(self, agent, operation):
        if agent in self.parked and self.is_free(operation):
            self.parked.remove(agent)
            self.running[operation] = agent
            self.continued.add(operation)
        with suppress(HandleError):
            self.store = getattr(deliver(self.store, operation, agent=agent), "store", self.store)

    @rule(operation=operations, disposition=st.sampled_from(["dead", "retryable"]))
    def reject(self, operation, disposition):
        self.starting.pop(operation, None)
        agent = self.running.pop(operation, None)
        if agent and disposition == "retryable" and operation in self.continued:
            self.parked.add(agent)
        self.store = reject(self.store, disposition, operation)

    @rule(operation=operations, kind=st.sampled_from(["parked", "terminal"]))
    def settle(self, operation, kind):
        if (agent := self.running.pop(operation, None)) and kind == "parked":
            self.parked.add(agent)
        self.store = getattr(settle(self.store, kind, operation), "store", self.store)
        assert settle(self.store, kind, operation).kind == "ignored"

    @rule()
    def abandon(self):
        self.parked.update(self.running.values())
        self.running.clear()
        self.store = h.abandon_running_agent_turns(self.store)

    @invariant()
    def agrees(self):
        for phase, expected in ("starting", self.starting), ("running", self.running):
            assert {x.operation.id: x.identity.id for x in self.store if x.phase == phase} == expected
        assert {x.identity.id for x in self.store if x.phase == "parked"} == self.parked
        assert len(self.store) == len(self.starting) + len(self.running) + len(self.parked)


TestFamily = Family.TestCase
TestFamily.settings = settings(max_examples=60, derandomize=True, deadline=None, database=None)
