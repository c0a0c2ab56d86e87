"""Which exceptions leave a call in doubt, and which are plain failures."""

import asyncio
import http.client
import smtplib
import socket
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import anthropic
import httpx2
import openai
import psycopg
import pytest

from outlast import OutcomeUnknown
from outlast.toolsets import outcomes


class Service(BaseHTTPRequestHandler):
    """Does what the path says: `/504`, `/drop`, `/cut`, or `/then/PATH` for a redirect."""

    def do_POST(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        _, action, rest = f"{self.path}/".split("/", 2)
        if action == "drop":
            return
        self.send_response({"then": 303, "cut": 200}.get(action) or int(action))
        self.send_header("location", self.server.refusing if rest == "refuse/" else f"/{rest}")
        self.send_header("content-length", "9" if action == "cut" else "0")
        self.end_headers()

    do_GET = do_HEAD = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def service():
    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server, socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))  # Nothing listens on this port, and nothing else can take it.
        server.refusing_port = bound.getsockname()[1]
        server.refusing = f"http://127.0.0.1:{server.refusing_port}"
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def error_of(action):
    with pytest.raises(Exception) as caught:
        action()
    return caught.value


def in_doubt(error, unknown_on=None, **options):
    return isinstance(outcomes.raised(error, unknown_on, **options), outcomes.Unknown)


def with_httpx(method, url):
    httpx2.request(method, url, follow_redirects=True, trust_env=False, verify=False).raise_for_status()


def with_async_httpx(method, url):
    async def send():
        async with httpx2.AsyncClient(follow_redirects=True, trust_env=False, verify=False) as client:
            (await client.request(method, url)).raise_for_status()

    asyncio.run(send())


def with_urllib(method, url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, method=method)) as response:
            response.read()
    except urllib.error.HTTPError as error:
        error.close()
        raise


HTTP_CASES = [
    *[("POST", path, True) for path in ("408", "500", "502", "503", "504", "drop", "cut")],
    *[("POST", path, False) for path in ("400", "404", "409", "429", "501", "refuse")],
    *[("GET", path, False) for path in ("504", "drop", "refuse", "then/504")],
    ("HEAD", "503", False),
    *[("POST", f"then/{path}", True) for path in ("504", "404", "drop", "refuse")],
]


@pytest.mark.parametrize("client", [with_httpx, with_async_httpx, with_urllib])
def test_an_http_error_is_a_doubt_only_if_a_write_may_have_arrived(service, client):
    def judge(method, path):
        return in_doubt(
            error_of(lambda: client(method, service.refusing if path == "refuse" else f"{service.url}/{path}"))
        )

    assert [(method, path, judge(method, path)) for method, path, _ in HTTP_CASES] == HTTP_CASES


@pytest.mark.parametrize("sdk", [openai.OpenAI, anthropic.Anthropic])
def test_an_sdk_is_judged_by_the_error_that_it_wraps(service, sdk):
    def judge(url, method="post"):
        with sdk(base_url=url, api_key="dummy", max_retries=0) as client:
            return in_doubt(error_of(lambda: getattr(client, method)("/x", cast_to=object)))

    assert [judge(f"{service.url}/{path}") for path in ("drop", "504", "400")] == [True, True, False]
    assert not judge(service.refusing)
    assert not judge(f"{service.url}/drop", "get")


def test_an_sdk_that_retried_may_have_got_through_before(service):
    with openai.OpenAI(base_url=service.refusing, api_key="dummy", max_retries=1) as client:
        assert in_doubt(error_of(lambda: client.post("/x", cast_to=object)))


def test_each_attempt_in_a_chain_is_judged_alone(service):
    def lost():
        with_httpx("POST", f"{service.url}/drop")

    def lost_on_a_socket():
        raise TimeoutError

    def refused():
        with_httpx("POST", service.refusing)

    def refused_on_a_socket():
        socket.create_connection(("127.0.0.1", service.refusing_port))

    def lost_read():
        with_httpx("GET", f"{service.url}/drop")

    def both(first, second):
        try:
            first()
        except Exception:
            second()

    harmless = [refused, refused_on_a_socket, lost_read, lambda: 1 / 0]
    for other in harmless:
        for loss in (lost, lost_on_a_socket):
            assert in_doubt(error_of(lambda: both(loss, other)))  # noqa: B023
            assert in_doubt(error_of(lambda: both(other, loss)))  # noqa: B023
        assert not any(in_doubt(error_of(lambda: both(other, second))) for second in harmless)  # noqa: B023


def test_a_failure_to_connect_is_a_plain_failure(service):
    address = ("127.0.0.1", service.refusing_port)
    assert not in_doubt(error_of(lambda: psycopg.connect(host=address[0], port=address[1])))
    assert not in_doubt(error_of(lambda: smtplib.SMTP(*address)))
    assert not in_doubt(error_of(lambda: http.client.HTTPConnection(*address).request("POST", "/")))


def test_a_closed_event_loop_is_a_doubt():
    loop = asyncio.new_event_loop()
    loop.close()
    assert in_doubt(error_of(lambda: loop.call_soon(print)))


def like(path, *arguments, **fields):
    """An error with the module, name and fields of one from a library that the tests do not install."""
    module, _, name = path.rpartition(".")
    return type(name, (Exception,), {"__module__": module, **fields})(*arguments)


def wrapped(outer, inner):
    outer.__cause__ = inner
    return outer


def grpc_error(code, details=""):
    return like("grpc._channel._InactiveRpcError", code=lambda _: SimpleNamespace(name=code), details=lambda _: details)


DOUBTS = [
    psycopg.OperationalError("consuming input failed: server closed the connection unexpectedly"),
    psycopg.errors.AdminShutdown(),
    like("psycopg2.DatabaseError", "SSL SYSCALL error: EOF detected"),
    like("asyncpg.exceptions.PostgresConnectionError"),
    like("pymysql.err.OperationalError", 2013, "Lost connection to MySQL server during query"),
    like("mysql.connector.errors.OperationalError", errno=2055),
    like("sqlalchemy.exc.DBAPIError", connection_invalidated=True),
    wrapped(like("django.db.utils.OperationalError"), psycopg.OperationalError("the connection is lost")),
    like("pymongo.errors.ConnectionFailure"),
    like("redis.exceptions.TimeoutError", "Timeout reading from socket"),
    wrapped(
        like("redis.exceptions.ConnectionError", "Error 111 connecting to x"), like("redis.exceptions.TimeoutError")
    ),
    like("botocore.exceptions.ClientError", response={"ResponseMetadata": {"HTTPStatusCode": 503}}),
    like("google.api_core.exceptions.DeadlineExceeded", code=504),
    like("azure.core.exceptions.ServiceResponseError"),
    like("stripe._error.APIError", http_status=500),
    like("twilio.base.exceptions.TwilioRestException", status=503, method="GET"),
    like("slack_sdk.errors.SlackApiError", response=SimpleNamespace(status_code=200, data={"error": "fatal_error"})),
    grpc_error("DEADLINE_EXCEEDED"),
    grpc_error("UNAVAILABLE", "Socket closed"),
    like("pika.exceptions.AMQPConnectionError"),
    like("kombu.exceptions.OperationalError"),
    like("kafka.errors.KafkaTimeoutError"),
    smtplib.SMTPServerDisconnected(),
    ExceptionGroup("", [ValueError(), ExceptionGroup("", [ConnectionResetError()])]),
]
FAILURES = [
    psycopg.errors.DeadlockDetected(),
    psycopg.errors.UniqueViolation(),
    psycopg.errors.QueryCanceled(),
    like("psycopg2.OperationalError", 'connection to server at "db", port 5432 failed: Connection refused'),
    like("pymysql.err.OperationalError", 1213, "Deadlock found"),
    like("sqlalchemy.exc.TimeoutError", "QueuePool limit reached"),
    wrapped(like("django.db.utils.OperationalError"), psycopg.errors.SerializationFailure()),
    like("redis.exceptions.ConnectionError", "Error 111 connecting to localhost:6379."),
    like("botocore.exceptions.ClientError", response={"ResponseMetadata": {"HTTPStatusCode": 403}}),
    wrapped(like("stripe._error.APIConnectionError"), wrapped(like("requests.ConnectTimeout"), TimeoutError())),
    grpc_error("UNAVAILABLE", "failed to connect to all addresses; last error: refused"),
    grpc_error("INVALID_ARGUMENT"),
    smtplib.SMTPDataError(503, b"Bad sequence of commands"),
    like("shop.TimeoutError"),
    like("shop.Odd", status=[], response=property(lambda _: 1 / 0)),
    RuntimeError("No such order"),
]


@pytest.mark.parametrize(
    "error", DOUBTS + FAILURES, ids=lambda error: f"{type(error).__module__}.{type(error).__name__}"
)
def test_errors_of_other_libraries(error):
    assert in_doubt(error) == (error in DOUBTS)


def test_an_exception_that_the_caller_was_handling_does_not_count():
    try:
        raise wrapped(TimeoutError(), OutcomeUnknown("health check"))
    except TimeoutError as handled:
        ambient, error = handled, error_of(lambda: 1 / 0)
    assert in_doubt(error)
    assert not in_doubt(error, ambient=ambient)
    assert not in_doubt(error, (TimeoutError,), ambient=ambient)
    assert in_doubt(wrapped(error, TimeoutError()), ambient=ambient)


@pytest.mark.parametrize(
    ("error", "doubt"),
    [
        (KeyError(), False),
        (ExceptionGroup("", [KeyError(), IndexError()]), False),
        (ValueError(), True),
        (ExceptionGroup("", [KeyError(), ValueError()]), True),
        (wrapped(ValueError(), KeyError()), True),
        (wrapped(KeyError(), ConnectionResetError()), True),
        (wrapped(KeyError(), OutcomeUnknown("lost")), True),
    ],
)
def test_only_the_types_in_fails_on_prove_a_failure(error, doubt):
    assert in_doubt(error, fails_on=(LookupError,)) == doubt
    assert in_doubt(error, (), fails_on=(LookupError,)) == doubt
