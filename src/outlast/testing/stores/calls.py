"""Made-up calls for the ledger's tests, claimed and recorded as the runtime would."""

import asyncio
import os
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from outlast import events as ev
from outlast.core.equality import fingerprint, identity_fingerprint
from outlast.core.ledger.claims import Bound, Claim, effect_id
from outlast.journal import codec
from outlast.testing.stores.journals import forked, read_all

NOW = datetime.now(UTC).replace(microsecond=0)
HOUR = timedelta(hours=1)


class Script:
    """Writes one journal. Every call is a refund of one order."""

    def __init__(self, store, id, root=None):
        self.store, self.id, self.root = store, id, root or self
        self.seq, self.now, self.context = 0, NOW, {}

    async def begin(self, context=None):
        """Take the tree and begin a run, in a new journal or in the one that this object has written before."""
        if self.root is self:
            self.writer = await self.store.acquire(self.id)
        self.process = await self.store.process_id()
        self.log = await self.root.writer.open(self.id, len(await read_all(self.store, self.id)))
        if not self.seq:
            self.context, root_id = context or {}, None if self.root is self else self.root.id
            await self.add(ev.SessionStart(ev.FORMAT, self.id, "a", self.id, root_id, root_id, context=context))
        await self.add(ev.InFlightStart("a test", process=self.process))
        return self

    async def child(self, id):
        await self.add(ev.ChildPrepared(f"to-{id}", "helper", id))
        return await Script(self.store, id, self.root).begin()

    async def end(self, *last):
        await self.add(*last or [ev.InFlightEnd("idle")])
        await self.stop()

    async def stop(self):
        await self.log.close()
        if self.root is self:
            await self.writer.release()

    def lines(self, *events):
        first, self.seq = self.seq + 1, self.seq + len(events)
        return b"".join(codec.encode(replace(each, seq=seq, ts=self.now)) for seq, each in enumerate(events, first))

    async def add(self, *events):
        await self.log.append(self.lines(*events))

    def effect(self, call="c"):
        return effect_id(self.id, call)

    def claim_of(self, call="c", order=7, *, identity=True, amount=None, limit=None, per=None, **fields):
        """With an `amount` it is charged, and with a `limit` bounded."""
        arguments = {"order": order}
        usual = {
            "attempt": 1,
            "key": f"key-{self.id}-{call}",
            "tools": ("refund",),
            "done_since": self.now - 24 * HOUR if identity else None,
            "charges": () if amount is None else (ev.Charge("cents", amount, per and per.total_seconds()),),
            "bounds": () if limit is None else (Bound("cents", limit, per and self.now - per),),
        }
        return Claim(
            root_id=self.root.id,
            session_id=self.id,
            call=call,
            seq=self.seq,
            process=self.process if identity or amount is not None else "",
            at=self.now,
            identity=identity_fingerprint(["order"], arguments) if identity else None,
            arguments=(fingerprint(arguments),),
            context=fingerprint(self.root.context),
            **usual | fields,
        )

    async def ask(self, *arguments, **options):
        return await self.store.claim(self.claim_of(*arguments, **options))

    async def rivals(self, *arguments, **options):
        """The state of each rival, by its session. Nothing is recorded."""
        refusal = await self.ask(*arguments, only_check=True, **options)
        return {rival.session_id: rival.state for rival in refusal.rivals} if refusal else {}

    async def start(self, call="c", order=7, *, kind="step", parent=None, started=None, **options):
        """Claim a call, which must be granted, and record its start. `started` has more fields for that event."""
        claim = self.claim_of(call, order, **options)
        if refusal := await self.store.claim(claim):
            raise AssertionError(refusal)
        start = ev.CallStarted(
            call,
            "refund",
            claim.attempt,
            identity=claim.identity and ("order",),
            charges=claim.charges,
            replaces=claim.replaces,
            owner=self.process if kind == "guarded" else None,
            **started or {},
        )
        asked = [ev.Proposed(call, kind, "refund", {"order": order}, parent, call)] if claim.attempt == 1 else []
        await self.add(*asked, start)

    async def finish(self, call="c", is_error=False):
        await self.add(ev.CallResult(call, "refund", f"the result of {call}", is_error))

    async def do(self, call="c", order=7, **options):
        await self.start(call, order, **options)
        await self.finish(call)

    def doubt_of(self, call="c", order=7, identity=True, **fields):
        key, names = f"key-{self.id}-{call}", ("order",) if identity else None
        return ev.Doubted(call, self.id, "refund", {"order": order}, key, "a timeout", identity=names, **fields)

    async def doubt(self, *arguments, **options):
        await self.root.add(self.doubt_of(*arguments, **options))

    async def resolve(self, happened, call="c", by="person", **fields):
        await self.root.add(ev.Resolved(call, happened, by, **fields))

    async def hold(self, effect, state, call="h"):
        wait = ev.CallWaiting(call, "refund", kind="effect", question=f"{call}.1", effect=effect, effect_state=state)
        await self.add(ev.Proposed(call, "step", "refund", {"order": 7}), wait)


def forked_call(open_store, kind, identity, starts=True):
    """A process whose session "a" has claimed a call, and perhaps started it. It is killed as the block ends."""

    async def call(report, _):
        script = await Script(open_store(), "a").begin()
        await (script.start(kind=kind, identity=identity) if starts else script.ask(identity=identity))
        if kind == "guarded":
            await script.end(ev.InFlightEnd("idle", undecided=1, running_in=(script.process,)))
        os.write(report, f"{script.process}\n".encode())
        await asyncio.Event().wait()

    return forked(call)
