"""A Triton repository, served as it is to tritonclient."""

import numpy as np
import onnx
import pytest
import tritonclient.grpc
import tritonclient.http
from onnx import TensorProto
from tritonclient.utils import InferenceServerException

from freshrank import Publisher
from tests.api import models
from tests.api import test_tensorflow_serving as tensorflow
from tests.api.calls import (
    STREAM_METHOD,
    TIMEOUT_S,
    TRANSPORTS,
    Scrape,
    channel,
    get,
    infer,
    infer_message,
    post,
    read_streamed,
    request,
)
from tests.api.test_tritonclient import inputs_for

CONFIGS = {
    "ranker": """
        max_batch_size: 256
        input { name: "item_id" data_type: TYPE_INT64 dims: [1] reshape { shape: [] } }
        output { name: "score" data_type: TYPE_FP32 dims: [1] }
        instance_group { count: 2 kind: KIND_CPU }
        dynamic_batching { preferred_batch_size: 64 default_queue_policy { default_timeout_microseconds: 1 } }""",
    "grid": """
        max_batch_size: 8
        input [{ name: "x" dims: [6] reshape { shape: [2, 3] } }, { name: "id" dims: [1] }, { name: "more" dims: [1] }]
        output { name: "x_out" dims: [3, 2] reshape { shape: [2, 3] } }
        output { name: "id_out" dims: [1] }""",
    "classes": 'max_batch_size: 8 output { name: "x_out" dims: [3] label_filename: "labels.txt" }',
    "whole": 'max_batch_size: 0 input { name: "x" dims: [-1, 3] } output { name: "x_out" dims: [-1, 3] }',
}
X = np.array([[0.5, 2, 1], [3, -1, 0.25]], np.float32)


@pytest.fixture(scope="module", params=[1, pytest.param(0, marks=pytest.mark.full)], ids=["gateway", "direct"])
def served(request, start, tmp_path_factory):
    root, three = tmp_path_factory.mktemp("triton"), models.echo(x=(TensorProto.FLOAT, 3))
    (export := root / "ranker/1/model.onnx").mkdir(parents=True)
    onnx.save(models.ranker(), export / "model.onnx", save_as_external_data=True, location="weights.bin")
    grid = models.echo(x=(TensorProto.FLOAT, 2, 3), id=(TensorProto.INT64,), more=(TensorProto.INT64,))
    models.write_repository(root, grid=grid, classes=three, whole=three, bare=models.ranker(), spare=three)
    for name, text in CONFIGS.items():
        (root / name / "config.pbtxt").write_text(text)
    (root / "classes/labels.txt").write_text("skip\r\nclick\r\n")
    with Publisher(root / "bare") as publisher:
        publisher.update(rows={"items": ([0], np.ones((1, 4), np.float32))})
    flags = ["--model-control-mode=explicit", *(f"--load-model={name}" for name in (*CONFIGS, "bare"))]
    flags += ["--strict-readiness", "--triton-metrics", "--triton-compatible", f"--gateways={request.param}"]
    with start(root, *flags) as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture(params=["grpc", "http"])
def triton(request, served):
    module = getattr(tritonclient, request.param)
    with module.InferenceServerClient(getattr(served, request.param)) as connected:
        yield module, connected, {"as_json": True} if request.param == "grpc" else {}


def test_settings_are_taken_and_differences_are_logged(served):
    assert next(len(model.sessions) for model in served.status() if model.name == "ranker") == 2
    assert "ignored dynamic_batching.preferred_batch_size" in served.log()
    assert 'output "more_out" is not in config.pbtxt' in served.log()


def test_tensors_have_the_shapes_that_the_file_gives_them(served):
    x = np.arange(12, dtype=np.float32)
    for transport, shape in zip(TRANSPORTS, [(2, 6), (2, 6), (2, 2, 3)], strict=True):
        outputs = infer(served, transport, "grid", {"x": x.reshape(shape), "id": [[7], [8]], "more": [1, 2]}).outputs
        assert {name: array.tolist() for name, array in outputs.items()} == {
            "x_out": x.reshape(2, 3, 2).tolist(),
            "id_out": [[7], [8]],
            "more_out": [1, 2],
        }
    metadata = get(served.http, "/v2/models/grid").json()
    assert [port["shape"] for port in metadata["inputs"]] == [[-1, 6], [-1, 1], [-1, 1]]


def test_tensorflow_servings_callers_see_the_same_shapes(served):
    x = np.arange(12).reshape(2, 6).tolist()
    rows = [{"x": row, "id": [7], "more": 1} for row in x]
    wanted = [{"x_out": np.reshape(row, (3, 2)).tolist(), "id_out": [7], "more_out": 1} for row in x]
    assert tensorflow.answer(served, "/grid:predict", {"instances": rows}) == {"predictions": wanted}
    reply = tensorflow.predict(served, "ranker", {"item_id": tensorflow.tensor("DT_INT64", 2, 1, int64_val=[3, 4])})
    np.testing.assert_allclose(reply.outputs["score"].float_val, models.scores([3, 4]).ravel(), rtol=1e-6)
    signatures = tensorflow.answer(served, "/grid/metadata")["metadata"]["signature_def"]["signature_def"]
    assert [axis["size"] for axis in signatures["serving_default"]["inputs"]["x"]["tensor_shape"]["dim"]] == ["-1", "6"]
    assert tensorflow.answer(served, "")["models"] == sorted([*CONFIGS, "bare"])


def test_the_configuration_has_the_batch_size_and_dims_to_match(triton):
    _, connected, options = triton

    def described(model):
        config = connected.get_model_config(model, **options)
        config = config.get("config", config)
        return config.get("max_batch_size", 0), [list(map(int, port["dims"])) for port in config["input"]]

    assert described("grid") == (8, [[6], [1], [1]])
    assert described("whole") == (0, [[-1, 3]])
    assert described("bare") == (1024, [[1]])


def test_a_request_over_the_batch_size_is_answered_and_a_model_without_one_is_not_batched(served):
    x = np.tile(X, (5, 1))
    np.testing.assert_array_equal(infer(served, "grpc", "classes", {"x": x}).outputs["x_out"], x)
    (line,) = [line for line in served.log().splitlines() if 'model "whole" is built' in line]
    assert "unbatched" in line


def test_classification(triton):
    module, connected, _ = triton

    def classes(model, count, x=X, **more):
        outputs = [module.InferRequestedOutput("x_out", class_count=count)]
        return connected.infer(model, inputs_for(module, {"x": x}), outputs=outputs, **more).as_numpy("x_out").tolist()

    assert classes("classes", 2) == [[b"2.000000:1:click", b"1.000000:2"], [b"3.000000:0:skip", b"0.250000:2"]]
    assert np.shape(classes("classes", 9)) == (2, 3)
    assert classes("whole", 2) == [b"3.000000:3", b"2.000000:1"]
    with pytest.raises(InferenceServerException, match="cannot go with classification"):
        classes("classes", 1, parameters={"top_k": 1})
    with pytest.raises(InferenceServerException, match="the limit is 16384"):
        classes("whole", 20_000, np.ones((7000, 3), np.float32))


def test_a_body_may_be_the_bytes_of_the_only_input(served):
    def send(model, data):
        return post(served, model, data, {"Inference-Header-Content-Length": "0"})

    for model, x in (("classes", X[:1]), ("whole", X)):
        reply = send(model, x.tobytes())
        length = int(reply.headers["inference-header-content-length"])
        result = tritonclient.http.InferResult.from_response_body(reply.body, header_length=length)
        np.testing.assert_array_equal(result.as_numpy("x_out"), x, strict=True)
    assert "takes 12 bytes, not 24" in send("classes", X.tobytes()).json()["error"]
    assert "but it has 3" in send("grid", X.tobytes()).json()["error"]


def test_statistics_and_metrics_count_rows_batches_and_failures(served, triton):
    module, connected, options = triton
    labels = {"model": "bare", "version": "1"}  # which the delta, version 2, follows

    def totals():
        (one,) = connected.get_inference_statistics("bare", **options)["model_stats"]
        counts = [one.get("inference_count"), one.get("execution_count")]
        counts += [one["inference_stats"][name].get("count") for name in ("success", "fail")]
        counts.append(
            sum(int(b["compute_infer"]["count"]) for b in one.get("batch_stats", ()) if b["batch_size"] in (5, "5"))
        )
        counts, scrape = [int(count or 0) for count in counts], Scrape(served)
        names = ("count", "exec_count", "request_success", "request_failure")
        assert (one["version"], [scrape.total(f"nv_inference_{name}", **labels) for name in names]) == ("2", counts[:4])
        return np.array(counts)

    before = totals()
    for ids, version in (([1, 2, 3, 4, 5], "1"), ([1, 2, 3], "")):
        connected.infer("bare", inputs_for(module, {"item_id": np.array(ids)[:, None]}), version)
    with pytest.raises(InferenceServerException):
        connected.infer("bare", inputs_for(module, {"item_id": np.array([[5000]])}))
    assert (totals() - before).tolist() == [8, 2, 2, 1, 1]
    scrape = Scrape(served)
    assert scrape.total("nv_inference_request_duration_us", **labels) > 0
    assert scrape.total("nv_inference_pending_request_count", **labels) == 0


def test_load_and_unload(triton):
    module, connected, options = triton

    def indexed():
        index = connected.get_model_repository_index(**options)
        return next(
            (m.get("state"), m.get("reason", ""))
            for m in (index["models"] if options else index)
            if m["name"] == "spare"
        )

    assert not connected.is_model_ready("spare")
    connected.load_model("spare")
    np.testing.assert_array_equal(connected.infer("spare", inputs_for(module, {"x": X})).as_numpy("x_out"), X)
    assert indexed() == ("READY", "")
    connected.unload_model("spare", unload_dependents=True)
    assert (indexed(), connected.is_server_ready()) == (("UNAVAILABLE", "unloaded"), True)
    with pytest.raises(InferenceServerException, match="Request for unknown model"):
        connected.infer("spare", inputs_for(module, {"x": X}))
    with pytest.raises(InferenceServerException, match="has no ONNX model of that name"):
        connected.load_model("absent")
    for more in ({"config": "{}"}, {"config": "{}", "files": {"file:1/model.onnx": b"bytes"}}):
        with pytest.raises(InferenceServerException, match="come only from the repository"):
            connected.load_model("spare", **more)


def test_a_page_from_elsewhere_cannot_unload(served):
    reply = request(served.http, "POST", "/v2/repository/models/grid/unload", headers={"Origin": "http://example.test"})
    assert reply.status == 403


def test_no_timeout_makes_an_idle_server_refuse(served):
    for transport in TRANSPORTS:
        outcome = infer(served, transport, "ranker", {"item_id": [[3], [4]]}, timeout=1)
        np.testing.assert_allclose(outcome.outputs["score"], models.scores([3, 4]), rtol=1e-6)


def test_stream_replies_keep_their_order_even_with_ids(served):
    late = infer_message("bare", {"item_id": [1]}, "late", min_version=3)  # waits for that version, and then fails
    requests = [late, infer_message("bare", {"item_id": [1]}, "quick")]
    with channel(served) as opened:
        replies = opened.stream_stream(STREAM_METHOD)(iter(requests), TIMEOUT_S)
        assert [read_streamed(reply).id for reply in replies] == ["late", "quick"]
