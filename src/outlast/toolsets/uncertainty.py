"""Whether an exception leaves it open that a request took effect.

One chain of exceptions can tell of several attempts: a POST times out, and the handler's retry cannot connect. So the
chain is split into attempts, each a low-level error with the errors that libraries wrapped around it, and each attempt
is judged alone.
"""

from collections.abc import Iterator

from outlast.toolsets import library_errors as library

_READING_METHODS = {"GET", "HEAD"}
_LOW_LEVEL_PACKAGES = {"builtins", "asyncio", "socket", "ssl"}


def chain(error: BaseException, ambient: BaseException | None = None) -> list[BaseException]:
    """The error and all that led to it, outermost first, without `ambient` and what led to that."""
    seen = set() if ambient is None else {id(link) for link in chain(ambient)}
    seen.add(id(error))
    links = [error]
    for link in links:
        members = link.exceptions if isinstance(link, BaseExceptionGroup) else ()
        for earlier in (*_causes(link), *members):
            if id(earlier) not in seen:
                seen.add(id(earlier))
                links.append(earlier)
    return links


def may_have_arrived(links: list[BaseException]) -> bool:
    """Whether a chain of exceptions shows a request that may have been carried out."""
    return any(map(_is_in_doubt, _attempts(links)))


def _is_in_doubt(attempt: list[BaseException]) -> bool:
    methods = {method for link in attempt for method in library.http_methods(link)}
    if methods & _READING_METHODS:
        # A GET that a POST was redirected to shows that the POST arrived, whatever went wrong then.
        return not methods <= _READING_METHODS
    unsent = [index for index, link in enumerate(attempt) if library.failed_to_connect(link)]
    if not unsent or any(map(library.was_retried, attempt)):
        return any(map(library.got_no_clear_answer, attempt))
    # A failure to connect explains the errors around it and the socket error beneath it. Any other error beneath it
    # came first: the library lost a connection and then tried to make a new one.
    return any(library.got_no_clear_answer(link) for link in attempt[unsent[-1] + 1 :] if not _is_low_level(link))


def _attempts(links: list[BaseException]) -> Iterator[list[BaseException]]:
    remaining = {id(link) for link in links}
    for link in links:
        if id(link) in remaining:
            remaining.remove(id(link))
            attempt = [link]
            for outer in attempt:
                for inner in _causes(outer):
                    if id(inner) in remaining and _wraps(outer, inner):
                        remaining.remove(id(inner))
                        attempt.append(inner)
            yield attempt


def _causes(error: BaseException) -> list[BaseException]:
    return [link for link in (error.__cause__, *_carried(error), error.__context__) if link is not None]


def _carried(error: BaseException) -> list[BaseException]:
    """The errors that a library's error holds as values."""
    if _is_low_level(error) or not library.is_library(library.package_of(type(error))):
        return []
    values = (*error.args, *(library.field(error, name) for name in ("reason", "orig", "exception")))
    return [value for value in values if isinstance(value, BaseException)]


def _wraps(outer: BaseException, inner: BaseException) -> bool:
    """Whether `outer` reports the same failure as `inner`, and not a later one."""
    if any(inner is value for value in _carried(outer)):
        return True
    if _is_low_level(outer):
        return False
    raised_in, caught_in = library.frames_of(outer)[-1:], library.frames_of(inner)[:1]
    if not raised_in or not caught_in:
        return inner is outer.__cause__
    package = library.package_of(raised_in[0])
    return package == library.package_of(caught_in[0]) and (inner is outer.__cause__ or library.is_library(package))


def _is_low_level(error: BaseException) -> bool:
    return library.package_of(type(error)) in _LOW_LEVEL_PACKAGES
