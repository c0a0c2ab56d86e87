"""The parameters, bodies and responses of the JSON routes."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from fastapi import Header, Path, Query
from pydantic import AfterValidator, AwareDatetime, BaseModel, BeforeValidator, Field, StrictBool, model_validator

from outlast.core.ids import check_session_id
from outlast.core.ledger.effects import Effect
from outlast.journal import SessionState
from outlast.toolsets.outcomes import prompt_of
from outlast.toolsets.values import MAX_NAME_LENGTH

ID_SCHEMA: dict[str, Any] = {"pattern": r"^[A-Za-z0-9](\.?[A-Za-z0-9_@-])*\.?$", "maxLength": 128}
_NOT_BLANK = "[^\\s\x1c-\x1f\x85]"

Id = Annotated[str, Path(json_schema_extra=ID_SCHEMA), AfterValidator(check_session_id)]
PendingId = Annotated[str, Path(max_length=128)]
After = Annotated[str, Query(pattern="^[A-Za-z0-9._@-]*$", description="The `next` of the page before.")]
AfterEffect = Annotated[str, Query(pattern="^([0-9]{1,17}-[A-Za-z0-9]+)?$", description="The page before's `next`.")]
Time = Annotated[AwareDatetime, BeforeValidator(datetime.fromisoformat)]
"""Pydantic alone would also take a number."""
PageLimit = Annotated[int, Query(ge=1, le=1000)]
IdempotencyKey = Annotated[str | None, Header(alias="Idempotency-Key", min_length=1, max_length=255)]
AgentName = Annotated[str | None, Field(description="Which agent a new session is for. Default: the first.")]
ContextField = Annotated[dict[str, Any] | None, Field(description="Refused by a server that identifies its callers.")]


# Bodies


class RequestBody(BaseModel, extra="forbid"):
    pass


class MessageBody(RequestBody):
    text: Annotated[str, AfterValidator(prompt_of), Field(json_schema_extra={"pattern": _NOT_BLANK})]
    agent: AgentName = None
    context: ContextField = None


class ContextBody(RequestBody):
    context: ContextField = None


class SignalBody(RequestBody):
    value: Any = None
    wait: str | None = Field(
        default=None, max_length=128, description="The `operation` of the one wait that it is for. It is not queued."
    )


class SignedBody(RequestBody):
    by: str | None = Field(
        default=None,
        min_length=1,
        max_length=MAX_NAME_LENGTH,
        description="Who decides. A server that identifies its callers records the caller's name instead.",
    )


class ApprovalBody(SignedBody):
    arguments: dict[str, Any] | None = Field(default=None, description="They replace all those of the call.")


class DenialBody(SignedBody):
    reason: str | None = Field(default=None, description="The model reads it.")


class AnswerBody(SignedBody):
    value: Any


_OUTPUT_IF_HAPPENED: dict[str, Any] = {
    "anyOf": [{"properties": {"happened": {"const": True}}}, {"properties": {"output": {"type": "null"}}}]
}


class ResolutionBody(SignedBody, json_schema_extra=_OUTPUT_IF_HAPPENED):
    happened: StrictBool
    output: Any = Field(default=None, description="The call's result, if it happened. A null is the result None.")
    follow_up: StrictBool = Field(default=False, description="Whether an idle session starts a turn to act on this.")

    @model_validator(mode="after")
    def _check_output(self) -> Self:
        if not self.happened and self.output is not None:
            raise ValueError("A call that did not happen has no output.")
        return self


# Responses


class Accepted(BaseModel):
    session_id: str


class CancelResponse(BaseModel):
    cancelled: bool = Field(description="Whether there was an open turn.")


class Health(BaseModel):
    status: Literal["ok"]


class HeldCall(BaseModel, from_attributes=True):
    name: str
    arguments: dict[str, Any]


class PendingRow(BaseModel, from_attributes=True):
    id: str
    kind: Literal["approval", "repeat", "unknown_outcome", "question"]
    tool: str
    arguments: dict[str, Any]
    session_id: str = Field(description="The session that made the call, which may be a sub-agent's.")
    held: HeldCall | None
    message: str
    idempotency_key: str | None
    still_running: bool = Field(description="Whether the unknown call may yet act.")
    undoable: bool = Field(description="Whether it is a partly done call whose steps can be undone.")
    retryable: bool = Field(description="Whether it cannot go on: approve tries it again, and deny gives it up.")
    answer_schema: dict[str, Any] | None = Field(alias="schema", description="The JSON Schema of a question's answer.")
    expires_at: datetime | None
    approvers: int = Field(description="How many different people must approve.")
    approved_by: list[str]
    over_cap: bool = Field(description="Whether approving it lets the call pass a cap.")
    earlier: Effect | None = Field(description="For a repeat: the call that holds it. Only an operator gets it.")


class WaitRow(BaseModel, from_attributes=True):
    operation: str
    kind: Literal["timer", "signal", "callback", "task"]
    session_id: str
    tool: str = Field(description="The tool that waits, or that runs in the background.")
    arguments: dict[str, Any]
    signal: str | None = Field(description="The name of the signal that it waits for.")
    until: datetime | None


class TokenUsage(BaseModel, from_attributes=True):
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    dollars: float | None = None
    unpriced_tokens: int = Field(description="If only some requests had a price: the tokens that `dollars` leaves out.")


class SessionRow(BaseModel, from_attributes=True):
    id: str
    agent: str
    state: SessionState
    updated: datetime
    runnable: bool = Field(description="Whether it holds work that has yet to be run.")
    undecided: int
    detail: str | None
    wake_at: datetime | None = Field(description="When its waiting turn can next move by itself.")
    created_by: str | None


class SessionDetail(SessionRow):
    parent: str | None
    seq: int = Field(description="Of its newest event.")
    output: str | None = Field(description="The newest turn's answer, once it has completed and no message waits.")
    reply: str | None = Field(description="What the model said last in a turn that is still waiting.")
    usage: TokenUsage
    pending: list[PendingRow]
    unknown: list[PendingRow] = Field(description="The unknown outcomes among `pending`.")
    waits: list[WaitRow] = Field(description="The open timers, signals, callbacks and tasks, with those of sub-agents.")
    context: dict[str, Any]


class SessionPage(BaseModel):
    sessions: list[SessionRow]
    next: str | None


class PendingList(BaseModel):
    pending: list[PendingRow]


class SessionPending(PendingList):
    id: str


class PendingPage(BaseModel):
    sessions: list[SessionPending]
    next: str | None


class FiringRow(BaseModel, from_attributes=True):
    at: datetime
    session: SessionRow = Field(validation_alias="summary")
    skipped: str | None = Field(description="Why it did not run, if it did not.")


class ScheduleRow(BaseModel, from_attributes=True):
    agent: str
    name: str
    cron: str
    zone: str
    next: datetime | None
    recent: list[FiringRow] = Field(description="The newest first.")


class ScheduleList(BaseModel):
    schedules: list[ScheduleRow]


class EffectList(BaseModel):
    effects: list[Effect]
    next: str | None
