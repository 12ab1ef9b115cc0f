"""Requests to a session group or a processor in this process."""

import time
from concurrent.futures import Future

from session_group.request import Request
from session_group.tensors import pack


class Answer(dict):
    version = None


def send(submit, inputs, **options):
    """A future of the outputs. `submit` takes a Request."""

    def sink(requests):
        for request in requests:
            if request.error:
                future.set_exception(request.error)
            else:
                answer = Answer({tensor.name: tensor.array() for tensor in request.results})
                answer.version = request.version
                future.set_result(answer)

    future = Future()
    layout, data = pack(inputs)
    submit(Request(layout.key, data, sink, **options))
    return future


def call(submit, inputs, **options):
    return send(submit, inputs, **options).result(60)


def until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition did not come true"
        time.sleep(0.005)
    return result
