"""The messages of proto/tensorflow/serving.proto, in a private pool so that they import beside TensorFlow's own."""

from importlib.resources import files
from typing import Any, NamedTuple

from google.protobuf import any_pb2, descriptor_pb2, descriptor_pool, message_factory, wrappers_pb2

PACKAGE = "tensorflow.serving"

_POOL = descriptor_pool.DescriptorPool()
_POOL.AddSerializedFile(any_pb2.DESCRIPTOR.serialized_pb)
_POOL.AddSerializedFile(wrappers_pb2.DESCRIPTOR.serialized_pb)
_DESCRIPTORS = files("freshrank.api.tensorflow").joinpath("serving.binpb").read_bytes()
FILE: Any = _POOL.AddSerializedFile(
    descriptor_pb2.FileDescriptorSet.FromString(_DESCRIPTORS).file[0].SerializeToString()
)


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(FILE.message_types_by_name[name])


PredictRequest = _message("PredictRequest")
PredictResponse = _message("PredictResponse")
GetModelMetadataRequest = _message("GetModelMetadataRequest")
GetModelMetadataResponse = _message("GetModelMetadataResponse")
GetModelStatusRequest = _message("GetModelStatusRequest")
GetModelStatusResponse = _message("GetModelStatusResponse")
SignatureDefMap = _message("SignatureDefMap")


class DataType(NamedTuple):
    datatype: str  # ours
    name: str
    field: str  # of a TensorProto


BY_DATATYPE = {
    kind.datatype: kind
    for kind in (
        DataType("FP16", "DT_HALF", "half_val"),
        DataType("FP32", "DT_FLOAT", "float_val"),
        DataType("FP64", "DT_DOUBLE", "double_val"),
        *(DataType(name, f"DT_{name}", "int_val") for name in ("INT8", "INT16", "INT32", "UINT8", "UINT16")),
        *(DataType(name, f"DT_{name}", f"{name.lower()}_val") for name in ("INT64", "UINT32", "UINT64", "BOOL")),
        DataType("BYTES", "DT_STRING", "string_val"),
    )
}
BY_NUMBER: dict[int, DataType] = {
    FILE.enum_types_by_name["DataType"].values_by_name[kind.name].number: kind for kind in BY_DATATYPE.values()
}
