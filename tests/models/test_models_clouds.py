"""The SDKs' clients for the clouds, each with dummy credentials and a transport that stays in the process."""

import base64
import json
import struct
import zlib

import anthropic
import httpx2
import openai
import pytest

from outlast.errors import ModelError
from outlast.messages import UserMessage, text_of
from outlast.models import AnthropicModel, OpenAIChatModel, OpenAIResponsesModel, Request
from tests.support.strict_server import refusal
from tests.support.strict_streams import Answer, events

URL = "http://127.0.0.1:9"
AWS = {"base_url": URL, "aws_region": "us-east-1", "aws_access_key": "dummy", "aws_secret_key": "dummy"}
AZURE = {"azure_endpoint": URL, "api_key": "dummy", "api_version": "2025-04-01-preview"}
GOOGLE = {"base_url": URL, "access_token": "dummy", "project_id": "p", "region": "r"}
PROTOCOLS = {AnthropicModel: "anthropic", OpenAIChatModel: "openai-chat", OpenAIResponsesModel: "openai-responses"}


@pytest.fixture(autouse=True)
def no_metadata_service(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


def aws_frame(payload, **headers):
    fields = [(f":{name.replace('_', '-')}".encode(), value.encode()) for name, value in headers.items()]
    head = b"".join(bytes([len(name)]) + name + struct.pack(">BH", 7, len(value)) + value for name, value in fields)
    data = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(head) + len(data), len(head))
    frame = prelude + zlib.crc32(prelude).to_bytes(4) + head + data
    return frame + zlib.crc32(frame).to_bytes(4)


def aws_response(frames):
    return httpx2.Response(
        200, headers={"content-type": "application/vnd.amazon.eventstream"}, content=b"".join(frames)
    )


async def ask(adapter, client_class, arguments, handle):
    async with httpx2.AsyncClient(transport=httpx2.MockTransport(handle)) as http_client:
        model = adapter("m", client=client_class(**arguments, http_client=http_client))
        return await model.reply(Request(messages=[UserMessage("Hi")]), len)


@pytest.mark.parametrize(
    ("adapter", "client_class", "arguments", "path"),
    [
        (AnthropicModel, anthropic.AsyncAnthropicBedrock, AWS, "/model/m/invoke-with-response-stream"),
        (AnthropicModel, anthropic.AsyncAnthropicBedrockMantle, AWS, "/v1/messages"),
        (AnthropicModel, anthropic.AsyncAnthropicVertex, GOOGLE, "/publishers/anthropic/models/m:streamRawPredict"),
        (AnthropicModel, anthropic.AsyncAnthropicFoundry, {"base_url": URL, "api_key": "dummy"}, "/v1/messages"),
        (OpenAIChatModel, openai.AsyncAzureOpenAI, AZURE, "/openai/deployments/m/chat/completions"),
        (OpenAIResponsesModel, openai.AsyncAzureOpenAI, AZURE, "/openai/responses"),
    ],
)
async def test_a_cloud_client_routes_signs_and_streams(adapter, client_class, arguments, path):
    def handle(request):
        sent.append(request)
        stream = events(PROTOCOLS[adapter], Answer("Hello."), {"model": "m"}, 9)
        if not path.startswith("/model/"):
            return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=b"".join(stream))
        chunks = [{"bytes": base64.b64encode(event.partition(b"data: ")[2].strip()).decode()} for event in stream]
        return aws_response(aws_frame(chunk, message_type="event", event_type="chunk") for chunk in chunks)

    sent = []
    reply = await ask(adapter, client_class, arguments, handle)
    (request,) = sent
    body = json.loads(request.content)
    assert (text_of(reply.parts), refusal(PROTOCOLS[adapter], body)) == ("Hello.", None)
    assert request.url.path.endswith(path)
    assert any("dummy" in value for value in request.headers.values())
    if "anthropic_version" in body:
        assert ("cache_control" in body, "cache_control" in body["messages"][-1]["content"][-1]) == (False, True)


@pytest.mark.parametrize(
    ("code", "message", "kind"),
    [("throttlingException", "Too many tokens", "transient"), ("validationException", "Input is too long", "overflow")],
)
async def test_an_error_in_bedrocks_stream(code, message, kind):
    frame = aws_frame({"message": message}, message_type="exception", exception_type=code)
    with pytest.raises(ModelError, match=message) as caught:
        await ask(AnthropicModel, anthropic.AsyncAnthropicBedrock, AWS, lambda request: aws_response([frame]))
    assert caught.value.kind == kind
