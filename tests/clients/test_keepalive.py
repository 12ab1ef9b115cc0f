"""Pings find a replica that has frozen, and are not so frequent that a strict server hangs up."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.clients.conftest import SDKS
from tests.clients.drivers import drive
from tests.clients.test_routing import PREDICT
from tests.support.models import echo, save

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]


@pytest.fixture
def drivers(driver_command):
    with ExitStack() as stack:
        yield [stack.enter_context(drive(sdk, driver_command(sdk))) for sdk in SDKS]


def errors_of_long_calls(drivers, timeout_s):
    with ThreadPoolExecutor(len(drivers)) as threads:
        answers = threads.map(lambda driver: driver.call(**PREDICT, timeout_s=timeout_s).get("error"), drivers)
        return dict(zip(SDKS, answers, strict=True))


def test_a_call_to_a_frozen_replica_ends_before_its_deadline(drivers, start, tmp_path):
    with start(save(echo(), tmp_path / "m.onnx"), "--gateways=0", "--drain-delay-s=0") as server:
        for driver in drivers:
            driver.connect(server.grpc, connections=1, max_attempts=1)
            assert "error" not in driver.call(**PREDICT)
        server.process.send_signal(signal.SIGSTOP)
        try:
            assert errors_of_long_calls(drivers, 60) == dict.fromkeys(SDKS, "unavailable")
        finally:
            server.process.send_signal(signal.SIGCONT)


def test_a_server_with_grpcs_default_ping_policy_keeps_a_long_call(drivers, stand_in):
    """Triton's defaults are the same."""
    server = stand_in()
    server.silent = True
    for driver in drivers:
        driver.connect(server.address, max_attempts=1)
    assert errors_of_long_calls(drivers, 100) == dict.fromkeys(SDKS, "deadline")
