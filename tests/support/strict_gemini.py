"""A loopback server that speaks Gemini's generateContent, and refuses what the Gemini API and Vertex AI refuse.

It takes the same scripts and faults as `StrictServer`. Its signatures are bound to the part that they came with, and to
the API that wrote them. Models whose name has `gemini-2` get the older models' rules.
"""

import base64
import hashlib
import json
import re

from tests.support import strict_server
from tests.support.strict_server import KEY, Answer, Call, Cut, Fail, Hang, Item, Raw, Seen, StrictServer, Think

MODEL = "google:gemini-3-strict"
UNSIGNED = b"skip_thought_signature_validator"
_ROUTE = re.compile(
    r"/(v1(beta)?|(?P<vertex>v1beta1/projects/shop/locations/global/publishers/google))"
    r"/models/(?P<model>[\w.-]+):streamGenerateContent\?alt=sse"
)
_FIELDS = {"contents", "systemInstruction", "tools", "toolConfig", "generationConfig", "safetySettings", "labels"}
_DATA = {"text", "inlineData", "fileData", "functionCall", "functionResponse"}
_SERVER_DATA = {"toolCall", "toolResponse", "executableCode", "codeExecutionResult"}
_MEDIA = ("image/png", "image/jpeg", "image/webp", "application/pdf")
_KEYWORDS = {
    *("$id", "$defs", "$ref", "$anchor", "type", "format", "title", "description", "enum", "default", "pattern"),
    *("items", "prefixItems", "minItems", "maxItems", "minimum", "maximum", "minLength", "maxLength"),
    *("anyOf", "oneOf", "allOf", "properties", "additionalProperties", "required"),
}


class Refused(Exception):
    pass


def need(condition, message):
    if not condition:
        raise Refused(message)


def camel(fields):
    return {re.sub(r"_([a-z])", lambda found: found[1].upper(), key): value for key, value in fields.items()}


def decoded(text):
    return base64.b64decode(text.replace("-", "+").replace("_", "/"), validate=True)


def sign(part, api):
    call = part.get("functionCall", {})
    signed = [api, part.get("text"), call.get("name"), call.get("args", {})]
    return hashlib.sha256(json.dumps(signed, sort_keys=True).encode()).digest()


def turns_of(contents):
    """Each turn's role and parts. Neighbouring turns of one role count as one."""
    turns = []
    for content in contents:
        need(content.get("role") in ("user", "model"), "Please use a valid role: user, model.")
        need(content.get("parts"), "contents.parts must not be empty. [g-empty]")
        parts = [camel(part) for part in content["parts"]]
        responses = ["functionResponse" in part for part in parts]
        need(responses == sorted(responses), "Content follows a function response. [g-response-only]")
        for part in parts:
            need(len(part.keys() & (_DATA | _SERVER_DATA)) == 1, "required oneof field 'data' must have one field")
        if turns and turns[-1][0] == content["role"]:
            turns[-1][1].extend(parts)
        else:
            turns.append((content["role"], parts))
    return turns


def check_history(contents):
    """The rules that every model has."""
    need(contents, "contents is not specified. [g-empty]")
    owed = []
    for number, (role, parts) in enumerate([*turns_of(contents), ("user", [])]):
        calls = [part["functionCall"] for part in parts if "functionCall" in part]
        responses = [part["functionResponse"] for part in parts if "functionResponse" in part]
        need(not calls or (number and role == "model"), "A call must follow a user turn. [g-call-position]")
        need(sorted(f["name"] for f in responses) == sorted(f["name"] for f in owed), "Responses differ. [g-count]")
        ids = [sorted(function.get("id", "") for function in side) for side in (owed, responses)]
        need(ids[0] == ids[1] or "" in ids[0] + ids[1], "A response must echo its call's id. [g-count]")
        for response in responses:
            need(isinstance(response.get("response"), dict), "response must be an object. [g-ref]")
            need(response.get("parts") or '"$ref":' not in json.dumps(response["response"]), "No such file. [g-ref]")
        owed = calls


def history_refusal(contents):
    try:
        check_history(contents)
    except Refused as refused:
        return str(refused)
    return None


def check_schema(schema, root, place):
    if isinstance(schema, bool):
        return
    need(schema.keys() <= _KEYWORDS, f"{place}: Unknown name {sorted(schema.keys() - _KEYWORDS)}")
    if "$ref" in schema:
        need(all(key.startswith("$") for key in schema), f"{place}: no field may stand beside $ref")
        need(schema["$ref"] == "#" or schema["$ref"][8:] in root.get("$defs", ()), f"{place}: undefined reference")
    need(schema.get("type") != "array" or "items" in schema, f"{place}.items: missing field")
    need(set(schema.get("required", ())) <= set(schema.get("properties", ())), f"{place}: property is not defined")
    need(all(type(value) in (str, int, float) for value in schema.get("enum", ())), f"{place}.enum: bad value")
    children = [child for key in ("properties", "$defs") for child in schema.get(key, {}).values()]
    children += [child for key in ("anyOf", "oneOf", "allOf", "prefixItems") for child in schema.get(key, ())]
    for child in [*children, *(schema[key] for key in ("items", "additionalProperties") if key in schema)]:
        check_schema(child, root, place)


def functions_of(body):
    return [function for tool in body.get("tools", ()) for function in tool.get("functionDeclarations", ())]


def check_request(body, model, api):
    old = "gemini-2" in model
    need(body.keys() <= _FIELDS | {"continuationToken"}, f"Unknown name {sorted(body.keys() - _FIELDS)}")
    check_history(body["contents"])
    turns = turns_of(body["contents"])
    need(turns[-1][0] == "user", "The last turn must be the user's. [g-last]")
    need(body.get("tools") or "toolConfig" not in body, "Function calling config is set without declarations.")
    for number, function in enumerate(functions_of(body)):
        place, schema = f"tools[0].function_declarations[{number}]", function["parametersJsonSchema"]
        names = [function["name"], *(key for key in schema["properties"] if re.fullmatch(r"\w+", key))]
        need(all(re.fullmatch(r"[A-Za-z_][\w.:-]{0,127}", name) for name in names), f"{place}: invalid name")
        need(schema["type"] == "object" and len(names) > len(schema["properties"]), f"{place}: invalid parameters")
        check_schema(schema, schema, place)
    if schema := body.get("generationConfig", {}).get("responseJsonSchema"):
        need(not (old and body.get("tools")), "Function calling with a response mime type is unsupported")
        need(body["generationConfig"].get("responseMimeType") == "application/json", "A schema needs its type.")
        check_schema(schema, schema, "generation_config.response_json_schema")
    for _, parts in turns:
        first_call = next((part for part in parts if "functionCall" in part), None)
        need(old or not first_call or "thoughtSignature" in first_call, "Missing a thought_signature. [g-signature]")
        for part in parts:
            if "thoughtSignature" in part:
                valid = (UNSIGNED, sign(part, api))
                need(decoded(part["thoughtSignature"]) in valid, "Thought signature is not valid. [g-origin]")
            nested = part.get("functionResponse", {}).get("parts", [])
            need(not (old and nested), "Multimodal function responses are not supported for this model.")
            for file in (holder["inlineData"] for holder in (part, *nested) if "inlineData" in holder):
                need(file["mimeType"] in _MEDIA and decoded(file["data"]), f"Unsupported MIME type: {file['mimeType']}")


def items_of(contents):
    items, calls = [], {}
    for content in contents:
        parts = content["parts"]
        item = Item("assistant" if content["role"] == "model" else "user")
        for part in parts:
            if call := part.get("functionCall"):
                calls[call["id"]] = Call(call["name"], call["args"], call["id"])
                item.calls.append(calls[call["id"]])
            elif response := part.get("functionResponse"):
                [text], files = response["response"].values(), len(response.get("parts", ()))
                items.append(Item("tool", text, call=calls[response["id"]], attachments=files))
            elif part.get("thought"):
                item.thoughts += 1
            else:
                item.text += part.get("text", "")
                item.attachments += "inlineData" in part
        if "functionResponse" not in parts[0]:
            items.append(item)
    return items


def chunk(*parts, finish=None, usage=None, **fields):
    """One event of a stream, as text."""
    candidate = {"content": {"role": "model", "parts": list(parts)}, **fields}
    if finish:
        candidate["finishReason"] = finish
    return f"data: {json.dumps({'candidates': [candidate], 'usageMetadata': usage or {}})}\r\n\r\n"


def events_of(answer, api, tokens):
    """As Gemini 3 does, it signs the first call, or else an empty text at the end. Calls have no id by default."""
    parts = []
    for part in answer.parts:
        if isinstance(part, Call):
            call = {"name": part.name, "args": part.arguments} | ({"id": part.id} if part.id else {})
            parts.append({"functionCall": call})
        else:
            text, flag = (part.text, {"thought": True}) if isinstance(part, Think) else (part, {})
            parts += [{"text": half, **flag} for half in (text[: len(text) // 2], text[len(text) // 2 :])]
    parts.append({"text": ""})
    signed = next((part for part in parts if "functionCall" in part), parts[-1])
    signed["thoughtSignature"] = base64.b64encode(sign(signed, api)).decode()
    reason = {None: "STOP", "truncated": "MAX_TOKENS", "refused": "SAFETY"}.get(answer.stop, answer.stop)
    usage = {"promptTokenCount": tokens}
    events = [chunk(part, usage=usage) for part in parts[:-1]]
    events.append(chunk(parts[-1], finish=reason, usage=usage | {"candidatesTokenCount": 10}))
    return [event.encode() for event in events]


def error(status, message, *details):
    """An error in Google's shape."""
    return Fail(status, body={"error": {"code": status, "message": message, "details": list(details)}})


class StrictGemini(StrictServer):
    def __enter__(self):
        super().__enter__()._http.RequestHandlerClass = _Handler
        return self

    def env(self):
        """The variables that point the SDK here, and keep it from looking for a cloud's credentials."""
        keys = {"GOOGLE_API_KEY": KEY, "GEMINI_API_KEY": ""}
        off = {"GOOGLE_GENAI_USE_VERTEXAI": "false", "GOOGLE_GENAI_USE_ENTERPRISE": "false"}
        return keys | off | {"GOOGLE_GEMINI_BASE_URL": self.url, "no_proxy": "127.0.0.1"}

    def vertex_client(self):
        from google import genai
        from google.oauth2.credentials import Credentials

        place = {"project": "shop", "location": "global", "http_options": {"base_url": self.url}}
        return genai.Client(vertexai=True, credentials=Credentials(KEY), **place)

    def outcome(self, seen, model):
        body = seen.body
        self.requests.append(seen)
        try:
            check_request(body, model, seen.protocol)
        except Refused as refused:
            seen.refusal = str(refused)
            self.refusals.append(seen.refusal)
            return error(400, seen.refusal)
        seen.system = "".join(part["text"] for part in body.get("systemInstruction", {}).get("parts", ()))
        seen.items, seen.tools = items_of(body["contents"]), [function["name"] for function in functions_of(body)]
        if self.window and seen.tokens > self.window:
            self.overflows += 1
            return error(400, f"The input token count exceeds the maximum number of tokens allowed ({self.window}).")
        return self._faults.popleft() if self._faults else self._scripted(seen)

    def stream(self, answer, seen):
        answer = self._scripted(seen) if answer is None else answer
        if not isinstance(answer, Answer):
            answer = Answer(*answer) if isinstance(answer, list) else Answer(answer)
        thoughts = [Think()] if self.thinking else []
        return events_of(Answer(*thoughts, *answer.parts, stop=answer.stop), seen.protocol, seen.tokens)


class _Handler(strict_server._Handler):
    def do_POST(self):
        strict, raw = self.server.strict, self.rfile.read(int(self.headers["content-length"]))
        if not (route := _ROUTE.fullmatch(self.path)):
            return self._fail(error(404, "No such route."))
        if route["vertex"] and self.headers["authorization"] != f"Bearer {KEY}":
            return self._fail(error(401, "Request had invalid authentication credentials."))
        if not route["vertex"] and self.headers["x-goog-api-key"] != KEY:
            return self._fail(error(400, "API key not valid. Please pass a valid API key."))
        seen = Seen("vertex" if route["vertex"] else "gemini", raw, self.client_address[1])
        if isinstance(outcome := strict.outcome(seen, route["model"]), Fail):
            return self._fail(outcome)
        self.send_response(200)
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        if not isinstance(outcome, Cut | Hang):
            events = [outcome.text.encode()] if isinstance(outcome, Raw) else strict.stream(outcome, seen)
            return self._write([*events, b""])
        self._write(strict.stream(outcome.answer, seen)[: outcome.after])
        if isinstance(outcome, Hang):
            outcome.reached.set()
            self.rfile.read(1)  # Returns when the client hangs up.
        if not getattr(outcome, "clean", False):
            raise ConnectionError
        self._write([b""])
