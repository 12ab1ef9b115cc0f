"""gRPC's health service and reflection."""

import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from freshrank_client._messages import SERVICE
from tests.api.calls import TIMEOUT_S, channel, check_health, wait_until

STATUS = health_pb2.HealthCheckResponse.ServingStatus


def test_health_answers_for_the_server_and_for_each_model(server):
    with channel(server) as opened:
        assert {check_health(opened, name) for name in ("", SERVICE, "liveness", "ranker")} == {"SERVING"}
        with pytest.raises(grpc.RpcError) as unknown:
            check_health(opened, "absent")
        assert unknown.value.code().name == "NOT_FOUND"


def test_a_watcher_hears_of_a_shutdown_and_does_not_hold_it_up(start, one_model):
    with start(one_model, "--gateways=1", "--drain-delay-s=0.3") as server, channel(server) as opened:
        news = health_pb2_grpc.HealthStub(opened).Watch(health_pb2.HealthCheckRequest(), timeout=TIMEOUT_S)
        assert STATUS.Name(next(news).status) == "SERVING"
        server.process.terminate()
        assert [STATUS.Name(one.status) for one in news] == ["NOT_SERVING"]
        assert server.process.wait(TIMEOUT_S) == 0


def test_a_caller_with_no_proto_file_can_call_by_reflection(server):
    with channel(server) as opened:
        database = ProtoReflectionDescriptorDatabase(opened)
        pool = descriptor_pool.DescriptorPool(database)
        services = {name: pool.FindServiceByName(name) for name in database.get_services()}
        assert "grpc.health.v1.Health" in services
        method = services[SERVICE].methods_by_name["ModelMetadata"]
        request, reply = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
        answer = opened.unary_unary(f"/{SERVICE}/ModelMetadata")(request(name="ranker").SerializeToString())
        assert reply.FromString(answer).inputs[0].name == "item_id"


def test_a_health_call_cannot_carry_a_long_name(server):
    with channel(server) as opened:
        stub, request = health_pb2_grpc.HealthStub(opened), health_pb2.HealthCheckRequest(service="x" * 2**20)
        for ask in (stub.Check, lambda *given, **options: next(stub.Watch(*given, **options))):
            with pytest.raises(grpc.RpcError) as refused:
                ask(request, timeout=TIMEOUT_S)
            assert refused.value.code().name == "RESOURCE_EXHAUSTED"


def test_one_connection_cannot_open_more_watches_than_there_may_be_connections(start, one_model):
    with start(one_model, "--gateways=0", "--max-connections=2") as server, channel(server) as opened:

        def watch():
            news = health_pb2_grpc.HealthStub(opened).Watch(health_pb2.HealthCheckRequest(), timeout=TIMEOUT_S)
            try:
                next(news)
            except grpc.RpcError as error:
                assert error.code().name == "UNAVAILABLE"
                return None
            return news

        first, second = watch(), watch()
        assert first and second and not watch()
        first.cancel()
        wait_until(watch)
