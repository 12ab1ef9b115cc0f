"""gRPC's reflection service, by which tools such as grpcurl learn the methods and messages. It needs no token.

The library's own implementation imports grpcio, which the native transport is there to avoid.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, text_format
from google.protobuf.message import DecodeError
from grpc_reflection.v1alpha import reflection_pb2

from freshrank.api.grpc import health
from freshrank.api.grpc.budget import Budget
from freshrank.api.grpc.status import Code
from freshrank.api.grpc.stream import Stream, Turn
from freshrank.api.grpc.transport import Transport
from freshrank_client import _messages as messages

# The two versions differ only in name.
SERVICES = ("grpc.reflection.v1.ServerReflection", "grpc.reflection.v1alpha.ServerReflection")


class ReflectionStream(Stream):
    """`added` is the descriptor of an added protocol's file."""

    def __init__(
        self, call_id: int, transport: Transport, budget: Budget, forget: Callable[[int], object], added: Any
    ) -> None:
        super().__init__(call_id, transport, budget, forget)
        self._added = added

    def begin(self, message: bytes, turn: Turn) -> None:
        reply = reflection_pb2.ServerReflectionResponse()
        try:
            reply.original_request.ParseFromString(message)
            _answer(reply.original_request, reply, self._added)
        except DecodeError:
            reply = reflection_pb2.ServerReflectionResponse(error_response=_error(Code.INVALID_ARGUMENT))
        except KeyError:
            reply.error_response.CopyFrom(_error(Code.NOT_FOUND))
        self.answer(turn, reply.SerializeToString())


def _answer(request: Any, reply: Any, added: Any) -> None:
    """No message has extensions."""
    pool = _pool(added)
    match request.WhichOneof("message_request"):
        case "list_services":
            others = (service.full_name for service in added.services_by_name.values())
            for name in sorted((messages.SERVICE, health.SERVICE, *SERVICES, *others)):
                reply.list_services_response.service.add(name=name)
        case "file_by_filename":
            file = pool.FindFileByName(request.file_by_filename)
            reply.file_descriptor_response.file_descriptor_proto.extend(_with_imports(file))
        case "file_containing_symbol":
            file = _file_with(pool, request.file_containing_symbol)
            reply.file_descriptor_response.file_descriptor_proto.extend(_with_imports(file))
        case "all_extension_numbers_of_type":
            extended = pool.FindMessageTypeByName(request.all_extension_numbers_of_type)
            reply.all_extension_numbers_response.base_type_name = extended.full_name
        case _:
            raise KeyError


def _with_imports(file: Any) -> list[bytes]:
    """An imported file imports no other."""
    return [one.serialized_pb for one in (file, *file.dependencies)]


def _file_with(pool: Any, symbol: str) -> Any:
    try:
        return pool.FindFileContainingSymbol(symbol)
    except KeyError:
        return pool.FindMethodByName(symbol).containing_service.file


def _error(code: Code) -> Any:
    return reflection_pb2.ErrorResponse(error_code=code, error_message=code.name.lower().replace("_", " "))


@cache
def _pool(added: Any) -> Any:
    """Our messages are not in protobuf's default pool."""
    pool, file = descriptor_pool.DescriptorPool(), descriptor_pb2.FileDescriptorProto
    alpha = file.FromString(reflection_pb2.DESCRIPTOR.serialized_pb)
    for own in (messages.ModelInferRequest.DESCRIPTOR.file, *added.dependencies, added):
        pool.AddSerializedFile(own.serialized_pb)
    for described in (health.described_file(), alpha, text_format.Parse(str(alpha).replace("v1alpha", "v1"), file())):
        pool.Add(described)
    return pool
