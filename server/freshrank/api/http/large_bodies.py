"""Work on large bodies, which is done beside the event loop so that probes and other requests do not wait for it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

from session_group.errors import FreshrankError
from session_group.tensors import Layout

LARGE_BYTES = 256 * 2**10

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# With one thread, only one body's working copies are in memory at a time.
_THREAD = ThreadPoolExecutor(1, "large-bodies")


async def run_for_size(
    size: int, work: Callable[Arguments, Result], *arguments: Arguments.args, **named: Arguments.kwargs
) -> Result:
    """Calls `work`: here if it has few bytes to go through, and otherwise on the thread."""
    if size <= LARGE_BYTES:
        return work(*arguments, **named)

    def attempt() -> Result | FreshrankError:
        try:
            return work(*arguments, **named)
        except FreshrankError as error:
            return error.without_frames()  # raised through a future, it would keep the body in a reference cycle

    outcome = await asyncio.get_running_loop().run_in_executor(_THREAD, attempt)
    if isinstance(outcome, FreshrankError):
        raise outcome.without_frames()
    return outcome


def fixed_bytes(layout: Layout) -> int:
    """What the inputs that are not strings take once they are decoded."""
    return sum(size for size in layout.sizes if size > 0)
