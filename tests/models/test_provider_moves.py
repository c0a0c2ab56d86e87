"""A session moves from any provider to any other in mid-turn, and back, and every server accepts its history."""

from itertools import permutations

import pytest

from outlast import Agent, Attachment, ModelError, ToolError
from tests.support import strict_gemini
from tests.support.strict_gemini import StrictGemini
from tests.support.strict_server import MODELS, PDF, PNG, Call, Fail, StrictServer

PROVIDERS = MODELS | {"gemini": strict_gemini.MODEL}
OUTAGE = Fail(403, "The account is suspended.", "permission_error")
# Ids that are legal for one provider and not for another, and one that comes twice.
SCRIPT = [
    ["Paying.", Call("refund", {"order": 1}, "functions.refund:0"), Call("receipt"), Call("refund", {"order": -1})],
    [" ", Call("refund", {"order": 2}, "x" * 70), Call("refund", {"order": 3}, "same")],
    [Call("refund", {"order": 4}, "same"), Call("no such tool")],
    "Done.",
    "Bye.",
]


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second"), list(permutations(PROVIDERS, 2)))
async def test_a_turn_goes_on_with_another_provider(monkeypatch, tmp_path, first, second):
    paid, outages = [], {1, 2}

    def refund(order: int) -> str:
        if order < 0:
            raise ToolError("No such order.")
        paid.append(order)
        return ""

    def receipt():
        return [Attachment(PNG, "image/png"), Attachment(PDF, "application/pdf")]

    def script(seen):
        requests.append(seen)
        if seen.replies in outages:
            outages.remove(seen.replies)
            return OUTAGE
        return SCRIPT[seen.replies]

    def session(provider):
        return Agent(PROVIDERS[provider], tools=[refund, receipt]).session("s", store=tmp_path)

    requests = []
    with StrictServer(script, thinking=True) as others, StrictGemini(script, thinking=True) as gemini:
        others.patch(monkeypatch)
        gemini.patch(monkeypatch)
        with pytest.raises(ModelError, match="suspended"):
            await session(first).run(["Refund these.", Attachment(PNG, "image/png")])
        with pytest.raises(ModelError, match="suspended"):
            await session(second).resume()
        assert (await session(first).resume()).output == "Done."
        assert (await session(second).run("Thanks.")).output == "Bye."

    assert others.refusals + gemini.refusals == []
    assert [seen.protocol for seen in requests] == [first, first, second, second, first, first, second]
    assert sorted(paid) == [1, 2, 3, 4]
    for seen in requests[-2:]:
        assert [result.call.arguments.get("order") for result in seen.results] == [1, None, -1, 2, 3, 4, None]
        assert sum(item.attachments for item in seen.items) == 3
    # Each provider gets back its own reasoning, and nobody else's.
    thoughts = [[item.thoughts for item in seen.items if item.role == "assistant"] for seen in requests[-2:]]
    assert thoughts == [[1, 0, 1], [0, 1, 0, 0]]
