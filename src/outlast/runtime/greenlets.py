"""Event loops under gevent, which turns each thread into a greenlet of one real thread.

asyncio keeps the running loop, its current task and its generator hooks for each real thread. Every request and tool
would thus seem to be inside some other request's loop. So those three are saved and restored at each switch.
"""

import asyncio
import sys
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from outlast.errors import UsageError

_saved: WeakKeyDictionary[Any, tuple[asyncio.AbstractEventLoop, asyncio.Task[Any] | None, Any]] = WeakKeyDictionary()
_traced: WeakSet[Any] = WeakSet()
"""The hub of each real thread whose switches are followed."""


def _is_patched(module: str) -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_module_patched(module))


_PATCHED_AT_IMPORT = _is_patched("threading")


def check_patching() -> None:
    """A lock, queue or selector that gevent has not replaced would block every greenlet for good."""
    if _is_patched("threading") and not (_PATCHED_AT_IMPORT and _is_patched("queue") and _is_patched("selectors")):
        raise UsageError(
            "gevent has patched this process only in part, or after Outlast was imported. Call "
            "gevent.monkey.patch_all() before any other import, or run gunicorn's gevent worker without --preload."
        )


def keep_loops_apart() -> None:
    """Call this from a new thread, before it runs a loop. It does nothing if that is a real thread."""
    greenlet = sys.modules.get("greenlet")
    if not greenlet or not (hub := greenlet.getcurrent().parent) or hub in _traced:
        return
    _traced.add(hub)

    def switched(event: str, greenlets: tuple[Any, Any]) -> None:
        origin, target = greenlets
        if loop := asyncio._get_running_loop():
            _saved[origin] = loop, (task := asyncio.current_task(loop)), sys.get_asyncgen_hooks()
            if task:
                asyncio._leave_task(loop, task)
            asyncio._set_running_loop(None)
            sys.set_asyncgen_hooks(None, None)
        if state := _saved.pop(target, None):
            loop, task, hooks = state
            asyncio._set_running_loop(loop)
            sys.set_asyncgen_hooks(*hooks)
            if task:
                asyncio._enter_task(loop, task)
        if earlier:
            earlier(event, greenlets)

    earlier = greenlet.settrace(switched)
