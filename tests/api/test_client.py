import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import freshrank_client
from freshrank_client import Client, TensorMetadata
from tests.api import models


def test_a_prediction_is_a_mapping_of_writable_arrays_with_a_version(client):
    result = client.predict("ranker", {"item_id": [3, 99]})
    assert (list(result), result.version) == (["score"], 1)
    np.testing.assert_allclose(result["score"], models.scores([3, 99]), rtol=1e-6)
    assert result["score"].flags.writeable


def test_arrays_are_sent_by_value_whatever_their_memory_looks_like(client):
    arrays = models.every_type_inputs()
    sent = arrays | {
        "INT32": arrays["INT32"].astype(">i4"),
        "FP32": np.asfortranarray(arrays["FP32"]),
        "BYTES": [[item.decode() for item in row] for row in arrays["BYTES"]],
    }
    result = client.predict("types", sent)
    for name, array in arrays.items():
        np.testing.assert_array_equal(result[f"{name}_out"], array, strict=True)


def test_outputs_and_a_version_can_be_chosen(client):
    inputs = {"id": [[1]], "x": np.zeros((1, 2), np.float32)}
    assert list(client.predict("echo", inputs, outputs=["x_out"], version=1)) == ["x_out"]
    with pytest.raises(freshrank_client.NotFoundError):
        client.predict("echo", inputs, version=2)


def test_metadata_and_readiness(client):
    metadata = client.metadata("ranker")
    assert metadata.versions == (1,)
    assert metadata.outputs == (TensorMetadata("score", "FP32", (-1, 1)),)
    assert (client.is_ready(), client.is_ready("ranker"), client.is_ready("absent")) == (True, True, False)
    with pytest.raises(freshrank_client.NotFoundError, match="absent"):
        client.metadata("absent")


@pytest.mark.parametrize("value", [[1j], [[1], [2, 3]], [None], [2**70], [5000]])
def test_a_bad_input_is_named(client, value):
    with pytest.raises(freshrank_client.InvalidRequestError, match="item_id"):
        client.predict("ranker", {"item_id": value})


def test_waiting_for_a_version_returns_it_or_says_what_was_seen(client):
    assert client.wait_for_version("ranker", 1) == 1
    with pytest.raises(TimeoutError, match=r"version 2 in 0\.5 s: it serves version 1"):
        client.wait_for_version("ranker", 2, timeout_s=0.5)


def test_threads_share_a_client_and_bad_requests_harm_no_others(client):
    def ask(number):
        ids = [number % 100] * (1 + number % 7)
        if number % 8:
            return np.allclose(client.predict("ranker", {"item_id": ids})["score"], models.scores(ids))
        with pytest.raises(freshrank_client.InvalidRequestError):
            client.predict("ranker", {"item_id": [*ids, 100]})
        return True

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(ask, range(400)))


def test_a_closed_port_is_unavailable_and_a_silent_one_times_out():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        target = f"127.0.0.1:{ours.getsockname()[1]}"
        with Client(target) as client:
            assert not client.is_ready()
            with pytest.raises(freshrank_client.UnavailableError):
                client.predict("ranker", {"item_id": [1]})
        ours.listen()
        with Client(target, timeout_s=0.2) as client, pytest.raises(freshrank_client.DeadlineExceededError):
            client.predict("ranker", {"item_id": [1]})
