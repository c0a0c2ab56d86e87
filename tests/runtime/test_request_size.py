"""Requests stay within a provider's limits on bytes and images, whether or not the model declares them."""

import base64

import msgspec
import pytest

from outlast import Agent, Attachment, ModelError, tool
from outlast.messages import SizeLimits
from outlast.models import RequestTooLarge
from tests.support.agents import Watched, call, events_of
from tests.support.strict_server import MODELS, PNG, PROTOCOLS, Call, Fail, StrictServer, Think


def image(name, size=3000):
    return Attachment(bytes(size), "image/png", str(name))


def attached(messages):
    parts = [part for message in messages for part in getattr(message, "content", ())]
    return [part for part in parts if isinstance(part, Attachment)]


class Limited(Watched):
    """Refuses what breaks its limits, as a provider does."""

    def __init__(self, limits, declared, *replies):
        super().__init__(*replies, summary="SUMMARY")
        self.limits, self.size_limits, self.refusals = SizeLimits(**limits), None, 0
        if declared:
            self.size_limits = self.limits

    async def reply(self, request, on_text):
        images = [len(part.data) * 4 / 3 for part in attached(request.messages) if part.media_type == "image/png"]
        sizes = (len(msgspec.json.encode(request.messages)), len(images), max(images, default=0))
        if any(limit and size > limit for size, limit in zip(sizes, msgspec.structs.astuple(self.limits), strict=True)):
            self.refusals += 1
            raise RequestTooLarge("413")
        return await super().reply(request, on_text)


async def shot(n: int, size: int = 3000):
    return ["The screen:", image(n, size)]


either = pytest.mark.parametrize("declared", [True, False], ids=["declared", "undeclared"])


@either
@pytest.mark.parametrize("limits", [{"request_bytes": 50_000}, {"images": 10}], ids=str)
async def test_old_screenshots_go_in_batches_and_the_task_and_newest_stay(tmp_path, limits, declared):
    model = Limited(limits, declared, *[[call("shot", n=n)] for n in range(30)], "Done.", "Hi.")
    agent = Agent(model, tools=[shot])
    session = agent.session("s", store=tmp_path)
    assert (await session.run(["Match this", image("design")])).output == "Done."
    for n, request in enumerate(model.requests[1:]):
        assert [attached(request)[at].name for at in (0, -1)] == ["design", str(n)]
    assert 1 < len(await events_of(session, "attachments_dropped")) < 7 and bool(model.refusals) != declared
    assert "An attachment (0) was removed" in model.seen
    assert (await events_of(session, "call_result"))[0].content[1] == image(0)

    before = model.requests[-1]
    await agent.run("Hello", session="s", store=tmp_path)
    assert model.requests[-1][: len(before)] == before


@either
@pytest.mark.parametrize("limits", [{"request_bytes": 50_000}, {"image_bytes": 10_000}, {"images": 3}], ids=str)
async def test_results_that_alone_are_too_large_do_not_stop_the_turn(tmp_path, limits, declared):
    calls = [call("shot", f"c{n}", n=n, size=90_000 if n == 2 else 100) for n in range(6)]
    model = Limited(limits, declared, calls, "Done.")
    assert (await Agent(model, tools=[shot]).run("Go", store=tmp_path)).output == "Done."
    assert len(attached(model.requests[-1])) >= 3 and "(2) was removed" in model.seen


async def test_a_limit_on_images_drops_no_pdf(tmp_path):
    terms = Attachment(b"%PDF", "application/pdf")
    model = Limited({"images": 2}, True, "Read.", *[[call("shot", n=n)] for n in range(5)], "Done.")
    session = Agent(model, tools=[shot]).session(store=tmp_path)
    await session.run(["Read this", terms])
    await session.run("Browse")
    assert attached(model.requests[-1])[0] == terms and model.refusals == 0


@either
async def test_too_many_bytes_of_text_are_compacted(tmp_path, declared):
    model = Limited({"request_bytes": 30_000}, declared, *[[call("read")]] * 20, "Done.")
    assert (await Agent(model, tools=[tool(lambda: "語" * 1000, name="read")]).run("Go", store=tmp_path)).output
    assert "SUMMARY" in model.seen and bool(model.refusals) != declared


@either
async def test_a_prompt_that_is_too_large_is_an_error_and_the_next_one_runs(tmp_path, declared):
    session = Agent(Limited({"request_bytes": 50_000}, declared, "Hi.")).session(store=tmp_path)
    with pytest.raises(ModelError, match=r"413.*withhold"):
        await session.run(["Pay this", image("invoice", 90_000)])
    assert (await session.run("Hello")).output == "Hi."


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_413_from_a_server_leaves_a_legal_history(tmp_path, monkeypatch, protocol):
    def respond(seen):
        if len(seen.raw) > 60_000:
            return Fail(413, body="<html>Request Entity Too Large</html>")
        return [Think("hm"), Call("look", {})] if seen.replies < 10 else "Done."

    look = tool(lambda: Attachment(PNG + bytes(9000), "image/png"), name="look")
    with StrictServer(respond) as server:
        server.patch(monkeypatch)
        assert (await Agent(MODELS[protocol], tools=[look]).run("Go", store=tmp_path)).output == "Done."
    assert server.refusals == [] and len(server.requests) > 11


@pytest.mark.parametrize("by_user", [False, True])
async def test_an_image_with_too_many_pixels_goes_alone(tmp_path, monkeypatch, by_user):
    tall = Attachment(PNG + b"tall", "image/png")

    def page(full: bool):
        return ["Text. " * 500, tall if full else Attachment(PNG, "image/png")]

    def respond(seen):
        if base64.b64encode(tall.data) in seen.raw:
            return Fail(400, "At least one of the image dimensions exceed max allowed size: 8000 pixels")
        return [Call("page", {"full": False}), "Seen.", "Done." if by_user else Call("page", {"full": True}), "Done."][
            seen.replies
        ]

    with StrictServer(respond) as server:
        server.patch(monkeypatch)
        session = Agent(MODELS["anthropic"], tools=[page]).session(store=tmp_path)
        await session.run("Look.")
        if by_user:
            with pytest.raises(ModelError, match="8000 pixels"):
                await session.run(["And this?", tall])
        assert (await session.run("Go on.")).output == "Done."
    assert server.requests[-1].results[0].attachments == 1
    assert "compaction" not in [event.type async for event in session.events()]


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_an_attachment_is_sent_as_what_its_bytes_are(tmp_path, monkeypatch, protocol):
    mislabelled = Attachment(PNG, "image/jpeg")
    with StrictServer([Call("photo"), "Done."]) as server:
        server.patch(monkeypatch)
        agent = Agent(MODELS[protocol], tools=[tool(lambda: mislabelled, name="photo")])
        await agent.run(["Compare.", mislabelled], store=tmp_path)
    assert (server.requests[-1].raw.count(b"image/png"), b"image/jpeg" in server.requests[-1].raw) == (2, False)
