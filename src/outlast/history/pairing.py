"""Give each call exactly one result, in its place. One mechanism serves every format."""

from collections import Counter
from itertools import count

from msgspec import Struct

from outlast.history.draft import NEW_RESULTS, Piece, RepairDraft
from outlast.history.values import is_legal, legal, shown, text_in


class _Exchange(Struct, gc=False):
    reply: list[Piece]
    """What the model wrote, or other pieces that no result can answer."""
    window: list[Piece]
    """The pieces right after it, among which its results belong."""
    calls: list[Piece]


class Pairing:
    def __init__(self, draft: RepairDraft) -> None:
        self.draft = draft
        self.exchanges = _exchanges(draft)
        self.settled: set[Piece] = set()
        """Results that may stay where they are."""
        self.moved: set[Piece] = set()
        self.dropped: set[Piece] = set()
        self.updates: dict[Piece, Piece] = {}
        """Later results of calls whose first result said that they were still running, each with its call."""
        self.last_call: dict[str, Piece] = {}
        self.taken = {piece.id for piece in draft.pieces}
        self.numbers = count(2)

    def run(self) -> None:
        for exchange in self.exchanges:
            if exchange.calls:
                self._match_in_place(exchange)
        self._match_strays()
        for exchange in self.exchanges:
            if exchange.calls:
                self._mend_ids(exchange)
        for update, call in self.updates.items():
            if update.id != call.id:
                self.draft.rename(update, call.id)
        self.draft.pieces = [piece for exchange in self.exchanges for piece in self._arranged(exchange)]

    def _match_in_place(self, exchange: _Exchange) -> None:
        waiting: dict[str, list[Piece]] = {}
        for call in reversed(exchange.calls):
            waiting.setdefault(_key(call), []).append(call)
        left = []
        for piece in exchange.window:
            if piece.kind == "result":
                if calls := waiting.get(_key(piece)):
                    calls.pop().answer = piece
                    self.settled.add(piece)
                elif piece.name:
                    left.append(piece)
        if left:  # Where only one side has an id, the name decides.
            by_name: dict[tuple[str, bool], list[Piece]] = {}
            for call in reversed(exchange.calls):
                if not call.answer:
                    by_name.setdefault((call.name, bool(call.id)), []).append(call)
            for piece in left:
                if calls := by_name.get((piece.name, not piece.id)):
                    calls.pop().answer = piece
                    self.settled.add(piece)

    def _match_strays(self) -> None:
        """A result that is out of place goes to the nearest open call before it, or else to its only call."""
        if len(self.settled) == sum(piece.kind == "result" for piece in self.draft.pieces):
            return
        uses = Counter(_key(call) for exchange in self.exchanges for call in exchange.calls)
        waiting: dict[str, list[Piece]] = {}
        latest: dict[str, Piece] = {}
        orphans = []
        for exchange in self.exchanges:
            for call in reversed(exchange.calls):
                latest[_key(call)] = call
                if not call.answer:
                    waiting.setdefault(_key(call), []).append(call)
            for piece in exchange.reply + exchange.window:
                if piece.kind != "result" or piece in self.settled:
                    continue
                before = latest.get(_key(piece))
                if calls := waiting.get(_key(piece)):
                    calls.pop().answer = piece
                    (self.settled if self.draft.results_anywhere else self.moved).add(piece)
                elif before and _is_running(before) and piece.role == "user":
                    self.updates[piece] = before
                    self.settled.add(piece)
                else:
                    orphans.append(piece)
        answers = {_key(call): call.answer for call in latest.values()}
        for piece in orphans:
            key = _key(piece)
            if uses[key] == 1 and waiting.get(key):
                answers[key] = waiting[key].pop().answer = piece
                self.moved.add(piece)
            elif (first := answers.get(key)) and first.data == piece.data:
                self._drop(self.draft.orphan_rule, piece, "result")

    def _mend_ids(self, exchange: _Exchange) -> None:
        draft = self.draft
        for call in exchange.calls:
            twin = self.last_call.get(call.id) if call.id else None
            clash = twin is not None and self._overlap(twin, call, exchange)
            if twin and clash and twin.data == call.data and not call.answer:
                self._drop(draft.id_rule, call, "call")
                continue
            if not clash:
                self.last_call[call.id] = call
            if not draft.ids_required:
                continue
            if clash:
                self._rename(draft.id_rule, call, f"Two open calls have the id {shown(call.id)}.")
            elif not call.id or (draft.ids_legal_rule and not is_legal(call.id)):
                self._rename(draft.ids_legal_rule or draft.id_rule, call, f"{shown(call.id)} is not a legal id.")
            elif twin:
                draft.warn(draft.id_rule, call, f"An earlier call has the id {shown(call.id)}. Some hosts refuse that.")

    def _overlap(self, earlier: Piece, call: Piece, exchange: _Exchange) -> bool:
        """Whether the earlier call is still open when the later one is made."""
        if earlier.index >= exchange.reply[0].index:
            return True
        return earlier.answer is not None and earlier.answer in self.settled and earlier.answer.index > call.index

    def _drop(self, rule: str, piece: Piece, what: str) -> None:
        self.draft.error(rule, piece, f"The {what} {shown(_key(piece))} is there twice.", f"Removed the {what}'s copy.")
        self.dropped.add(piece)

    def _rename(self, rule: str, call: Piece, problem: str) -> None:
        new_id = legal(call.id, 40)
        while new_id in self.taken:
            new_id = f"{legal(call.id, 30)}_{next(self.numbers)}"
        self.taken.add(new_id)
        self.draft.error(rule, call, problem, f"Gave the call and its result the id {new_id!r}.")
        self.draft.rename(call, new_id)
        if call.answer:
            self.draft.rename(call.answer, new_id)

    def _is_sound(self, exchange: _Exchange) -> bool:
        sound, blocked = True, False
        for piece in exchange.reply:
            if piece.kind == "result" or (piece.kind == "call" and piece.answer not in self.settled):
                sound = False
        for piece in exchange.window:
            if piece.kind != "result":
                blocked = True
            elif piece not in self.settled:
                sound = False
            elif blocked and piece not in self.updates and (rule := self.draft.results_first_rule):
                problem = f"The result for {shown(piece.id)} follows other content."
                self.draft.error(rule, piece, problem, "Moved the result to the front.")
                sound = False
            elif piece.spill:
                sound = False
        return sound

    def _arranged(self, exchange: _Exchange) -> list[Piece]:
        if self._is_sound(exchange):
            return exchange.reply + exchange.window
        draft, settled = self.draft, self.settled
        window = set(exchange.window)
        for call in exchange.calls:
            self._answer(call)
        results = [
            call.answer
            for call in exchange.calls
            if call.answer and (call.answer in window or call.answer not in settled)
        ]
        placed = set(results)
        results += [piece for piece in exchange.window if piece in settled and piece not in placed]
        home = self._home(exchange, results)
        for result in results:
            result.home, result.role = home, draft.result_role
        spill = [piece for result in results for piece in result.spill]
        return self._without_results(exchange.reply) + results + spill + self._without_results(exchange.window)

    def _answer(self, call: Piece) -> None:
        draft, name = self.draft, shown(_key(call))
        if call.answer in self.moved and call.answer:
            problem = f"The result for the call {name} is out of place, in message {call.answer.index}."
            draft.error(
                draft.unanswered_rule, call, problem, f"Moved its result here from message {call.answer.index}."
            )
        elif not call.answer and call not in self.dropped:
            problem = f"The call {name} has no result."
            if data := draft.made_up(call):
                call.answer = Piece(call.index, call.part, NEW_RESULTS, draft.result_role, data, "result", call.id)
                call.answer.name = call.name
                draft.error(draft.unanswered_rule, call, problem, f"Added a result that says {name} may have run.")
            else:
                call.kind, call.data = (
                    "other",
                    draft.text(f"[The tool call {name} has no result. It may have run.]", "model"),
                )
                draft.error(draft.unanswered_rule, call, problem, "Replaced it by a note that it may have run.")

    def _home(self, exchange: _Exchange, results: list[Piece]) -> int:
        """Choose the message that the results go into. An existing message is preferred to a new one."""
        if exchange.window and (self.draft.results_first_rule or exchange.window[0].kind == "result"):
            return exchange.window[0].home
        return next((piece.home for piece in results if piece.role == self.draft.result_role), NEW_RESULTS)

    def _without_results(self, pieces: list[Piece]) -> list[Piece]:
        """Leave out the results. One that answers no call stays, as text, because it shows that something ran."""
        draft, rest = self.draft, []
        for piece in pieces:
            if piece in self.dropped or piece in self.settled or piece in self.moved:
                continue
            if piece.kind == "result":
                name = shown(_key(piece))
                draft.error(draft.orphan_rule, piece, f"The result for {name} answers no call.", "Turned it into text.")
                text = f"[Output of the tool call {name}, not from the user]\n{text_in(draft.content(piece))}".strip()
                rest += [draft.note(piece, text, "model" if piece.role == "model" else "user"), *piece.spill]
            else:
                rest.append(piece)
        return rest


def _exchanges(draft: RepairDraft) -> list[_Exchange]:
    exchanges: list[_Exchange] = []
    exchange = _Exchange([], [], [])
    role, home = "", -1
    for piece in draft.pieces:
        if piece.role == draft.result_role:
            exchange.window.append(piece)
        else:
            if piece.role != role or (piece.home != home and not draft.replies_merge):
                exchanges.append(exchange)
                exchange = _Exchange([], [], [])
            exchange.reply.append(piece)
            if piece.kind == "call":
                exchange.calls.append(piece)
        role, home = piece.role, piece.home
    return [*exchanges, exchange]


def _key(piece: Piece) -> str:
    return piece.id or piece.name


def _is_running(call: Piece) -> bool:
    return call.answer is not None and call.answer.data.get("status") == "running"
