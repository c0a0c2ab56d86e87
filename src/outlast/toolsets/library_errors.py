"""What one exception from a client library says about its request.

Errors are recognised by package and class name, so that none of these libraries is imported.
"""

import re
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

_HTTPX_LOST = "TimeoutException ReadError WriteError CloseError RemoteProtocolError DecodingError"
_HTTPX_UNSENT = "ConnectError ConnectTimeout PoolTimeout"
_POSTGRES_LOST = (
    "ConnectionException ConnectionDoesNotExist ConnectionFailure TransactionResolutionUnknown "
    "StatementCompletionUnknown AdminShutdown CrashShutdown"
)

# For each package: the classes for a request that got no clear answer, and those for a connection that was never
# made. Subclasses count. A package with no classes here is judged by `_lost_by_its_fields`, or only wraps others.
_CLASSES = {
    "builtins": ("TimeoutError ConnectionError", "ConnectionRefusedError"),
    "asyncio": ("IncompleteReadError", ""),
    "socket": ("", "gaierror"),
    "ssl": ("SSLEOFError SSLZeroReturnError SSLSyscallError", "SSLCertVerificationError"),
    "subprocess": ("TimeoutExpired", ""),
    # HTTP clients.
    "http": ("IncompleteRead BadStatusLine", ""),
    "urllib": ("ContentTooShortError", ""),
    **dict.fromkeys(("httpx", "httpx2", "httpcore", "httpcore2"), (_HTTPX_LOST, _HTTPX_UNSENT)),
    "requests": ("Timeout ConnectionError ChunkedEncodingError ContentDecodingError RetryError", "ConnectTimeout"),
    "urllib3": ("ReadTimeoutError ProtocolError ResponseError DecodeError", "ConnectTimeoutError EmptyPoolError"),
    "aiohttp": ("ClientConnectionError ClientPayloadError", "ClientConnectorError ConnectionTimeoutError"),
    "websockets": ("ConnectionClosed", ""),
    # SDKs.
    **dict.fromkeys(("openai", "anthropic", "stripe"), ("APIConnectionError", "")),
    "botocore": ("HTTPClientError ConnectionError IncompleteReadError", "EndpointConnectionError ConnectTimeoutError"),
    "google": ("RetryError", ""),
    "azure": ("ServiceResponseError IncompleteReadError", "ServiceRequestError"),
    "grpc": ("FutureTimeoutError", ""),
    # Databases.
    "psycopg": (_POSTGRES_LOST, "ConnectionTimeout"),
    "psycopg2": (_POSTGRES_LOST, ""),
    "asyncpg": (
        "PostgresConnectionError StatementCompletionUnknownError AdminShutdownError CrashShutdownError",
        "ClientCannotConnectError ConnectionRejectionError",
    ),
    **dict.fromkeys(("pymysql", "MySQLdb", "asyncmy", "aiomysql", "mariadb", "sqlalchemy", "django"), ("", "")),
    **dict.fromkeys(("pyodbc", "pymssql", "oracledb", "pg8000"), ("", "")),
    "mysql": ("ReadTimeoutError WriteTimeoutError", "ConnectionTimeoutError"),
    "pymongo": ("ConnectionFailure WriteConcernError", "ServerSelectionTimeoutError WaitQueueTimeoutError"),
    **dict.fromkeys(("redis", "valkey"), ("ConnectionError TimeoutError", "AuthenticationError MaxConnectionsError")),
    "elastic_transport": ("ConnectionError ConnectionTimeout", ""),
    "cassandra": ("OperationTimedOut WriteTimeout WriteFailure ConnectionException", ""),
    # Brokers and mail.
    "pika": ("AMQPConnectionError", "AuthenticationError ProbableAuthenticationError ProbableAccessDeniedError"),
    "amqp": ("RecoverableConnectionError", ""),
    "aiormq": ("AMQPConnectionError", ""),
    "kombu": ("OperationalError", ""),
    "celery": ("TimeoutError", ""),
    **dict.fromkeys(
        ("kafka", "aiokafka"),
        (
            "KafkaTimeoutError KafkaConnectionError RequestTimedOutError NotEnoughReplicasAfterAppendError",
            "NoBrokersAvailable",
        ),
    ),
    "nats": ("StaleConnectionError UnexpectedEOF", "NoServersError"),
    "smtplib": ("SMTPServerDisconnected", "SMTPConnectError"),
    "aiosmtplib": ("SMTPServerDisconnected", "SMTPConnectError"),
}
_HTTP_CLIENTS = {"httpx", "httpx2", "requests", "urllib3", "urllib", "aiohttp"}
# 520 and 524 are Cloudflare's own 502 and 504.
_UNCLEAR_STATUSES = (408, 500, 502, 503, 504, 520, 524)
_STATUS_FIELDS = (
    "status_code", "status", "http_status", "response.status_code", "response.status",
    "response.ResponseMetadata.HTTPStatusCode",
)  # fmt: skip
_UNCLEAR_GRPC_CODES = ("CANCELLED", "UNKNOWN", "DEADLINE_EXCEEDED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS")
_UNCLEAR_KAFKA_CODES = ("_MSG_TIMED_OUT", "_TIMED_OUT", "_TRANSPORT", "REQUEST_TIMED_OUT", "NETWORK_EXCEPTION")
_LOST_MYSQL_CODES = (1053, 1158, 1159, 1160, 1161, 2006, 2013, 2055)
_LOST_WORDS = re.compile(
    r"closed the connection|connection (was |is )?(lost|closed|reset)|lost connection|gone away|link failure"
    r"|network error|connection timed out|timeout expired|ORA-0311[34]",
    re.IGNORECASE,
)
_UNSENT_WORDS = re.compile(
    r"^connection (failed|is bad|to server (at|on) .* failed)|^could not (connect|translate host)"
    r"|^failed to (connect to all addresses|resolve host)|^DNS resolution failed|^Error -?\d+ connecting to"
    r"|^Timeout connecting to|Unable to bootstrap from|^\(?200[235]\b"
)
_CONNECTING_FUNCTIONS = {"connect", "create_connection", "open_connection", "_create_connection"}


def is_library(package: str) -> bool:
    return package in _CLASSES


def package_of(thing: type | FrameType) -> str:
    module = thing.f_globals.get("__name__") if isinstance(thing, FrameType) else thing.__module__
    return str(module).partition(".")[0]


def frames_of(error: BaseException) -> list[FrameType]:
    """From the frame that caught the error to the one that raised it."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def field(thing: Any, path: str) -> Any:
    """The value at a dotted path of attributes or keys, or None. A name that ends in `()` is called."""
    try:
        for step in path.split("."):
            name = step.removesuffix("()")
            thing = thing[name] if isinstance(thing, dict) else getattr(thing, name)
            thing = thing if name == step else thing()
    except Exception:  # Some properties raise when they are not set, such as `request` in httpx.
        return None
    return thing


def got_no_clear_answer(error: BaseException) -> bool:
    """Whether the error is a timeout, a lost connection, or a status that does not say if the work was done."""
    return (
        _is_listed(error, 0)
        or any(_is_among(field(error, path), _UNCLEAR_STATUSES) for path in _STATUS_FIELDS)
        or any(_lost_by_its_fields(error, package) for package in {package_of(kind) for kind in type(error).__mro__})
    )


def failed_to_connect(error: BaseException) -> bool:
    package = package_of(type(error))
    words = field(error, "details()" if package == "grpc" else "message") or field(error, "__str__()")
    return (
        _is_listed(error, 1)
        or (package != "builtins" and is_library(package) and bool(_UNSENT_WORDS.search(str(words))))
        or any(f.f_code.co_name in _CONNECTING_FUNCTIONS and is_library(package_of(f)) for f in frames_of(error))
    )


def was_retried(error: BaseException) -> bool:
    """Whether an SDK says that it made earlier attempts. It does not say how they ended."""
    headers = field(error, "request.headers")
    return bool(field(headers, "get") and headers.get("x-stainless-retry-count", "0") != "0")


def http_methods(error: BaseException) -> set[str]:
    """The methods of the request that failed, and of the requests that were redirected to it."""
    return {method.upper() for method in _possible_methods(error) if isinstance(method, str)}


def _possible_methods(error: BaseException) -> Iterator[object]:
    histories = [field(error, "history"), field(error, "response.history")]
    yield from (field(error, path) for path in ("request.method", "request_info.method", "response.request.method"))
    if package_of(type(error)) == "twilio" and field(error, "method") != "GET":  # GET is also its default.
        yield field(error, "method")
    # After a redirect, only the client's own frames still know the method that the caller asked for.
    for frame in frames_of(error):
        if package_of(frame) in _HTTP_CLIENTS:
            variables = dict(frame.f_locals)
            yield from (field(variables, path) for path in ("method", "request.method", "req.get_method()"))
            histories.append(variables.get("history"))
    for history in histories:
        for response in history if isinstance(history, list | tuple) else ():
            yield field(response, "request.method") or field(response, "method")


def _is_listed(error: BaseException, column: int) -> bool:
    return any(
        kind.__name__ in _CLASSES.get(package_of(kind), ("", ""))[column].split() for kind in type(error).__mro__
    )


def _is_among(value: object, known: tuple[int | str, ...]) -> bool:
    return isinstance(value, int | str) and value in known


def _lost_by_its_fields(error: BaseException, package: str) -> bool:
    """For libraries that raise one class both for a lost connection and for a refusal."""
    name, text, first = type(error).__name__, field(error, "__str__()") or "", next(iter(error.args), None)
    match package:
        case "builtins":
            return isinstance(error, RuntimeError) and text == "Event loop is closed"
        case "urllib" | "google":
            return _is_among(field(error, "code"), _UNCLEAR_STATUSES)
        case "grpc":
            return _is_among(field(error, "code().name"), _UNCLEAR_GRPC_CODES)
        case "slack_sdk":
            return _is_among(field(error, "response.data.error"), ("fatal_error", "internal_error", "request_timeout"))
        case "psycopg" | "psycopg2":
            # An error that the server sent has a state and a class of its own, such as DeadlockDetected.
            from_server = field(error, "sqlstate") or field(error, "pgcode")
            return name in ("OperationalError", "DatabaseError") and not from_server
        case "pymysql" | "MySQLdb" | "asyncmy" | "mysql" | "mariadb":
            return _is_among(field(error, "errno") or first, _LOST_MYSQL_CODES)
        case "sqlalchemy":
            return field(error, "connection_invalidated") is True
        case "django" | "pyodbc" | "pymssql" | "oracledb" | "pg8000":
            return name in ("OperationalError", "InterfaceError", "DatabaseError") and bool(_LOST_WORDS.search(text))
        case "pymongo":
            labels = field(error, "_error_labels") or ()
            return "UnknownTransactionCommitResult" in labels or bool(field(error, "details.writeConcernErrors"))
        case "cimpl" | "confluent_kafka":
            return _is_among(field(first, "name()"), _UNCLEAR_KAFKA_CODES)
    return False
