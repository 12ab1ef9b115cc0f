"""Calls a server with TensorFlow Serving's stubs, in their own venv: `tensorflow_caller.py HTTP GRPC DESCRIPTORS`."""

import json
import sys
import urllib.request
from pathlib import Path

import grpc
import numpy as np
import tensorflow as tf
from google.protobuf import descriptor_pb2, json_format
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)

NUMBERS = {"FP16": "f2", "FP32": "f4", "FP64": "f8", "BOOL": "?"} | {
    f"{sign}INT{8 * size}": f"{code}{size}" for sign, code in (("", "i"), ("U", "u")) for size in (1, 2, 4, 8)
}


def check_definitions(path):
    """Each of our fields and datatypes is one of theirs."""

    def find(kind, name):
        pool = predict_pb2.DESCRIPTOR.pool
        try:
            return getattr(pool, f"Find{kind}ByName")(f"tensorflow.serving.{name}")
        except KeyError:
            return getattr(pool, f"Find{kind}ByName")(f"tensorflow.{name}")

    def check(ours, theirs):
        for field in ours.field:
            other = theirs.fields_by_name[field.name]
            assert (field.number, field.type, field.label == 3) == (other.number, other.type, other.is_repeated), field
            if other.message_type:
                assert field.type_name.rpartition(".")[2] == other.message_type.name, field
        for nested in ours.nested_type:
            check(nested, theirs.nested_types_by_name[nested.name])

    (file,) = descriptor_pb2.FileDescriptorSet.FromString(Path(path).read_bytes()).file
    for message in file.message_type:
        check(message, find("MessageType", message.name))
    for value in file.enum_type[0].value:
        assert find("EnumType", "DataType").values_by_name[value.name].number == value.number


def check_predictions(stub):
    arrays = {name: np.array([[0, 1], [100, 100]], dtype) for name, dtype in NUMBERS.items()}
    arrays["BYTES"] = np.array([[b"", b"a"], ["größe".encode()] * 2], object)
    # From an array TensorFlow writes tensor_content, and from too few values the typed field.
    whole = {name: tf.make_tensor_proto(array) for name, array in arrays.items()}
    short = {name: tf.make_tensor_proto(array.ravel()[:3], shape=(2, 2)) for name, array in arrays.items()}
    assert whole["FP32"].tensor_content and short["FP32"].float_val
    for inputs in whole, short:
        reply = stub.Predict(predict_pb2.PredictRequest(model_spec={"name": "types"}, inputs=inputs), 60)
        assert reply.model_spec.version.value == 1
        for name, array in arrays.items():
            np.testing.assert_array_equal(tf.make_ndarray(reply.outputs[f"{name}_out"]), array, strict=True)


def check_descriptions(channel, http):
    def get(path):
        return json.load(urllib.request.urlopen(f"http://{http}/v1/models/ranker{path}"))

    request = get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "ranker"})
    status = model_service_pb2_grpc.ModelServiceStub(channel).GetModelStatus(request, 60)
    (version,) = status.model_version_status
    assert (version.version, version.state, version.status.error_code) == (1, version.AVAILABLE, 0)
    assert json_format.ParseDict(get(""), type(status)(), ignore_unknown_fields=True) == status

    request = get_model_metadata_pb2.GetModelMetadataRequest(
        model_spec={"name": "ranker"}, metadata_field=["signature_def"]
    )
    reply = prediction_service_pb2_grpc.PredictionServiceStub(channel).GetModelMetadata(request, 60)
    signatures = get_model_metadata_pb2.SignatureDefMap()
    assert reply.metadata["signature_def"].Unpack(signatures)
    score = signatures.signature_def["serving_default"].outputs["score"]
    assert (tf.as_dtype(score.dtype), tf.TensorShape(score.tensor_shape).as_list()) == (tf.float32, [None, 1])
    assert json_format.ParseDict(get("/metadata")["metadata"]["signature_def"], type(signatures)()) == signatures


if __name__ == "__main__":
    check_definitions(sys.argv[3])
    with grpc.insecure_channel(sys.argv[2]) as opened:
        check_predictions(prediction_service_pb2_grpc.PredictionServiceStub(opened))
        check_descriptions(opened, sys.argv[1])
