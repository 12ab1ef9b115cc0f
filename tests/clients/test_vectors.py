"""Every client gives the answers in clients/vectors.json."""

import numpy as np
import pytest

from session_group.tensors import DTYPES
from tests.clients.vectors import VECTORS

pytestmark = pytest.mark.timeout(900)  # a first build downloads its libraries


@pytest.mark.parametrize("case", VECTORS["cases"], ids=lambda case: case["name"])
def test_vector(driver, vector_server, stand_in, case):
    target = vector_server.grpc
    if "server" in case:
        faulty = stand_in()
        faulty.silent = case["server"] == "silent"
        faulty.score, target = bytes(3), faulty.address
    driver.connect(target, **{"token": VECTORS["server"]["token"], **case.get("client", {})})

    answer, wanted = driver.call(**case["call"]), dict(case["expect"])

    assert answer.get("error") == wanted.get("error"), answer
    assert wanted.pop("mentions", "") in answer.get("text", "")
    if case["call"]["op"] in ("predict", "rank"):
        outputs = wanted.pop("outputs", {})
        assert answer.get("outputs", {}).keys() == outputs.keys()
        for name, values in outputs.items():
            np.testing.assert_array_equal(answer["outputs"][name], values, strict=True, err_msg=name)
    assert {name: answer.get(name) for name in wanted} == wanted


def test_the_vectors_hold_every_datatype_that_the_server_has():
    sent = {array.dtype for case in VECTORS["cases"] for array in case["call"].get("inputs", {}).values()}
    assert sent == set(DTYPES.values())
