"""The CUDA backend over host memory and, where there is a GPU, on the GPU."""

import ctypes
import logging

import numpy as np
import pytest

from freshrank import EmbeddedProcessor
from session_group.backends.cuda import kernels
from session_group.backends.select import open_backend, why_no_gpu
from session_group.delta import Delta, Rows
from session_group.errors import CapacityError, DeviceError, UnavailableError
from tests.session_group.backends.traffic import assert_versions, traffic
from tests.session_group.execution import test_length_padding as padding
from tests.session_group.items import shops
from tests.session_group.planning import test_independence as lists
from tests.support.calls import call, send
from tests.support.host_device import Machine
from tests.support.models import assert_close, echo, ranker, ranking_request, reference, save, weights_of, with_weights

USER = ("user_id", "history")
LENGTH = 4  # of the generated requests' histories, which are the ones captured


@pytest.fixture(params=["host", "gpu"])
def on_device(request, serve):
    if request.param == "host":
        return lambda model, **choices: serve(model, Machine(), **choices)
    if reason := why_no_gpu():
        pytest.skip(f"no GPU: {reason}")
    return lambda model, **choices: serve(model, **{"backend": "cuda", "max_batch_rows": 64} | choices)


def test_nothing_is_built_or_captured_after_ready_and_an_oversize_request_is_split(serve):
    group = serve(ranker(), machine := Machine(), shared_inputs=USER)
    ready, replays = (machine.captures, machine.sessions, machine.uncaptured_runs), machine.replays
    for rows in (33, 1, 64, 65):
        request = ranking_request(rows, rows, LENGTH)
        assert_close(call(group.submit, request), reference(ranker(), request))
    assert (machine.captures, machine.sessions, machine.uncaptured_runs) == ready
    assert machine.replays == replays + 5


def test_every_bucket_and_an_unseen_length_give_the_reference(on_device):
    group = on_device(ranker(), shared_inputs=USER)
    assert group.sessions[0].device == "cuda:0"
    for rows, length in ((1, LENGTH), (9, LENGTH), (64, LENGTH), (200, LENGTH), (5, 11), (5, 0)):
        request = ranking_request(rows, rows, length)
        for users in (1, rows):
            request["user_id"] = np.arange(users) % 50
            assert_close(call(group.submit, request), reference(ranker(), request), 1e-3)


def test_padded_lengths_give_the_unpadded_reference(on_device):
    group = on_device(padding.attention(), shared_inputs=("hist*",), tf32=False, max_batch_rows=16, **padding.PADDED)
    assert group.sessions[0].device == "cuda:0"
    for length, rows in ((1, 5), (8, 1), (13, 40), (21, 5), (0, 5)):
        request = padding.asked(length, rows)
        assert_close(call(group.submit, request), reference(padding.attention(), request), 1e-4)


@pytest.mark.parametrize("capture", ["fails", "loses the upload"])
def test_a_graph_that_cannot_be_captured_runs_uncaptured(serve, capture):
    group = serve(ranker(), Machine(capture=capture), shared_inputs=USER)
    assert "uncaptured" in group.sessions[0].device
    request = ranking_request(length=LENGTH)
    assert_close(call(group.submit, request), reference(ranker(), request))


def test_a_capture_that_another_thread_spoilt_is_tried_again(serve):
    assert serve(echo(), Machine(capture="fails once")).sessions[0].device == "cuda:0"


def test_captured_graphs_still_answer_after_an_uncaptured_run(on_device):
    group = on_device(ranker(), shared_inputs=USER)
    for length in (LENGTH, 11, LENGTH, 13, LENGTH):
        request = ranking_request(length, 9, length)
        assert_close(call(group.submit, request), reference(ranker(), request), 1e-3)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_the_kernels_compile(architecture):
    pathfinder = pytest.importorskip("cuda.pathfinder", reason="CuPy is not installed; it is in the `test` extra")
    try:
        nvrtc = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)
    except pathfinder.DynamicLibNotFoundError:
        pytest.skip("NVRTC is not installed; it is in the `test` extra")
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), kernels.SOURCE.encode(), b"kernels.cu", 0, None, None) == 0
    failed = nvrtc.nvrtcCompileProgram(program, 1, (ctypes.c_char_p * 1)(f"-arch={architecture}".encode()))

    def fetch(what):
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer := ctypes.create_string_buffer(size.value))
        return buffer

    assert (failed, fetch("ProgramLog").value) == (0, b"")
    assert all(name.encode() in fetch("CUBIN").raw for name in kernels.NAMES)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def test_rows_growth_and_dense_weights_reach_every_gpu_with_no_new_capture(serve):
    group = serve(echo(), machine := Machine(), gpus=(0, 1), sessions=4, selection="round_robin")
    assert sorted(machine.streams) == [0, 0, 0, 1, 1, 1]  # one for each session, and one on each GPU for updates
    captures, size = machine.captures, 70_000
    rows = Rows(np.array([3, size - 1]), np.full((2, 4), 7, np.float32), size)
    group.apply(2, 1, Delta({"table": rows}, {"gain": np.full(4, 5, np.float32)}))
    for _ in group.sessions:
        answer = call(group.submit, {"id": np.array([3, size - 1, 20, 1])})
        assert (answer["rows"][:, 0].tolist(), answer["dense"][0, 0]) == ([7, 7, 0, 4], 5)
    for _ in group.sessions:
        answer = call(group.submit, {"id": np.array([3])}, version=1)
        assert (answer["rows"][0, 0], answer["dense"][0, 0]) == (12, 1)
    assert machine.captures == captures


def test_callers_get_their_versions_answers_while_versions_load_and_capture(on_device):
    models = {1: ranker(1), 2: with_weights(ranker(1), **weights_of(ranker(2)))}
    group = on_device(models[1], shared_inputs=USER, sessions=2, max_queue_s=30)
    requests = [ranking_request(seed, rows, LENGTH) for seed, rows in enumerate((1, 9, 40, 70))]
    with traffic(group, requests) as answers:
        group.apply(2, 1, Delta(weights={n: w for n, w in weights_of(models[2]).items() if w.dtype.kind == "f"}))
        before = len(answers)
        other = on_device(ranker(3), shared_inputs=USER)
        assert len(answers) > before
    assert_versions(answers, requests, models, 1e-3)
    assert {answer.version for _, answer in answers} == {1, 2}
    assert other.sessions[0].device == "cuda:0"
    assert_close(call(other.submit, requests[2]), reference(ranker(3), requests[2]), 1e-3)


@pytest.mark.parametrize("precision", ["fp32", pytest.param("fp16", marks=pytest.mark.full), "int8"])
def test_tables_on_the_gpu_and_on_the_host_give_the_cpus_answers(on_device, serve, precision):
    request = ranking_request(candidates=9, length=LENGTH)
    wanted = call(serve(ranker(), table_precision=precision).submit, request)
    for tiers, hot in (({}, 0), ({"user": "ram"}, 0), ({"*": "ram"}, 0), ({"item": "ram"}, 2**12)):
        group = on_device(ranker(), table_tiers=tiers, table_precision=precision, hot_rows_bytes=hot, max_batch_rows=16)
        for _ in range(3):
            assert_close(call(group.submit, request), wanted, 1e-3)


@pytest.mark.parametrize("model", ["joint", "towers"])
@pytest.mark.parametrize("where", ["host", "gpu"])
def test_the_item_store_and_the_catalogue_give_the_reference(tmp_path, where, model):
    if where == "gpu" and (reason := why_no_gpu()):
        pytest.skip(f"no GPU: {reason}")
    planned = shops.plan_for(
        shops.joint() if model == "joint" else shops.two_towers(), tmp_path, shared_inputs=USER[:1]
    )
    backend, keys = Machine().backend if where == "host" else open_backend, list(range(1000, 1040))
    choices = {"backend": "cuda", "max_batch_rows": 16, "tf32": False, "table_tiers": {"genres": "ram"}}
    with shops.Shop(planned, make_backend=backend, **choices) as shop:

        def misses(keys, **sent):
            before = shop.group.item_counts().misses
            assert_close(shop.by_id(3, keys, **sent).result(), shop.expected(3, keys, **sent), 1e-4)
            return shop.group.item_counts().misses - before

        assert shop.group.sessions[0].device == "cuda:0"
        assert [misses(keys[:9]), misses(keys), misses(keys)] == [9, 31, 0]
        assert misses(keys, price=np.ones((40, 1), np.float32)) == 0
        shop.train(rows={"genres": [1]}, weights=["first.weight"])
        assert misses(keys) == 40
        for user in (3, 4, 5):
            shop.assert_best(shop.recommend(user, 5).result(), user, keys, 5, tolerance=1e-4)


@pytest.mark.parametrize("rule", [lists.running_count, lists.list_size, lists.attention, lists.blocked_item])
def test_a_list_level_model_gets_each_list_alone_and_unpadded(on_device, rule):
    group = on_device(model := lists.listwise(rule), tf32=False, table_tiers={"items": "ram"}, max_queue_s=30)
    answers = [send(group.submit, request) for request in lists.lists()]
    for request, answer in zip(lists.lists(), answers, strict=True):
        assert_close(answer.result(), reference(model, request), 1e-4)


def test_a_full_gpu_refuses_the_delta_and_the_old_version_serves(serve):
    group = serve(echo(), machine := Machine())
    machine.free_bytes = 1000
    with pytest.raises(CapacityError, match="bytes are needed, and 1000 are free"):
        group.apply(2, 1, Delta({"table": Rows(np.array([3]), np.ones((1, 4), np.float32), 16)}))
    assert call(group.submit, {"id": np.array([3])})["rows"][0, 0] == 12


def test_a_lost_gpu_turns_liveness_false(serve):
    group = serve(echo(), machine := Machine())
    machine.lost = True
    with pytest.raises(UnavailableError, match="fallen off the bus"):
        call(group.submit, {"id": np.array([3])})
    assert "lost its device" in group.why_not_live()


def test_asking_for_a_gpu_that_is_not_there_is_an_error(serve):
    if not why_no_gpu():
        pytest.skip("this machine has a GPU")
    with pytest.raises(DeviceError, match="`gpu` extra"):
        serve(echo(), backend="cuda")


def test_left_to_choose_it_says_which_device_it_took_and_why(tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("FRESHRANK_CACHE_DIR", str(tmp_path / "cache"))
    with caplog.at_level(logging.INFO), EmbeddedProcessor(save(echo(), tmp_path / "echo.onnx")):
        assert (f", on cpu ({why_no_gpu()})" if why_no_gpu() else ", on cuda") in caplog.text
