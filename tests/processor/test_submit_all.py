"""The calls of one frame are queued together, and each ends as it would have alone."""

import asyncio
import math
import time

import numpy as np
import pyarrow.parquet
import pytest

from freshrank import Publisher
from freshrank.processor.dispatcher import Dispatcher
from freshrank.service.interface import Answer, Call
from freshrank.service.top_k import TopK
from freshrank.telemetry.metrics import Metrics
from session_group.scheduling.batcher import Batcher
from session_group.tensors import pack
from tests.support.models import echo


def call(ticket, ids, model="m", version=None, outputs=(), name="id", **fields):
    layout, data = pack({name: np.array(ids)})
    return Call(model, version, outputs, layout.key, data, 0, time.monotonic(), ticket=ticket, **fields)


def outcomes_of(served, calls, output=0):
    """By ticket, the first column of one output, or the kind of error.

    Each call's data is a view that is overwritten as soon as it may be, as in a gateway's memory.
    """
    blocks = {one.ticket: bytearray(one.data) for one in calls}
    for one in calls:
        one.data, one.span = memoryview(blocks[one.ticket]), (0, len(one.data))

    def deliver(batch):
        for one, _, outcome in batch:
            blocks[one.ticket][:] = b"\xff" * len(one.data)
            outcomes.put_nowait((one, outcome))

    async def run():
        dispatcher = Dispatcher(served.processor, Metrics(served.processor))
        _, ended = dispatcher.submit_all(calls, dispatcher.sink(deliver), None)
        return ended + [await asyncio.wait_for(outcomes.get(), 60) for _ in range(len(calls) - len(ended))]

    def column(tensor):
        return tensor.array().reshape(tensor.shape[0], -1)[:, 0].tolist()

    outcomes = asyncio.Queue()
    return {
        one.ticket: column(outcome.results[output]) if isinstance(outcome, Answer) else outcome.kind
        for one, outcome in asyncio.run(run())
    }


@pytest.fixture
def together(monkeypatch):
    """The sizes of the lists that were queued at once."""
    sizes, put_all = [], Batcher.put_all
    monkeypatch.setattr(Batcher, "put_all", lambda self, many: put_all(self, many) and not sizes.append(len(many)))
    return sizes


def test_usual_and_other_calls_in_one_frame(publisher, folder, serve, together):
    served = serve(folder, "sessions=1")
    served.reach(publisher.update({"table": (np.array([3]), np.full((1, 4), 7, np.float32))}))
    calls = [
        call(1, [3, 1]),
        call(2, [3], version=1),
        call(3, [3], name="other"),
        call(4, [2], outputs=("dense", "rows")),
        call(5, [3], outputs=("nothing",)),
        call(6, [3], model="none"),
        call(7, [3], priority=1),
        call(8, [3], min_version=2),
        call(9, [999]),
        call(10, np.array([2], np.int32)),
        call(11, [3], min_version=3),
        call(12, [3], model="none", min_version=1),
        call(13, [3], top=TopK(1, candidates="id")),
    ]
    wanted = [[7, 4], [12], "invalid", [1], "invalid", "not_found", [7], [7], "invalid", [8]]
    wanted += ["unavailable", "not_found", "invalid"]
    assert outcomes_of(served, calls) == dict(enumerate(wanted, 1))
    assert together == [5]


@pytest.mark.parametrize(
    ("settings", "weights", "blended"),
    [((), (), False), ((), (("rows[0]", 2.0),), True), (("top_k_weights={'rows[0]': 2}",), (), True)],
)
def test_top_k_is_queued_with_the_others_unless_it_blends(
    publisher, folder, serve, together, settings, weights, blended
):
    calls = [call(ticket, [ticket], outputs=("rows",), top=TopK(1, weights=weights)) for ticket in (1, 2)]
    got = outcomes_of(serve(folder, "sessions=1", *settings), calls, output=-1)
    assert (got, together) == (({1: [8], 2: [16]}, []) if blended else ({1: [4], 2: [8]}, [2]))


def test_a_call_that_is_too_late_is_refused_alone_and_leaves_no_pin(publisher, folder, serve, together):
    served = serve(folder, "sessions=1")
    calls = [call(ticket, [ticket], deadline=0 if ticket == 2 else math.inf) for ticket in (1, 2, 3)]
    assert outcomes_of(served, calls) == {1: [4], 2: "unavailable", 3: [12]}
    assert not served.processor.find("m")._versions.newest.version.pins
    assert (outcomes_of(served, [call(1, [1]), call(2, [2])]), together) == ({1: [4], 2: [8]}, [2])


def test_string_keys_and_a_request_in_pieces_are_read_from_the_view(folder, export, serve, together):
    with Publisher(folder) as publisher:
        publisher.publish(export(echo(2)), keys={"id": ["a", "b"]})
    served = serve(folder, "sessions=1", "max_batch_rows=2")
    calls = [call(1, ["b", "a", "b"]), call(2, ["a"]), call(3, ["c"])]
    assert (outcomes_of(served, calls), together) == ({1: [4, 0, 4], 2: [0], 3: "invalid"}, [3])


def test_the_prediction_log_keeps_a_copy(publisher, folder, serving, tmp_path, together):
    with serving(folder, "sessions=1", f"prediction_log={tmp_path}/log") as served:
        outcomes_of(served, [call(1, [3, 1]), call(2, [2], version=1), call(3, [5])])
    logged = [row for file in tmp_path.glob("log/**/*.parquet") for row in pyarrow.parquet.read_table(file)["id"]]
    assert (sorted(row.as_py() for row in logged), together) == ([[2], [3, 1], [5]], [2])
