"""Finds what a spec points at: a running server, a model on this machine, or a workload that is written first."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

import grpc
import msgspec
from google.protobuf.message import DecodeError

from freshrank.loadgen.report.result import BenchmarkError
from freshrank.loadgen.report.stages import http_get
from freshrank.loadgen.requests.payloads import Route
from freshrank.loadgen.security import Security, open_channel
from freshrank.loadgen.spec import Protocol, Spec
from freshrank.loadgen.workloads import WORKLOADS, Workload, write_model
from freshrank_client import _messages as messages
from freshrank_client._causes import plain_cause
from session_group.errors import SettingsError
from session_group.plan import Port
from session_group.tensors import DTYPES, quote

if TYPE_CHECKING:
    from freshrank.loadgen.original import Original
    from freshrank.processor.routing.opening import OpenedRoute

DEFAULT_BOUND_MS = 100
_METADATA_TIMEOUT_S = 10
_ADDRESS = re.compile(r"([\w.-]+|\[[0-9a-fA-F:]+\]):\d+(/.*)?")
_SCHEMES = {"grpc": None, "grpcs": None, "http": 80, "https": 443}  # with their usual ports
_MODEL_PATH = re.compile(r"(?:/v2)?(?:/models)?(?:/([^/]+)(?:/infer)?)?/?")


@dataclass(frozen=True)
class Target:
    route: Route  # with the model's path as its address, if a server is still to be started
    inputs: tuple[Port, ...]
    running: bool
    original: "Original | None"
    workload: Workload | None
    bound_ms: float | None

    @property
    def on_this_machine(self) -> bool:
        return not self.running or self.route.address.startswith(("127.", "localhost:", "[::1]:"))


class _Metadata(msgspec.Struct):
    inputs: tuple[Port, ...]


@contextmanager
def open_target(spec: Spec, scratch: Path, security: Security | None = None) -> Iterator[Target]:
    text = spec.target.strip()
    exists = text.lower().startswith("s3://") or path_exists(text)
    running = not exists and ("://" in text or bool(_ADDRESS.fullmatch(text)))
    workload = None if exists or running else WORKLOADS.get(text.lower())
    if not (exists or running or workload):
        raise SettingsError(
            f"{quote(text)} is no file, folder, URL or workload; the workloads are {', '.join(WORKLOADS)}"
        )
    bound_ms = spec.latency_ms
    if bound_ms is None and spec.scenario == "server":
        bound_ms = workload.latency_ms if workload else DEFAULT_BOUND_MS
    timeout_s = spec.timeout_s or max(5, (bound_ms or 0) / 100)
    if bound_ms and timeout_s * 1000 <= bound_ms:
        raise SettingsError(f"timeout_s is {timeout_s:g}; it must be longer than the bound of {bound_ms:g} ms")
    _check_flags(spec, running, security or Security())
    headers, tls = {name.lower(): value for name, value in spec.headers.items()}, None
    if running:
        headers = (security.headers() if security else {}) | headers
        tls = (security or Security()).checked_tls(text.lower().startswith(("grpcs://", "https://")))

    # A server that is started here must not add made-up requests to the log that the model's config.yaml names.
    overrides, path = ("prediction_log=null", *spec.overrides), spec.reference if running else text
    if spec.shared_inputs or workload:
        overrides = (f"shared_inputs={msgspec.json.encode(spec.shared_inputs or ['user_*']).decode()}", *overrides)
    if workload:
        path = str(write_model(text.lower(), scratch / f"{text.lower()}.onnx", spec.table_rows))
    with ExitStack() as stack:
        original = served = None
        if path:
            from freshrank.loadgen.original import open_original
            from freshrank.processor.routing.opening import open_route

            if not (path.lower().startswith("s3://") or path_exists(path)):
                raise SettingsError(f"there is no file or folder {quote(path)}")
            name = None if running else spec.model
            if served := open_route(path, name):
                original = _widest_arm(spec, served, overrides, scratch, stack)
            else:
                original = stack.enter_context(open_original(path, name, overrides, scratch))
        if served and not running:
            protocol, address, model = spec.protocol or "grpc", served.repository, served.name
        elif original and not running:
            protocol, address, model = spec.protocol or "grpc", original.path, original.name
        else:
            protocol, address, model = parse_url(text, spec.protocol, spec.model)
        route = Route(protocol, address, model, timeout_s, spec.parameters, headers, overrides, spec.device, tls)
        inputs = original.inputs if original and not running else _fetch_inputs(route)
        yield Target(route, inputs, running, original, workload, bound_ms)


def _widest_arm(
    spec: Spec, route: "OpenedRoute", overrides: Sequence[str], scratch: Path, stack: ExitStack
) -> "Original":
    """Requests for a route are made from the arm that has the most inputs, since each model takes only its own."""
    from freshrank.loadgen.original import open_original

    for_one_model = {
        "--accuracy": spec.accuracy,
        "--audit": spec.audit,
        "--updates-per-second": spec.updates_per_second,
        "--protocol in-process": spec.protocol == "in-process",
    }
    if flag := next((flag for flag, value in for_one_model.items() if value), None):
        raise SettingsError(f"{flag} is for one model, and {quote(route.name)} is a route; name one of its arms")
    arms = []
    for number, arm in enumerate([arm for arm in route.settings.arms if arm in route.models] or route.settings.arms):
        (own := scratch / f"arm-{number}").mkdir()
        arms.append(stack.enter_context(open_original(route.repository, arm, overrides, own)))
    return max(arms, key=lambda arm: len(arm.inputs))


def parse_url(text: str, protocol: Protocol | None, model: str | None) -> tuple[Protocol, str, str]:
    """The protocol, `host:port` and the model's name."""
    try:
        url = urlsplit(text if "://" in text else f"{'grpc' if protocol in (None, 'grpc') else 'http'}://{text}")
        port = url.port or _SCHEMES.get(url.scheme)
    except ValueError as error:
        raise SettingsError(f"{quote(text)} is not a URL: {error}") from None
    path = _MODEL_PATH.fullmatch(url.path)
    if url.scheme not in _SCHEMES or not url.hostname or not port or not path or url.username or url.query:
        raise SettingsError(
            "write the target as grpc://HOST:PORT/MODEL or http://HOST:PORT/MODEL, or for TLS with grpcs or https"
        )
    if not (name := model or unquote(path[1] or "")):
        raise SettingsError(f"say which model of {quote(text)} to measure, with --model or at the end of the URL")
    host = f"[{url.hostname}]" if ":" in url.hostname else url.hostname
    return protocol or ("grpc" if url.scheme.startswith("grpc") else "http"), f"{host}:{port}", name


def path_exists(path: str) -> bool:
    try:
        return bool(path) and Path(path).expanduser().exists()
    except (OSError, RuntimeError):
        return False


def _check_flags(spec: Spec, running: bool, security: Security) -> None:
    if running:
        given = {
            "--set": spec.overrides and not spec.reference,
            "--gateways": spec.gateways is not None,
            "--device": spec.device,
            "--updates-per-second": spec.updates_per_second,
            "--protocol in-process": spec.protocol == "in-process",
        }
        why = "needs a model's path, not a running server"
    else:
        given, why = {"--reference": spec.reference, "--admin": spec.admin}, "is for a running server's URL"
        given |= {f"--{name.replace('_', '-')}": value for name, value in asdict(security).items()}
    if spec.protocol == "in-process" and not running:
        wire = {"--gateways": spec.gateways, "--header": spec.headers, "--parameter": spec.parameters}
        if flag := next((flag for flag, value in (wire | {"--processes": spec.processes}).items() if value), None):
            raise SettingsError(f"{flag} has no meaning with --protocol in-process")
    if flag := next((flag for flag, value in given.items() if value), None):
        raise SettingsError(f"{flag} {why}")


def _fetch_inputs(route: Route) -> tuple[Port, ...]:
    try:
        if route.protocol == "grpc":
            inputs = _grpc_inputs(route)
        else:
            body = http_get(route.address, route.model_path, route.tls, dict(route.headers))
            inputs = msgspec.json.decode(body, type=_Metadata).inputs
    except (ValueError, DecodeError) as error:
        raise BenchmarkError(f"the metadata of model {quote(route.model)} cannot be read: {error}") from None
    if odd := next((port for port in inputs if port.datatype not in DTYPES), None):
        raise BenchmarkError(f"input {quote(odd.name)} has datatype {quote(odd.datatype)}, which cannot be sent")
    return inputs


def _grpc_inputs(route: Route) -> tuple[Port, ...]:
    request = messages.ModelMetadataRequest(name=route.model).SerializeToString()
    with open_channel(route.address, route.tls) as channel:
        try:
            method = channel.unary_unary(f"/{messages.SERVICE}/ModelMetadata")
            reply = method(request, timeout=_METADATA_TIMEOUT_S, metadata=tuple(route.headers.items()))
        except grpc.RpcError as error:
            if (cause := plain_cause(text := error.details() or "", route.address)) != text:
                raise BenchmarkError(cause) from None
            raise BenchmarkError(
                f"{route.address} gives no metadata for model {quote(route.model)} over gRPC: "
                f"{error.code().name}: {quote(text)}"
            ) from None
    tensors = messages.ModelMetadataResponse.FromString(reply).inputs
    return tuple(Port(tensor.name, tensor.datatype, tuple(tensor.shape)) for tensor in tensors)
