"""The CUDA backend on the stand-in: what it asks of a device, and what it does when that fails."""

import gc
import itertools

import numpy as np
import pytest
from onnx import TensorProto

from session_group.backends.cuda import executor
from session_group.backends.cuda.gpu_session import GpuSession, run_error
from session_group.delta import Delta, Rows
from session_group.errors import CapacityError, DeviceError, TooLargeError, UnavailableError
from session_group.execution.catalogue import ranking
from session_group.tables.remote.hot_rows import HotRows
from tests.session_group.backends.traffic import assert_versions, traffic
from tests.session_group.items import shops
from tests.support.calls import call, send, until
from tests.support.host_device import Machine
from tests.support.models import (
    Net,
    assert_close,
    echo,
    ranker,
    ranking_request,
    reference,
    weights_of,
    with_weights,
)

USER, LENGTH = ("user_id", "history"), 4
THREE = {"id": np.array([3])}


def allocations(machine):
    return [machine.calls[name] for name in ("allocate", "pinned", "free", "open_session", "capture")]


def gain(value):
    return {"gain": np.full(4, value, np.float32)}


@pytest.mark.parametrize(
    "tiers", [{"item": "ram"}, *(pytest.param(t, marks=pytest.mark.full) for t in ({}, {"*": "disk"}))]
)
def test_traffic_meets_deltas_growth_a_rollback_and_a_reload_on_two_gpus(serve, tmp_path, tiers):
    machine, random, models = Machine(), np.random.default_rng(0), {1: ranker()}
    choices = {"gpus": (0, 1), "sessions": 4, "selection": "round_robin", "max_batch_rows": 16, "max_queue_s": 30}
    choices |= {"table_tiers": tiers, "state_dir": tmp_path, "hot_rows_bytes": 2**11, "shared_inputs": USER}
    group = serve(models[1], machine, **choices)
    requests = [ranking_request(rows, rows, length) for rows, length in ((1, LENGTH), (9, LENGTH), (40, 7))]
    with traffic(group, requests) as answers:
        for number, parent in ((2, 1), (3, 2), (4, 3), (5, 3), (6, 5), (7, 6)):
            weights = weights_of(models[parent])
            size = 70_000 if number == 6 else len(weights["item"])
            table = np.pad(weights["item"], ((0, size - len(weights["item"])), (0, 0)))
            ids = np.unique([*random.integers(80, size=40), size - 1])
            table[ids], bias = random.standard_normal((len(ids), 8)), {"head.bias": weights["head.bias"] + number}
            models[number] = with_weights(models[parent], item=table, **bias)
            group.apply(number, parent, Delta({"item": Rows(ids, table[ids], size)}, bias))
            group.retain((parent, number))
            until(lambda number=number: sum(answer.version == number for _, answer in answers) >= 8)

        def wait_for_an_answer(name, gpu):
            if name == "bound run" and getattr(machine.capturing, "stream", None):
                count = len(answers)
                until(lambda: len(answers) > count)

        machine.before = wait_for_an_answer
        reloaded = serve(models[7], machine, **choices | {"sessions": 2, "max_batch_rows": 8})
    assert_versions(answers, requests, models)
    grown = requests[1] | {"item_id": np.arange(69_991, 70_000)}
    for one in (group, reloaded):
        assert {session.device for session in one.sessions} == {"cuda:0", "cuda:1"}
        for _ in one.sessions:
            assert_close(call(one.submit, grown), reference(models[7], grown))


def test_hot_rows_are_not_copied_again_and_a_scan_does_not_displace_them(serve):
    group = serve(echo(4096), machine := Machine(), table_tiers={"*": "ram"}, hot_rows_bytes=2**12, max_batch_rows=32)

    def uploads(ids):
        before = machine.calls["upload"]
        assert call(group.submit, {"id": ids})["rows"][:, 0].tolist() == (4 * ids).tolist()
        return machine.calls["upload"] - before

    hot = np.arange(100, 116)
    assert uploads(hot)
    assert [uploads(hot) for _ in range(8)][-1] == 0
    for start in range(1000, 2000, 32):
        uploads(np.arange(start, start + 32))
    assert uploads(hot) == 0


def test_the_index_of_narrow_rows_takes_no_more_ram_than_hot_rows_bytes(serve, monkeypatch):
    indexes, make = [], HotRows.without_values
    monkeypatch.setattr(HotRows, "without_values", lambda slots: indexes.append(make(slots)) or indexes[-1])
    serve(echo(4096), Machine(), table_tiers={"*": "ram"}, hot_rows_bytes=2**12, max_batch_rows=8)
    assert 2**11 < sum(index.max_bytes for index in indexes) <= 2**12


@pytest.mark.parametrize("tier", ["ram", "gpu"])
def test_rows_that_the_gpu_gathers_count_towards_max_batch_bytes(serve, tier):
    net = Net()
    rows = net.Gather(net.weight("table", 64, 256), net.input("ids", np.int64, "batch", "length"))
    model = net.model(score=net.ReduceSum(rows, net.constant([1]), keepdims=0))
    group = serve(model, machine := Machine(), table_tiers={"*": tier}, max_batch_bytes=2**20, max_batch_rows=8)
    used = machine.used_bytes()
    with pytest.raises(TooLargeError, match="looks up 4194304 bytes of rows; max_batch_bytes is 1048576"):
        call(group.submit, {"ids": np.zeros((1, 4096), np.int64)})
    assert machine.used_bytes() == used
    in_pieces = {"ids": np.arange(8 * 512).reshape(8, 512) % 61}
    assert_close(call(group.submit, in_pieces), reference(model, in_pieces), 1e-3)


def test_a_catalogue_whose_turns_pass_between_gpus_reads_each_ones_own_rows(tmp_path, monkeypatch):
    planned = shops.plan_for(shops.two_towers(), tmp_path, shared_inputs=USER[:1])
    choices = {"backend": "cuda", "gpus": (0, 1), "selection": "round_robin", "max_batch_rows": 8, "max_queue_s": 30}
    with shops.Shop(planned, make_backend=Machine().backend, **choices) as shop:
        batcher = shop.group._batcher
        monkeypatch.setattr(ranking, "_TURN_S", -1)
        monkeypatch.setattr(batcher, "put_back", lambda request, _: batcher.put(request))  # the other GPU is next
        for user in (3, 4):
            shop.assert_best(shop.recommend(user, 5).result(), user, list(shop.records), 5, tolerance=1e-4)


def test_batches_and_dense_deltas_allocate_and_free_nothing(serve):
    group = serve(echo(), machine := Machine(), table_tiers={"*": "ram"}, max_batch_rows=16)
    for number in range(2, 9):
        if number == 4:
            steady = allocations(machine)
        group.apply(number, number - 1, Delta(weights=gain(number)))
        group.retain(())
        assert call(group.submit, {"id": np.arange(2 * number)})["dense"][0, 0] == number
    assert allocations(machine) == steady


def test_other_lengths_bind_no_weight_again_and_buffers_double(serve, monkeypatch):
    group, bound = serve(ranker(), machine := Machine(), max_batch_rows=8), set()
    bind = GpuSession._bind_inputs
    monkeypatch.setattr(GpuSession, "_bind_inputs", lambda s, b, inputs: (bound.update(inputs), bind(s, b, inputs)))
    before = machine.calls.copy()
    for length in range(20, 80, 2):
        request = ranking_request(length, 8, length)
        assert_close(call(group.submit, request), reference(ranker(), request), 1e-4)
    assert bound
    assert bound.isdisjoint(group.plan.dense.weights)
    assert 1 <= (machine.calls - before)["allocate"] <= 4
    assert machine.calls["free"] == before["free"]


def counting():
    """A length that becomes a number, as in a mean."""
    net = Net()
    x = net.input("x", np.float32, "batch", "length")
    length = net.Cast(net.Shape(x, start=1), to=TensorProto.FLOAT)
    return net.model(score=net.Div(net.ReduceSum(x, net.constant([1])), length))


def test_shape_arithmetic_is_folded_for_each_bucket(serve):
    (machine := Machine()).shapes_on_host = True
    group = serve(counting(), machine, max_batch_rows=16)
    assert group.sessions[0].device == "cuda:0"
    for length, replays in ((LENGTH, 1), (33, 0)):
        before, request = machine.replays, {"x": np.arange(9 * length, dtype=np.float32).reshape(9, length)}
        assert_close(call(group.submit, request), reference(counting(), request))
        assert machine.replays == before + replays


def test_one_bucket_that_fails_is_logged_and_the_others_stay_captured(serve, caplog):
    machine, captures = Machine(), itertools.count()

    def spoil(name, gpu):
        if name == "capture" and next(captures) < executor._CAPTURE_TRIES:
            raise DeviceError("spoilt")

    machine.before = spoil
    group = serve(echo(), machine, max_batch_rows=16)
    assert "partly uncaptured: for 16 rows, spoilt" in caplog.text
    for rows, replays in ((16, 0), (8, 1)):
        before = machine.replays
        assert call(group.submit, {"id": np.arange(rows)})["rows"][-1, 0] == 4 * (rows - 1)
        assert machine.replays == before + replays


def test_a_setting_turns_capture_off(serve):
    group = serve(echo(), machine := Machine(), cuda_graphs=False)
    assert (call(group.submit, THREE)["rows"][0, 0], machine.captures) == (12, 0)


@pytest.mark.parametrize("selection", ["least_busy", "round_robin"])
def test_a_session_that_has_lost_its_gpu_takes_no_more(serve, selection):
    group = serve(echo(), machine := Machine(), gpus=(0, 1), selection=selection, max_batch_rows=8, max_queue_s=30)
    machine.faults[0] = "an illegal memory access"
    blocks = {(gpu, number) for gpu, number in machine.blocks if gpu == 0}

    def failures():
        return [
            error
            for sent in [send(group.submit, {"id": np.arange(8)}) for _ in range(8)]
            if (error := sent.exception(60))
        ]

    assert isinstance(until(failures)[0], UnavailableError)
    failures()
    assert failures() == []
    assert "lost its device" in group.why_not_live()
    group.close()
    gc.collect()
    assert blocks <= set(machine.blocks), "ONNX Runtime aborts if its session is freed on a GPU that has failed"


def test_a_runtime_error_that_cost_the_device_is_a_device_error(serve):
    group = serve(echo(), machine := Machine(), cuda_graphs=False)

    def fail(name, gpu):
        if name == "run":
            machine.faults[gpu] = "an illegal memory access"
            raise run_error(RuntimeError("some kernel's own words"), gpu)

    machine.before = fail
    with pytest.raises(UnavailableError, match="illegal memory access"):
        call(group.submit, THREE)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("CUBLAS failure 13: CUBLAS_STATUS_EXECUTION_FAILED", "FreshrankError"),
        ("CUDA failure 2: out of memory", "CapacityError"),
        ("Concat: non concat axis dimensions must match", "NotOnDeviceError"),
    ],
)
def test_only_the_requests_own_fault_is_blamed_on_it(text, kind):
    assert type(run_error(RuntimeError(text), 0)).__name__ == kind


def refuse_runs(name, gpu):
    if name == "run":
        raise run_error(RuntimeError("Can't reduce on dim with value of 0 if 'keepdims' is false"), gpu)


def test_a_batch_that_the_gpu_refuses_is_answered_on_the_cpu_and_counted(serve, caplog):
    group = serve(ranker(), machine := Machine(), cuda_graphs=False, sessions=1, unknown_ids={"*": "default"})
    machine.before, request = refuse_runs, ranking_request(candidates=5)
    request["item_id"][0] = 0
    for _ in range(2):
        unknown = request | {"item_id": np.array([999, *request["item_id"][1:]])}
        assert_close(call(group.submit, unknown), reference(ranker(), request))
    assert (group.sessions[0].exact_rows, group.unknown_ids()["item_id"]) == (10, 2)
    assert caplog.text.count("run on the CPU, since the GPU does not take them") == 1


def test_the_cpu_answers_for_a_gpu_in_fp32(serve):
    model, request = ranker(width=16, hidden=64), ranking_request()
    group = serve(model, machine := Machine(), cuda_graphs=False, precision="fp16")
    machine.before = refuse_runs
    assert group.plan.lowering.layers
    assert_close(call(group.submit, request), reference(model, request), 1e-6)


def test_a_catalogue_that_the_gpu_refuses_is_never_ranked_from_stale_values(tmp_path):
    planned, machine = shops.plan_for(shops.two_towers(), tmp_path, shared_inputs=("user_id",)), Machine()
    choices = {"backend": "cuda", "sessions": 1, "max_batch_rows": 8, "cuda_graphs": False}
    with shops.Shop(planned, make_backend=machine.backend, **choices) as shop:
        # Which of a request's runs is refused: the first block's items, twice, and then the pass over the store.
        for user, refused in enumerate((1, 1, None, 2, None)):
            run = refused and machine.calls["run"] + refused
            machine.before = lambda name, gpu, run=run: machine.calls["run"] == run and refuse_runs(name, gpu)
            shop.assert_best(shop.recommend(user, 40).result(), user, list(range(1000, 1040)), 40, tolerance=1e-4)
        assert shop.group.sessions[0].exact_rows


def test_whichever_call_of_a_delta_fails_the_old_version_serves_and_nothing_leaks(serve):
    group = serve(echo(), machine := Machine(), gpus=(0, 1), selection="round_robin", max_batch_rows=8)
    delta = Delta({"table": Rows(np.array([3]), np.ones((1, 4), np.float32), 70_000)}, gain(5))
    for failing in itertools.count():
        calls, used = itertools.count(), machine.used_bytes(0)

        def fail(name, gpu, calls=calls, failing=failing):
            if next(calls) == failing:
                raise CapacityError(f"{name} on GPU {gpu}")

        machine.before = fail
        try:
            group.apply(2, 1, delta)
            break
        except CapacityError as error:
            what = str(error)
        machine.before = lambda *_: None
        if failing == 1:
            assert (what, machine.used_bytes(0)) == ("allocate on GPU 1", used)
        for _ in group.sessions:
            answer = call(group.submit, THREE)
            assert (answer["rows"][0, 0], answer["dense"][0, 0]) == (12, 1)
    machine.before = lambda *_: None
    assert failing > 10
    for _ in group.sessions:
        answer = call(group.submit, THREE)
        assert (answer["rows"][0, 0], answer["dense"][0, 0]) == (1, 5)


def test_a_session_gives_its_memory_back_as_it_ends(serve):
    group = serve(echo(4096), machine := Machine(), table_tiers={"*": "ram"}, max_batch_rows=8)
    gc.disable()  # or it could be freed much later, on a thread that is serving or capturing
    try:
        group.close()
        assert machine.used_bytes() == group.newest.dense.size
    finally:
        gc.enable()


def test_a_table_that_the_old_model_crowds_out_is_logged(serve, caplog):
    machine, model = Machine(free_bytes=2**23), echo(2**18)
    assert serve(model, machine, max_batch_rows=8).tables["table"].home.on_gpu
    assert "unload" not in caplog.text
    assert not serve(model, machine, max_batch_rows=8).tables["table"].home.on_gpu
    assert "unload that first" in caplog.text
