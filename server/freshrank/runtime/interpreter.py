"""Interpreter settings for a process that serves requests."""

import gc
import sys

# A session that returns from a kernel waits up to this long for the GIL. The default, 5 ms, is a whole latency budget.
SWITCH_INTERVAL_S = 0.0002
# A request's objects die by reference count, so frequent collections find nothing.
YOUNG_OBJECTS = 20_000


def pause_collection() -> None:
    """Until `tune_for_serving`. Imports make little garbage, and collections would be a sixth of their time."""
    gc.disable()


def tune_for_serving() -> None:
    """Call once the imports are done: what is alive by then is left out of every later collection."""
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    if gc.isenabled():  # else it was paused for the imports, whose garbage is not worth the time
        gc.collect()
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)
    gc.enable()
