"""What every call does, written once for both clients.

A call is a generator of steps. `Client` carries each step out by blocking and `AsyncClient` by awaiting, and either
sends the reply back in, or throws the `ClientError` that the step ended with.
"""

import math
import operator
import random
import threading
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

import grpc
import numpy.typing as npt

from freshrank_client import _messages as messages
from freshrank_client._budget import RetryBudget
from freshrank_client._causes import plain_cause
from freshrank_client._codec import decode_metadata, decode_reply, encode_request
from freshrank_client._errors import (
    ConfigurationError,
    DeadlineExceededError,
    InvalidRequestError,
    NotFoundError,
    UnavailableError,
)
from freshrank_client._lookup import authority
from freshrank_client._pool import Connection, Pool
from freshrank_client._ranking import as_json, catalogue_inputs, ranking_inputs, read_ranking, read_recommendation
from freshrank_client._results import ModelMetadata, Prediction, Ranking, Recommendation
from freshrank_client._targets import Tls, channel_options, parse_targets, read_credentials, token_metadata

MAX_CONNECTIONS, MAX_RETRIES, MAX_STREAMS = 64, 100, 256
FIRST_BACKOFF_S, LONGEST_BACKOFF_S = 0.025, 1.0
# gRPC takes a deadline far enough away for one that has passed.
MAX_TIMEOUT_S = 10**7
_FIRST_POLL_S, _LONGEST_POLL_S = 0.001, 0.05
_CONNECT_TIMEOUT_MS = 5000
# A connection that stays silent while calls are open is pinged. Triton hangs up on the fourth ping that it gets with
# no reply between, unless they are five minutes apart. So the interval is at least the timeout, and that for streams.
_SHORTEST_PING_S, _LONGEST_PING_S, _PING_TIMEOUT_MS = 30, 310, 10_000


class Send(NamedTuple):
    connection: Connection
    method: str
    request: bytes
    timeout_s: float


class Pause(NamedTuple):
    seconds: float


class Close(NamedTuple):
    connections: list[Connection]
    last: bool = False  # the client is closing, and its event loop may be about to


T = TypeVar("T")
Step: TypeAlias = Send | Pause | Close
Steps: TypeAlias = Generator[Step, bytes, T]
Inputs: TypeAlias = Mapping[str, npt.ArrayLike]


def backoff_s(retry: int) -> float:
    """The pause before a retry, counted from 0. It is random so that callers refused together do not return so."""
    return min(FIRST_BACKOFF_S * 2.0**retry, LONGEST_BACKOFF_S) * random.uniform(0.5, 1)


class Calls:
    _grpc: ClassVar[Any]  # the module that opens channels
    _is_connected: Callable[[Any], bool]  # of a channel, which it also prompts to connect

    def __init__(
        self,
        target: str | Sequence[str],
        *,
        timeout_s: float = 30,
        retries: int = 5,
        connections: int = 2,
        streams: int = 0,
        monotonic: bool = False,
        token: str | None = None,
        tls: Tls | bool = False,
    ) -> None:
        """`target` is a gRPC address such as `"localhost:8001"`, a list of replicas, or a name that has several.

        `timeout_s` bounds each call that gives none, retries included. `connections` is the number to each address.
        `streams` is how many streams carry each connection's predictions, for `AsyncClient` only; 0 makes plain calls.
        With `monotonic`, no answer comes from an older version than one that this client has already seen.
        """
        addresses, secure = parse_targets(target)
        if not 0 < timeout_s <= math.inf:
            raise ConfigurationError(f"timeout_s is {timeout_s!r}; it must be above 0")
        for name, value, low, high in (
            ("retries", retries, 0, MAX_RETRIES),
            ("connections", connections, 1, MAX_CONNECTIONS),
            ("streams", streams, 0, MAX_STREAMS),
        ):
            if not (isinstance(value, int) and low <= value <= high):
                raise ConfigurationError(f"{name} is {value!r}; it must be a whole number from {low} to {high}")
        if streams and self._grpc is grpc:
            raise ConfigurationError("streams are for AsyncClient; a blocking read cannot keep each call's deadline")
        if not isinstance(tls, Tls | bool):
            raise ConfigurationError("tls must be True, False or a Tls, such as Tls(ca='ca.pem')")
        self._tls = tls if isinstance(tls, Tls) else Tls() if tls or secure else None
        self._credentials = read_credentials(self._tls) if self._tls else None
        self._token = token_metadata(token)
        self._timeout_s, self._retries, self._streams, self._monotonic = timeout_s, retries, streams, monotonic
        self._seen: dict[str, int] = {}  # by model, and only those that have answered
        self._arms: dict[str, frozenset[str]] = {}  # by route, the models that have answered for it
        self._seen_lock = threading.Lock()
        self._pool = Pool(addresses, connections, self._open_channel, self._is_connected)
        self._budget = RetryBudget()

    def _predict(
        self,
        model: str,
        inputs: Inputs,
        *,
        outputs: Sequence[str] = (),
        version: int | None = None,
        min_version: int | None = None,
        priority: int | None = None,
        timeout_s: float | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> Steps[Prediction]:
        """Scores one request: by default all outputs, from the newest version. Strings come back as `bytes`.

        `parameters` are further request parameters, such as the one that a route's `split_by` names.
        """
        return self._infer(model, inputs, outputs, version, min_version, priority, timeout_s, _as_text(parameters))

    def _rank(
        self,
        model: str,
        user: Inputs,
        candidates: Inputs,
        top_k: int | None = None,
        *,
        by: str | None = None,
        column: int | None = None,
        weights: Mapping[str, float] | None = None,
        outputs: Sequence[str] = (),
        version: int | None = None,
        min_version: int | None = None,
        priority: int | None = None,
        timeout_s: float | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> Steps[Ranking]:
        """The best `top_k` of one user's candidates, best first; by default all of them.

        They are ordered by the output named `by`, else the first of floats, and by its `column`, else its last. If
        the model's settings or `weights` give some outputs a weight, and neither of those is given, it is their blend.
        """
        inputs, count = ranking_inputs(user, candidates)
        outputs, given = _top_k(max(count, 1) if top_k is None else top_k, by, column, weights, outputs)
        given += _as_text(parameters)
        reply = yield from self._infer(model, inputs, outputs, version, min_version, priority, timeout_s, given)
        return read_ranking(reply, by, column)

    def _recommend(
        self,
        model: str,
        user: Inputs,
        key: str,
        top_k: int,
        *,
        exclude: Iterable[int | str | bytes] = (),
        where: Mapping[str, Any] | None = None,
        by: str | None = None,
        column: int | None = None,
        weights: Mapping[str, float] | None = None,
        outputs: Sequence[str] = (),
        version: int | None = None,
        min_version: int | None = None,
        priority: int | None = None,
        timeout_s: float | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> Steps[Recommendation]:
        """The best `top_k` for one user of all the items that the server holds under `key`, ordered as by `rank`.

        `exclude` has keys to leave out. `where` gives, for some stored columns, a value, a list of values, or a range
        such as `{"min": 1, "max": 5}`.
        """
        inputs, (outputs, given) = catalogue_inputs(user, exclude), _top_k(top_k, by, column, weights, outputs)
        given += [("candidates", key), *_as_text(parameters)]
        if where:
            given.append(("candidates_filter", as_json("where", where)))
        reply = yield from self._infer(model, inputs, outputs, version, min_version, priority, timeout_s, given)
        return read_recommendation(reply, by, column)

    def _metadata(
        self, model: str, *, version: int | None = None, timeout_s: float | None = None
    ) -> Steps[ModelMetadata]:
        """A model's inputs and outputs, and the versions that can be asked for."""
        request = messages.ModelMetadataRequest(name=model, version="" if version is None else str(version))
        return decode_metadata((yield from self._send("ModelMetadata", request.SerializeToString(), timeout_s)))

    def _is_ready(self, model: str | None = None, *, timeout_s: float | None = None) -> Steps[bool]:
        """Whether the server, or one model, takes requests; with a list of addresses, whether any of them does."""
        method, request, reply = "ServerReady", b"", messages.ServerReadyResponse
        if model is not None:
            method, reply = "ModelReady", messages.ModelReadyResponse
            request = messages.ModelReadyRequest(name=model).SerializeToString()
        deadline, tried = time.monotonic() + self._limit_s(timeout_s), set[str]()
        for untried in range(self._pool.replicas, 0, -1):
            share_s = (deadline - time.monotonic()) / untried
            try:
                if reply.FromString((yield from self._attempt(method, request, share_s, tried))).ready:
                    return True
            except (UnavailableError, DeadlineExceededError):
                continue
        return False

    def _wait_for_version(self, model: str, version: int, *, timeout_s: float | None = None) -> Steps[int]:
        """Waits until a replica serves `version` or a later one, and returns its newest. None need be up yet."""
        version, timeout_s = _whole("version", version, 0), self._limit_s(timeout_s)
        request = messages.ModelMetadataRequest(name=model).SerializeToString()
        deadline, pause_s, seen = time.monotonic() + timeout_s, _FIRST_POLL_S, "the server has not answered"
        while (left_s := deadline - time.monotonic()) > 0:
            try:
                reply = yield from self._attempt("ModelMetadata", request, left_s, set())
                newest = max((metadata := decode_metadata(reply)).versions, default=0)
                if newest >= version:
                    if metadata.platform != "route":  # whose versions are those of several models
                        self._saw(model, newest)
                    return newest
                seen = f"it serves version {newest}"
            except (NotFoundError, UnavailableError) as error:
                seen = str(error)
            except DeadlineExceededError:
                break
            yield Pause(min(pause_s, left_s))
            pause_s = min(pause_s * 1.25, _LONGEST_POLL_S)
        raise DeadlineExceededError(f"model {model!r} did not reach version {version} in {timeout_s:g} s: {seen}")

    def _close(self) -> Steps[None]:
        """Closes the connections, which ends any call in flight with an error."""
        yield Close(self._pool.take_all(), last=True)

    def _infer(
        self,
        model: str,
        inputs: Inputs,
        outputs: Sequence[str],
        version: int | None,
        min_version: int | None,
        priority: int | None,
        timeout_s: float | None,
        parameters: Sequence[tuple[str, int | str]],
    ) -> Steps[Prediction]:
        floor = 0 if min_version is None else _whole("min_version", min_version, 0)
        if self._monotonic and version is None:
            if arms := self._arms.get(model):  # each model of a route numbers its own versions
                parameters = [*((f"min_version.{arm}", self._seen.get(arm, 0)) for arm in arms), *parameters]
            else:
                floor = max(floor, self._seen.get(model, 0))
        if floor:
            parameters = [*parameters, ("min_version", floor)]
        if priority is not None:
            parameters = [*parameters, ("priority", _whole("priority", priority, 0))]
        request = encode_request(model, inputs, outputs, version, parameters)
        prediction = decode_reply((yield from self._send("ModelInfer", request, timeout_s)))
        self._saw(prediction.served_by or model, prediction.version)
        if self._monotonic and prediction.served_by and prediction.served_by not in self._arms.get(model, ()):
            with self._seen_lock:
                self._arms[model] = self._arms.get(model, frozenset()) | {prediction.served_by}
        return prediction

    def _send(self, method: str, request: bytes, timeout_s: float | None) -> Steps[bytes]:
        left_s = self._limit_s(timeout_s)
        deadline, tried, retry, backoffs = time.monotonic() + left_s, set[str](), 0, 0
        while True:
            try:
                reply = yield from self._attempt(method, request, left_s, tried)
            except UnavailableError as error:
                other = self._pool.next_cost(tried)
                has_healthy_replica = not (other.fallback or other.tried or other.shunned)
                allowed = has_healthy_replica or not _may_be_overload(error) or self._budget.record_failure()
                # A pushback speaks for one replica, unless it forbids any retry.
                if error._pushback_s is not None and (error._pushback_s == math.inf or not has_healthy_replica):
                    pause_s, backoffs = error._pushback_s, 0
                else:  # another replica is no reason to wait
                    pause_s, backoffs = backoff_s(backoffs) if other.tried else 0.0, backoffs + 1
                if not allowed or retry == self._retries or time.monotonic() + pause_s >= deadline:
                    raise
            else:
                self._budget.record_success()
                return reply
            if pause_s:
                yield Pause(pause_s)
            retry, left_s = retry + 1, deadline - time.monotonic()

    def _attempt(self, method: str, request: bytes, timeout_s: float, tried: set[str]) -> Steps[bytes]:
        pool = self._pool
        if pool.retired:
            yield Close(pool.take_finished())
        connection = pool.take(tried)
        tried.add(connection.address)
        try:
            return (yield Send(connection, method, request, timeout_s))
        except (UnavailableError, DeadlineExceededError) as error:
            pool.shun(connection.address)
            if isinstance(error, UnavailableError) and not self._is_connected(connection.channel):
                error._dropped = True
            error.args = (plain_cause(str(error), connection.address),)
            raise
        finally:
            pool.give_back(connection)

    def _saw(self, model: str, version: int) -> None:
        if self._monotonic and version > self._seen.get(model, 0):
            with self._seen_lock:
                self._seen[model] = max(version, self._seen.get(model, 0))

    def _limit_s(self, timeout_s: float | None) -> float:
        if timeout_s is not None and math.isnan(timeout_s):
            raise InvalidRequestError("timeout_s is NaN; give a number of seconds")
        return min(self._timeout_s if timeout_s is None else timeout_s, MAX_TIMEOUT_S)

    def _open_channel(self, target: str, address: str) -> Any:
        """`address` is the target itself, or one of the addresses behind it."""
        ping_s = _LONGEST_PING_S if self._streams else min(max(self._timeout_s, _SHORTEST_PING_S), _LONGEST_PING_S)
        options: list[tuple[str, int | str]] = [
            *channel_options(address),
            ("grpc.keepalive_time_ms", int(ping_s * 1000)),
            ("grpc.keepalive_timeout_ms", _PING_TIMEOUT_MS),
            ("grpc.http2.ping_timeout_ms", _PING_TIMEOUT_MS),  # without it, grpcio waits a minute for the reply
            ("grpc.lb_policy_name", "round_robin"),
            # Despite its name, this is how long an attempt to connect may take.
            ("grpc.min_reconnect_backoff_ms", _CONNECT_TIMEOUT_MS),
        ]
        if address != target and not (self._tls and self._tls.server_name):
            options.append(("grpc.default_authority", authority(target)))
        if self._tls is None:
            return self._grpc.insecure_channel(address, options)
        if self._tls.server_name:
            options.append(("grpc.ssl_target_name_override", self._tls.server_name))
        return self._grpc.secure_channel(address, self._credentials, options)

    def _start(self, step: Send) -> Any:
        """The reply on a blocking channel, and an awaitable of it on an asyncio one."""
        connection, method, request, timeout_s = step
        call = connection.methods.get(method)
        if call is None:
            call = connection.methods[method] = connection.channel.unary_unary(f"/{messages.SERVICE}/{method}")
        return call(request, timeout=timeout_s, metadata=self._token)


def _top_k(
    k: int, by: str | None, column: int | None, weights: Mapping[str, float] | None, outputs: Sequence[str]
) -> tuple[Sequence[str], list[tuple[str, int | str]]]:
    """The outputs to ask for, and the parameters."""
    given: list[tuple[str, int | str]] = [("top_k", _whole("top_k", k, 1))]
    if by is not None:
        given.append(("top_k_output", by))
    if column is not None:
        given.append(("top_k_column", _whole("column", column, 0)))
    if weights:
        given.append(("top_k_weights", as_json("weights", weights)))
    outputs = [outputs] if isinstance(outputs, str) else outputs
    return [*outputs, by] if outputs and by is not None and by not in outputs else outputs, given


def _as_text(parameters: Mapping[str, Any] | None) -> list[tuple[str, int | str]]:
    """The server reads numbers from text, which also holds an id that is too large for the integer form."""
    if not parameters:
        return []
    return [(name, as_json(name, one) if isinstance(one, Mapping) else str(one)) for name, one in parameters.items()]


def _may_be_overload(error: UnavailableError) -> bool:
    """Not a call that reached no handler, nor one that a replica refused for being behind or still loading."""
    return not (error._dropped or "below min_version" in str(error) or "is not ready:" in str(error))


def _whole(name: str, value: int, lowest: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = -1
    if isinstance(value, bool) or not lowest <= number < 2**63:
        raise InvalidRequestError(f"{name} is {value!r}; it must be a whole number from {lowest} to 2^63-1")
    return number
