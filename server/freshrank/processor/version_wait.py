"""Holds requests that ask for a version which this replica is about to reach."""

import asyncio
import time
from collections.abc import Callable

from freshrank.service.context import Context
from session_group.errors import FreshrankError, UnavailableError
from session_group.request import Request
from session_group.tensors import quote

MAX_WAIT_S = 0.2
MAX_HELD_REQUESTS = 4096
MAX_HELD_BYTES = 256 * 2**20
_POLL_S = 0.002
# The refusal must arrive before the deadline does, or the caller cannot try another replica.
_SHARE_OF_DEADLINE = 0.75


class BehindError(UnavailableError):
    """This replica has not reached the request's `min_version`."""


class VersionWait:
    """Belongs to one event loop. Each request that it holds goes to `release` or, with its error, to its sink."""

    def __init__(
        self, newest: Callable[[str], int | None], hurry: Callable[[str], None], release: Callable[[Request], None]
    ) -> None:
        self._newest, self._hurry, self._release = newest, hurry, release
        self._held: list[tuple[float, Request]] = []
        self._held_bytes = 0

    def holds(self, request: Request) -> bool:
        """False if the request can run now. It raises for an unknown model, and when too much is held."""
        context: Context = request.context
        call = context.call
        if (newest := self._newest(context.model)) is not None and newest >= call.min_version:
            return False
        self._hurry(context.model)
        if len(self._held) >= MAX_HELD_REQUESTS or self._held_bytes > MAX_HELD_BYTES:
            raise _behind(context, newest)
        if not self._held:
            asyncio.get_running_loop().call_later(_POLL_S, self._poll)
        wait_s = min(MAX_WAIT_S, _SHARE_OF_DEADLINE * (call.deadline - call.received))
        self._held.append((call.received + wait_s, request))
        self._held_bytes += len(call.data)
        return True

    def _poll(self) -> None:
        held, self._held, now = self._held, [], time.monotonic()
        versions: dict[str, int | None] = {}
        for until, request in held:
            context: Context = request.context
            call = context.call
            try:
                if context.model not in versions:
                    versions[context.model] = self._newest(context.model)
                if (newest := versions[context.model]) is not None and newest >= call.min_version:
                    self._release(request)
                elif now + _POLL_S < until and not request.abandoned:
                    self._held.append((until, request))
                    continue
                else:
                    raise _behind(context, newest)
            except FreshrankError as error:
                request.error = error.with_traceback(None)
                request.sink([request])
            self._held_bytes -= len(call.data)
        if self._held:
            asyncio.get_running_loop().call_later(_POLL_S, self._poll)


def _behind(context: Context, newest: int | None) -> BehindError:
    state = "has no version yet" if newest is None else f"is at version {newest}"
    return BehindError(
        f"model {quote(context.model)} {state} here, below min_version {context.call.min_version}; "
        "try again, or another replica"
    )
