"""What every gRPC call goes through: its token, the time that its request may take to arrive, and its status."""

import asyncio
import time
from typing import Any

import grpc

from freshrank.config.access import Token
from session_group.errors import DeadlineError, FreshrankError, InvalidRequestError, TooLargeError

MAX_QUESTION_BYTES = 2**12

_STATUS = {
    "invalid": grpc.StatusCode.INVALID_ARGUMENT,
    "not_found": grpc.StatusCode.NOT_FOUND,
    "too_large": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "unauthenticated": grpc.StatusCode.UNAUTHENTICATED,
    "unavailable": grpc.StatusCode.UNAVAILABLE,
    "deadline": grpc.StatusCode.DEADLINE_EXCEEDED,
}
# An error's text travels percent-encoded in a trailer, and clients drop trailers over 8 KiB.
_MAX_DETAIL_BYTES = 2400


class Reader:
    """Reads a unary call's request.

    Such calls are served as streams of one message, which is the same on the wire. The library would otherwise read
    the message before a token is checked, and wait for it without limit.
    """

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._reading: dict[Any, float] = {}  # when each task began to

    async def read(self, context: Any) -> bytes:
        task: Any = asyncio.current_task()
        self._reading[task] = time.monotonic()
        try:
            message = await context.read()
        except asyncio.CancelledError:
            if task in self._reading:
                raise
            task.uncancel()
            limit = f"{self._timeout_s:g} s; see --transfer-timeout-s"
            raise DeadlineError(f"the request did not arrive within {limit}") from None
        finally:
            self._reading.pop(task, None)
        if message is grpc.aio.EOF:
            raise NoRequestError("the call carried no request")
        return message  # type: ignore[no-any-return]

    async def read_question(self, context: Any) -> bytes:
        """A request that only names things. Some need no token, and a watch passes its name on again and again."""
        if len(message := await self.read(context)) > MAX_QUESTION_BYTES:
            raise TooLargeError(f"the request is {len(message)} bytes, over this call's limit of {MAX_QUESTION_BYTES}")
        return message

    async def end_slow_reads(self) -> None:
        """One sweep for all calls, which is cheaper than a timer for each."""
        while True:
            await asyncio.sleep(min(1, self._timeout_s / 4))
            oldest = time.monotonic() - self._timeout_s
            for task in [task for task, since in self._reading.items() if since < oldest]:
                del self._reading[task]
                task.cancel()


class NoRequestError(InvalidRequestError):
    """The caller left or sent nothing, or the library has refused the message for its size."""


def authenticate(token: Token, context: Any) -> None:
    for name, value in context.invocation_metadata() or ():
        if name == "authorization":
            return token.check(value.encode(errors="replace"))
    return token.check(None)


def status_of(error: FreshrankError) -> Any:
    return _STATUS.get(error.kind, grpc.StatusCode.INTERNAL)


def details_of(error: FreshrankError) -> str:
    return str(error).encode(errors="replace")[:_MAX_DETAIL_BYTES].decode(errors="ignore")


def fail(context: Any, error: FreshrankError) -> bytes:
    context.set_code(status_of(error))
    context.set_details(details_of(error))
    return b""
