"""The unmodified tritonclient, on both ports."""

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from freshrank import __version__
from tests.api import models
from tests.api.calls import channel


@pytest.fixture(params=["grpc", "http"])
def triton(request, server):
    module = getattr(tritonclient, request.param)
    with module.InferenceServerClient(getattr(server, request.param)) as connected:
        yield module, connected


def inputs_for(module, arrays, **options):
    described = {
        name: module.InferInput(name, a.shape, module.np_to_triton_dtype(a.dtype)) for name, a in arrays.items()
    }
    return [described[name].set_data_from_numpy(array, **options) for name, array in arrays.items()]


def test_health_and_metadata(triton):
    module, connected = triton
    options = {"as_json": True} if module is tritonclient.grpc else {}
    assert connected.is_server_live()
    assert connected.is_server_ready()
    assert connected.is_model_ready("ranker")
    assert connected.is_model_ready("ranker", "1")
    assert not connected.is_model_ready("ranker", "2")
    assert not connected.is_model_ready("absent")
    assert connected.get_server_metadata(**options)["version"] == __version__
    metadata = connected.get_model_metadata("ranker", **options)
    assert (metadata["name"], metadata["versions"]) == ("ranker", ["1"])
    assert [(one["name"], one["datatype"], *map(int, one["shape"])) for one in metadata["inputs"]] == [
        ("item_id", "INT64", -1)
    ]


def test_every_datatype_comes_back_as_it_was_sent(triton):
    module, connected = triton
    arrays = models.every_type_inputs()
    result = connected.infer("types", inputs_for(module, arrays))
    for name, array in arrays.items():
        np.testing.assert_array_equal(result.as_numpy(f"{name}_out"), array, strict=True)


def test_every_datatype_comes_back_through_json_beside_binary_tensors(server):
    module, arrays = tritonclient.http, models.every_type_inputs()
    half = {"FP16": arrays.pop("FP16")}  # tritonclient sends this one only as binary
    inputs = inputs_for(module, half) + inputs_for(module, arrays, binary_data=False)
    outputs = [module.InferRequestedOutput(f"{name}_out", binary_data=name == "INT8") for name in half | arrays]
    with module.InferenceServerClient(server.http) as connected:
        result = connected.infer("types", inputs, outputs=outputs, request_id="mine")
    assert result.get_response()["id"] == "mine"
    assert ["data" not in output for output in result.get_response()["outputs"]].count(True) == 1
    arrays["BYTES"] = np.vectorize(bytes.decode, otypes=[object])(arrays["BYTES"])
    for name, array in (half | arrays).items():
        np.testing.assert_array_equal(result.as_numpy(f"{name}_out"), array, strict=True)


def test_json_may_hold_bare_nan_and_infinities(server):
    arrays = models.every_type_inputs() | {
        "FP32": np.array([[np.nan, np.inf], [-np.inf, 1]], np.float32),
        "BYTES": np.array([[b"NaN", b'"-Infinity'], [b"[NaN]", b"\\"]], object),
    }
    del arrays["FP16"]
    with tritonclient.http.InferenceServerClient(server.http) as connected:
        result = connected.infer("typed", inputs_for(tritonclient.http, arrays, binary_data=False))
    for name in ("FP32", "BYTES"):
        np.testing.assert_array_equal(result.as_numpy(f"{name}_out"), arrays[name], strict=True)


def test_load_and_unload_are_off_unless_asked_for(triton):
    _, connected = triton
    for change in (connected.load_model, connected.unload_model):
        with pytest.raises(InferenceServerException, match="--model-control-mode explicit"):
            change("ranker")


def test_typed_contents_give_raw_outputs(server):
    fields = {"BOOL": "bool", "INT64": "int64", "UINT64": "uint64", "FP32": "fp32", "FP64": "fp64", "BYTES": "bytes"}
    arrays = models.every_type_inputs()
    del arrays["FP16"]
    request = service_pb2.ModelInferRequest(model_name="typed", id="mine")
    for name, array in arrays.items():
        field = fields.get(name, "uint" if name.startswith("U") else "int")
        request.inputs.add(
            name=name, datatype=name, shape=[2, 2], contents={f"{field}_contents": array.ravel().tolist()}
        )
    with channel(server) as opened:
        reply = service_pb2_grpc.GRPCInferenceServiceStub(opened).ModelInfer(request, timeout=60)
    assert (reply.model_name, reply.model_version, reply.id) == ("typed", "1", "mine")
    for name, array in arrays.items():
        np.testing.assert_array_equal(tritonclient.grpc.InferResult(reply).as_numpy(f"{name}_out"), array, strict=True)


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression(triton, algorithm):
    module, connected = triton
    names = ["compression"] if module is tritonclient.grpc else ["request_compression", "response_compression"]
    x = np.ones((16, models.WIDTH), np.float32)
    result = connected.infer("wide", inputs_for(module, {"x": x}), **{f"{name}_algorithm": algorithm for name in names})
    np.testing.assert_array_equal(result.as_numpy("x_out"), x)


def test_a_refusal_names_the_input(triton):
    module, connected = triton
    with pytest.raises(InferenceServerException, match="item_id") as caught:
        connected.infer("ranker", inputs_for(module, {"item_id": np.array([5000])}))
    assert caught.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")


def test_configuration_statistics_and_the_index(triton):
    module, connected = triton
    options = {"as_json": True} if module is tritonclient.grpc else {}
    config = connected.get_model_config("types", **options)
    config = config.get("config", config)
    ports = {port["name"]: (port["data_type"], list(map(int, port["dims"]))) for port in config["input"]}
    assert (ports["BYTES"], ports["FP16"]) == (("TYPE_STRING", [-1, 2]), ("TYPE_FP16", [-1, 2]))
    assert (config["name"], config.get("max_batch_size", 0), len(config["output"])) == ("types", 0, len(ports))

    def totals():
        (model,) = connected.get_inference_statistics("ranker", "1", **options)["model_stats"]
        stages = model["inference_stats"]
        counts = [model.get("inference_count"), model.get("execution_count"), stages["fail"].get("count")]
        return np.array([int(count or 0) for count in (*counts, stages["compute_infer"].get("ns"))])

    before = totals()
    connected.infer("ranker", inputs_for(module, {"item_id": np.array([1, 2])}))
    with pytest.raises(InferenceServerException):
        connected.infer("ranker", inputs_for(module, {"other": np.array([1])}))
    *counts, compute_ns = totals() - before
    assert (counts, compute_ns > 0) == ([2, 1, 1], True)

    index = connected.get_model_repository_index(**options)
    index = index["models"] if options else index
    assert ("ranker", "1", "READY") in [(model["name"], model["version"], model["state"]) for model in index]
    assert len(connected.get_inference_statistics(**options)["model_stats"]) == len(index)
    for ask in (connected.get_model_config, connected.get_inference_statistics):
        with pytest.raises(InferenceServerException, match="Request for unknown model"):
            ask("absent")
