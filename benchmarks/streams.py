"""The CPU time of one streamed reply, read by Outlast's adapter and by the SDK's own decoder. Usage: streams.py

Both sides send through the same SDK client, to a transport in this process, so the difference is in the reading. The
SDK yields plain dicts, its cheapest form, and builds no reply from them.
"""

import asyncio
import json
import time

import anthropic
import httpx2
import openai

from outlast.messages import UserMessage
from outlast.models import AnthropicModel, OpenAIChatModel, Request

DELTAS, REPLIES, REPEATS = 200, 30, 5


def named(event):
    return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"


def chunk(**choice):
    event = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "model": "m", "choices": [{"index": 0, **choice}]}
    return f"data: {json.dumps(event)}\n\n"


CLAUDE = [
    named({"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}),
    *[named({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "word "}})] * DELTAS,
    named({"type": "message_delta", "delta": {"stop_reason": "end_turn"}}),
    named({"type": "message_stop"}),
]
CHAT = [*[chunk(delta={"content": "word "})] * DELTAS, chunk(delta={}, finish_reason="stop"), "data: [DONE]\n\n"]


async def milliseconds(step):
    """The least CPU time a reply, over the repeats."""
    times = []
    for _ in range(REPEATS):
        start = time.process_time()
        for _ in range(REPLIES):
            await step()
        times.append((time.process_time() - start) / REPLIES * 1000)
    return min(times)


async def compare(adapter, sdk, client_class, events, events_per_chunk):
    chunks = ["".join(events[at : at + events_per_chunk]).encode() for at in range(0, len(events), events_per_chunk)]

    async def body():
        for piece in chunks:
            yield piece

    async def with_adapter():
        await model.reply(Request(messages=[UserMessage("Hi")]), len)

    async def with_sdk():
        stream_class = sdk.AsyncStream[object]
        async for _ in await client.post("/", content=b"{}", cast_to=object, stream=True, stream_cls=stream_class):
            pass

    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, content=body()))
    async with httpx2.AsyncClient(transport=transport) as http_client:
        client = client_class(base_url="http://127.0.0.1:9", api_key="dummy", http_client=http_client)
        model = adapter("m", client=client)
        ours, theirs = await milliseconds(with_adapter), await milliseconds(with_sdk)
    print(f"{model.name:14} {events_per_chunk:2} events a chunk: adapter {ours:.2f} ms, SDK {theirs:.2f} ms")


async def main():
    for events_per_chunk in (1, 10):
        await compare(AnthropicModel, anthropic, anthropic.AsyncAnthropic, CLAUDE, events_per_chunk)
        await compare(OpenAIChatModel, openai, openai.AsyncOpenAI, CHAT, events_per_chunk)


if __name__ == "__main__":
    asyncio.run(main())
