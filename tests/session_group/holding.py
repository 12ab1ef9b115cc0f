"""Makes requests wait together, so that they form one batch."""

import threading
from contextlib import contextmanager

from session_group.request import Request
from session_group.tensors import pack


@contextmanager
def held(group, inputs):
    """Keeps one of a group's sessions in the sink of a request until the block ends."""
    inside, release = threading.Event(), threading.Event()

    def sink(_):
        inside.set()
        release.wait(60)

    layout, data = pack(inputs)
    group.submit(Request(layout.key, data, sink))
    assert inside.wait(60)
    try:
        yield
    finally:
        release.set()
