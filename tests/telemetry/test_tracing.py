"""Spans of a real server, as an OTLP receiver on loopback gets them."""

import contextlib
import os
import secrets
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import numpy as np
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from freshrank import FeaturePublisher, Publisher
from freshrank.api.tensorflow.messages import PredictRequest
from freshrank.runtime.launch import launch
from freshrank.telemetry.tracing import open_tracing, wanted_exporters
from freshrank_client import Client
from freshrank_client._codec import INFER_METHOD
from session_group.errors import SettingsError
from tests.api import models
from tests.api.calls import (
    STREAM_METHOD,
    TRANSPORTS,
    channel,
    infer,
    infer_message,
    post,
    rank_body,
    request,
    wait_until,
)
from tests.support.models import ranker, save

CALLER = "b7ad6b7169203331"
IDS = {"item_id": [1, 2]}


class Receiver:
    """Takes OTLP over gRPC and over HTTP."""

    def __init__(self):
        self.spans, self.services = [], set()

    def export(self, message, _=None):
        for batch in ExportTraceServiceRequest.FromString(message).resource_spans:
            self.services.add(attributes(batch.resource)["service.name"])
            self.spans += [span for scope in batch.scope_spans for span in scope.spans]
        return b""

    def trace(self, trace_id):
        """By name, once the request's own span, which ends last, has come."""
        wait_until(lambda: any(span.trace_id.hex() == trace_id and span.name == "infer" for span in self.spans))
        return {span.name: span for span in self.spans if span.trace_id.hex() == trace_id}

    @contextlib.contextmanager
    def listening(self, protocol):
        if protocol == "grpc":
            server = grpc.server(ThreadPoolExecutor(1))
            methods = {"Export": grpc.unary_unary_rpc_method_handler(self.export)}
            service = "opentelemetry.proto.collector.trace.v1.TraceService"
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, methods)])
            port = server.add_insecure_port("127.0.0.1:0")
            server.start()
            yield f"http://127.0.0.1:{port}"
            server.stop(0)
            return
        export = self.export

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                assert self.path == "/v1/traces"
                export(self.rfile.read(int(self.headers["content-length"])))
                self.send_response(200)
                self.send_header("content-length", "0")
                self.end_headers()

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            yield f"http://127.0.0.1:{server.server_port}"
            server.shutdown()


def attributes(holder):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in holder.attributes}


@contextlib.contextmanager
def traced_server(folder, protocol, *flags, **variables):
    receiver, repository = Receiver(), models.write_repository(folder, ranker=models.ranker())
    with receiver.listening(protocol) as endpoint:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_EXPORTER_OTLP_PROTOCOL": protocol, **variables}
        with launch(repository, "--device=cpu", *flags, env=env) as server:
            yield server, receiver
            assert "Traceback" not in server.log()


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("grpc", "--gateways=1", "--grpc-transport=auto"), id="gateway"),
        pytest.param(("http/protobuf", "--gateways=0", "--grpc-transport=grpcio"), id="grpcio"),
    ],
)
def traced(request, tmp_path_factory):
    with traced_server(tmp_path_factory.mktemp("models"), *request.param, OTEL_BSP_SCHEDULE_DELAY="20") as both:
        yield both


def send(server, transport, headers, model="ranker", request_id="r"):
    if transport == "http":
        return post(server, model, rank_body(1, 2) | {"id": request_id}, headers)
    message, options = infer_message(model, IDS, request_id), {"metadata": tuple(headers.items()), "timeout": 60}
    with channel(server) as opened:
        if transport == "stream":
            return list(opened.stream_stream(STREAM_METHOD)(iter([message]), **options))
        return opened.unary_unary(INFER_METHOD)(message, **options)


def parent(trace_id, sampled=True):
    return {"traceparent": f"00-{trace_id}-{CALLER}-0{sampled:d}"}


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_the_stages_lie_in_order_under_the_callers_span(traced, transport):
    (server, receiver), trace_id, before = traced, secrets.token_hex(16), time.time_ns()
    send(server, transport, parent(trace_id) | {"tracestate": "vendor=1"})
    spans = receiver.trace(trace_id)
    whole, stages = spans["infer"], [spans[name] for name in ("queue", "lookup", "compute")]
    assert (whole.parent_span_id.hex(), whole.trace_state, whole.kind) == (CALLER, "vendor=1", Span.SPAN_KIND_SERVER)
    assert {stage.parent_span_id for stage in stages} == {whole.span_id}
    marks = [mark for stage in stages for mark in (stage.start_time_unix_nano, stage.end_time_unix_nano)]
    marks = [before, whole.start_time_unix_nano, *marks, whole.end_time_unix_nano, time.time_ns()]
    assert marks == sorted(marks)
    assert all(stage.start_time_unix_nano < stage.end_time_unix_nano for stage in stages)
    expected = {"model": "ranker", "version": 1, "request_id": "r", "batch_rows": 2}
    assert attributes(whole) == {f"freshrank.{name}": value for name, value in expected.items()}
    assert receiver.services == {"freshrank"}


def test_tensorflow_servings_calls_lie_under_the_callers_span_too(traced):
    (server, receiver), by_rest, by_grpc = traced, secrets.token_hex(16), secrets.token_hex(16)
    request(server.http, "POST", "/v1/models/ranker:predict", '{"instances": [1]}', parent(by_rest))
    message = PredictRequest(model_spec={"name": "ranker"}, inputs={"item_id": {"dtype": "DT_INT64"}})
    with channel(server) as opened:
        predict = opened.unary_unary("/tensorflow.serving.PredictionService/Predict")
        predict(message.SerializeToString(), metadata=tuple(parent(by_grpc).items()), timeout=60)
    assert [receiver.trace(one)["infer"].parent_span_id.hex() for one in (by_rest, by_grpc)] == [CALLER] * 2


def test_each_request_of_a_stream_can_name_its_own_parent(traced):
    (server, receiver), trace_id = traced, secrets.token_hex(16)
    infer(server, "stream", "ranker", IDS, **parent(trace_id))
    assert receiver.trace(trace_id)["infer"].parent_span_id.hex() == CALLER


def test_the_callers_choice_not_to_sample_holds_and_a_bad_header_starts_a_new_trace(traced):
    server, receiver = traced
    send(server, "grpc", parent(secrets.token_hex(16), sampled=False), request_id="unsampled")
    for transport in TRANSPORTS:
        send(server, transport, {"traceparent": "00-nonsense"}, request_id="orphan")

    def with_id(request_id):
        return [span for span in receiver.spans if attributes(span).get("freshrank.request_id") == request_id]

    wait_until(lambda: len(with_id("orphan")) == len(TRANSPORTS))
    assert {span.parent_span_id for span in with_id("orphan")} == {b""}
    assert with_id("unsampled") == []


def test_a_refused_request_has_a_span_that_says_so(traced):
    (server, receiver), trace_id = traced, secrets.token_hex(16)
    assert send(server, "http", parent(trace_id), model="absent").status == 404
    ((name, span),) = receiver.trace(trace_id).items()
    assert (name, span.status.code, attributes(span)["error.type"]) == ("infer", Status.STATUS_CODE_ERROR, "not_found")


@pytest.mark.full
def test_the_stages_of_a_ranking_in_many_turns_lie_within_its_span(tmp_path):
    items, trace_id = 200_000, secrets.token_hex(16)
    Publisher(tmp_path / "ctr").publish(save(ranker(items=items), tmp_path / "ctr.onnx"))
    FeaturePublisher(tmp_path / "ctr", key="item_id").update(np.arange(items), {"price": np.ones((items, 1), "f")})
    with traced_server(tmp_path, "grpc", "--gateways=0", OTEL_BSP_SCHEDULE_DELAY="20") as (server, receiver):
        with Client(server.grpc) as client:
            client.recommend("ctr", {"user_id": 1, "history": [[2]]}, "item_id", 3, parameters=parent(trace_id))
        spans = receiver.trace(trace_id)
    assert spans.keys() == {"infer", "queue", "lookup", "compute"}
    assert spans["compute"].end_time_unix_nano <= spans["infer"].end_time_unix_nano


@pytest.mark.full
def test_the_spans_that_wait_are_sent_at_shutdown(tmp_path):
    variables = {"OTEL_BSP_SCHEDULE_DELAY": "600000", "OTEL_SERVICE_NAME": "ranking"}
    with traced_server(tmp_path, "grpc", "--gateways=0", "--drain-delay-s=0", **variables) as (server, receiver):
        send(server, "grpc", {})
        assert receiver.spans == []
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert (len(receiver.spans), receiver.services) == (4, {"ranking"})


@pytest.fixture
def variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    return lambda **values: [monkeypatch.setenv(f"OTEL_{name}", value) for name, value in values.items()]


ENDPOINT = {"EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"}


@pytest.mark.parametrize(
    ("values", "exporters"),
    [
        ({"SERVICE_NAME": "ranking", "EXPORTER_OTLP_ENDPOINT": ""}, []),
        (ENDPOINT, ["otlp_proto_grpc"]),
        (ENDPOINT | {"SDK_DISABLED": " True"}, []),
        (ENDPOINT | {"TRACES_EXPORTER": "none"}, []),
        ({"TRACES_EXPORTER": "console, otlp"}, ["console", "otlp_proto_grpc"]),
        (
            ENDPOINT | {"EXPORTER_OTLP_PROTOCOL": "grpc", "EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"},
            ["otlp_proto_http"],
        ),
    ],
)
def test_which_variables_turn_tracing_on(variables, values, exporters):
    variables(**values)
    assert wanted_exporters() == exporters


@pytest.mark.parametrize(
    ("values", "problem"),
    [
        (ENDPOINT | {"EXPORTER_OTLP_PROTOCOL": "http/json"}, 'PROTOCOL: "http/json" is not one of grpc, http/protobuf'),
        ({"TRACES_EXPORTER": "consol"}, '"consol" is not installed; did you mean "console"'),
    ],
)
def test_a_value_that_cannot_work_is_refused(variables, values, problem):
    variables(**values)
    with pytest.raises(SettingsError, match=problem), open_tracing():
        pass


def test_without_the_extra_the_server_warns_and_goes_on(variables, monkeypatch, caplog):
    variables(**ENDPOINT)
    monkeypatch.delitem(sys.modules, "freshrank.telemetry.spans", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.resources", None)
    with open_tracing() as trace:
        assert trace is None
    assert "install the `tracing` extra" in caplog.text


def test_a_server_with_no_traces_and_no_log_imports_neither_library(variables):
    code = "import sys, freshrank.serve as serve\nwith serve.open_tracing(): print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split()
    assert "freshrank.prediction_log.model_log" in loaded
    assert [name for name in loaded if name.startswith(("opentelemetry", "pyarrow"))] == []
