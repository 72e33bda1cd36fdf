"""Awaiting work on Ingot's own threads, from an event loop."""

import asyncio
import itertools
import weakref
from collections.abc import Callable
from typing import Any

from ingot import _core


class Inbox:
    """Work posts its result under a key, which settles that key's future."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._inbox = _core.Inbox()
        self._keys = itertools.count()
        self._futures: dict[int, asyncio.Future[Any]] = {}
        loop.add_reader(self._inbox.fileno(), self._deliver)

    def _deliver(self) -> None:
        for key, result in self._inbox.take():
            future = self._futures.pop(key)
            if future.cancelled():
                continue
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)


_inboxes: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Inbox] = weakref.WeakKeyDictionary()


def start(work: Callable[..., Any], *arguments: object) -> tuple[Any, asyncio.Future[Any]]:
    """Calls `work(*arguments, inbox, key)`, which must post once. Gives what it returns, and the future."""
    loop = asyncio.get_running_loop()
    inbox = _inboxes.get(loop) or _inboxes.setdefault(loop, Inbox(loop))
    key = next(inbox._keys)
    returned = work(*arguments, inbox._inbox, key)
    future = inbox._futures[key] = loop.create_future()
    return returned, future
