"""Callers that go on for as long as a block does."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

from tests.support.calls import call, until
from tests.support.models import assert_close, reference


@contextmanager
def traffic(group, requests):
    """Gives a growing list of (the request's number, its answer). It has some before the block starts."""
    answers, stop = [], threading.Event()

    def caller(number):
        while not stop.wait(0.005):
            answers.append((number, call(group.submit, requests[number])))

    with ThreadPoolExecutor(len(requests)) as pool:
        callers = pool.map(caller, range(len(requests)))
        try:
            until(lambda: answers)
            yield answers
        finally:
            stop.set()
        list(callers)


def assert_versions(answers, requests, models, tolerance=1e-5):
    wanted = cache(lambda number, version: reference(models[version], requests[number]))
    for number, answer in answers:
        assert_close(answer, wanted(number, answer.version), tolerance)
