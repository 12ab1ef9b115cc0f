import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from tritonclient.grpc import service_pb2

from freshrank_client import _messages

ROOT = Path(__file__).parents[2]


def run_python(code):
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_the_committed_descriptors_are_those_of_the_proto_files(tmp_path):
    subprocess.run([sys.executable, ROOT / "proto/generate.py", tmp_path / "fresh"], check=True)
    fresh = FileDescriptorSet.FromString((tmp_path / "fresh").read_bytes())
    assert fresh == FileDescriptorSet.FromString(_messages._DESCRIPTORS), "run python proto/generate.py"


def test_every_message_has_the_fields_that_tritonclient_gives_it():
    def fields(message):
        own = {(field.full_name, field.number, field.type, field.is_repeated) for field in message.fields}
        return own.union(*map(fields, message.nested_types))

    ours = _messages.ModelInferRequest.DESCRIPTOR.file.message_types_by_name
    assert len(ours) > 10
    for name, message in ours.items():
        theirs = fields(service_pb2.DESCRIPTOR.pool.FindMessageTypeByName(message.full_name))
        partial = name in ("ModelConfig", "ModelInput", "ModelOutput", "ModelStatistics")
        # The protocol defines a model's properties, which Triton's copy of it leaves out.
        own = {field for field in fields(message) if "modelmetadataresponse.properties" not in field[0].lower()}
        assert own <= theirs if partial else own == theirs


@pytest.mark.parametrize("order", [1, -1])
def test_the_packages_import_beside_tritonclient(order):
    run_python("import " + ", ".join(["freshrank_client, freshrank.api.front_end", "tritonclient.grpc"][::order]))


def test_the_client_needs_nothing_of_the_server():
    run_python(
        "import sys, freshrank_client\n"
        "assert not {'freshrank', 'session_group', 'msgspec', 'pydantic'} & set(sys.modules)"
    )


def test_a_gateway_imports_no_runtime():
    run_python(
        "import sys, freshrank.gateway.__main__\n"
        "assert not {'freshrank.processor.processor', 'numba', 'onnx', 'onnxruntime'} & set(sys.modules)"
    )
