"""The processor inside the caller's own process: the same models and updates as a server, with no port."""

import itertools
import math
import os
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Literal, Self

import msgspec
import numpy.typing as npt

from freshrank.checkpoints.reading.repository import find_models
from freshrank.checkpoints.storage.location import open_store
from freshrank.config.server import ServerSettings
from freshrank.processor.processor import Processor
from freshrank.service.interface import Call
from freshrank_client import ClientError, ModelMetadata, Prediction, TensorMetadata
from freshrank_client._codec import as_array
from session_group.errors import DeadlineError, InvalidRequestError, NotFoundError, SettingsError, UnavailableError
from session_group.request import Request
from session_group.tensors import Array, pack, quote

_POLL_S = 0.005


class EmbeddedProcessor:
    """Opens what `freshrank serve` takes as PATH, and follows its new versions until closed. Threads may share it.

    It returns once every model found has loaded or failed, and raises if none serves.

    Args:
        path: An `.onnx` file, one model's folder, a repository of them, or an `s3://` URL.
        settings: Model settings over each `config.yaml`, as `--set` gives them: `{"sessions": 2}`.
        device: Where models run. By default `FRESHRANK_DEVICE`, else `auto`.
        load_timeout_s: How long the first load may take.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        settings: Mapping[str, Any] | None = None,
        *,
        device: Literal["auto", "cpu", "cuda"] | None = None,
        load_timeout_s: float = 600,
    ) -> None:
        overrides = [f"{key}={_flag_text(key, value)}" for key, value in (settings or {}).items()]
        self._processor = Processor(os.fspath(path), ServerSettings.from_flags(gateways=0, device=device), overrides)
        store = open_store(os.fspath(path))
        if not (store.local_path and store.local_path.is_file()) and not find_models(store):
            raise NotFoundError(f"there is no model in {quote(os.fspath(path))}")
        self._closed = False
        with ExitStack() as stack:
            stack.enter_context(self._processor)
            self._await_first_load(load_timeout_s)
            self._stack = stack.pop_all()

    def predict(
        self,
        model: str,
        inputs: Mapping[str, npt.ArrayLike],
        *,
        outputs: Sequence[str] = (),
        version: int | None = None,
        timeout_s: float = 30,
    ) -> Prediction:
        """Scores one request, in a batch with those of other threads. Strings come back as `bytes`."""
        self._check_open()
        if math.isnan(timeout_s):
            raise InvalidRequestError("timeout_s is NaN; give a number of seconds")
        layout, data = pack({name: _array(name, value) for name, value in inputs.items()})
        names = (outputs,) if isinstance(outputs, str) else tuple(outputs)
        done = threading.Lock()
        done.acquire()
        request = Request(layout.key, data, _wake, done, names, version, _thread_number())
        request.deadline = time.monotonic() + timeout_s
        served_by = self._submit(model, request)
        try:
            if not done.acquire(timeout=min(max(timeout_s, 0), threading.TIMEOUT_MAX)):
                raise DeadlineError(f"model {quote(model)} did not answer within timeout_s, {timeout_s:g} s")
        finally:
            request.abandoned = True
        if request.error is not None:
            raise request.error
        arrays = {tensor.name: tensor.array().copy() for tensor in request.results}
        prediction = Prediction(arrays, request.version or 0, served_by)
        prediction.feature_versions.update(request.features.numbers if request.features else ())
        return prediction

    def models(self) -> list[str]:
        """The names of the models that serve."""
        self._check_open()
        return sorted(model.name for model in self._processor.status() if model.state == "ready")

    def metadata(self, model: str, *, version: int | None = None) -> ModelMetadata:
        """A model's inputs and outputs, and the versions that can be asked for."""
        self._check_open()
        found = self._processor.metadata(model, version)
        inputs, outputs = (
            tuple(TensorMetadata(tensor.name, tensor.datatype, tensor.shape) for tensor in tensors)
            for tensors in (found.inputs, found.outputs)
        )
        optional = tuple(tensor.name for tensor in found.inputs if tensor.optional)
        return ModelMetadata(found.name, tuple(map(int, found.versions)), found.platform, inputs, outputs, optional)

    def wait_for_version(self, model: str, version: int, *, timeout_s: float = 30) -> int:
        """Waits until `version` or a later one serves, and returns the newest."""
        deadline = time.monotonic() + timeout_s
        while True:
            self._check_open()
            try:
                if (newest := self.metadata(model).versions[-1]) >= version:
                    return newest
                seen = f"it serves version {newest}"
            except (NotFoundError, UnavailableError) as error:
                seen = str(error)
            if not time.monotonic() < deadline:
                refusals = [
                    one for status in self._processor.status() if status.name == model for one in status.refusals
                ]
                seen += "".join(f"; version {one.version} was refused: {one.reason}" for one in refusals[-1:])
                raise DeadlineError(f"model {quote(model)} did not reach version {version} in {timeout_s:g} s: {seen}")
            time.sleep(_POLL_S)

    def close(self) -> None:
        """Stops following, and frees the models. A call in flight gets its answer or an error."""
        self._closed = True
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _submit(self, name: str, request: Request) -> str | None:
        """The model that a route chose, if the name is a route's."""
        if (route := self._processor.routes.get(name)) is None:
            self._processor.submit(name, request)
            return None
        from freshrank.processor.routing.inputs import keep_inputs

        model = route.choose(Call(name, request.version, (), request.layout_key, request.data, 0, 0))
        self._processor.submit(model, request, keep_inputs)
        return model

    def _check_open(self) -> None:
        if self._closed:
            raise UnavailableError("the processor is closed")

    def _await_first_load(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while True:
            states = {model.state for model in self._processor.status()}  # read first, as a load may end in between
            if (reason := self._processor.why_not_ready()) is None:
                return
            if states == {"failed"}:
                raise UnavailableError(reason)
            if not time.monotonic() < deadline:
                raise DeadlineError(f"no model served within load_timeout_s, {timeout_s:g} s: {reason}")
            time.sleep(_POLL_S)


_threads, _numbers = threading.local(), itertools.count()


def _thread_number() -> int:
    """A thread stands for a connection, so `selection: by_connection` keeps it on one session."""
    if not hasattr(_threads, "number"):
        _threads.number = next(_numbers)
    number: int = _threads.number
    return number


def _wake(requests: list[Request]) -> None:
    for request in requests:
        request.context.release()


def _flag_text(key: str, value: Any) -> str:
    try:
        return msgspec.json.encode(value, enc_hook=os.fspath).decode()
    except TypeError:
        raise SettingsError(f"setting {quote(key)}: {value!r} is not a number, text, list or mapping") from None


def _array(name: str, value: npt.ArrayLike) -> Array:
    try:
        array = as_array(name, value)
    except ClientError as error:
        raise InvalidRequestError(str(error)) from None
    if array.dtype == object:
        for item in array.flat:
            if not isinstance(item, str | bytes):
                raise InvalidRequestError(
                    f"input {quote(name)}: {item!r} is not a string; give numbers a numeric dtype"
                )
    elif array.dtype.kind not in "biufUST":
        raise InvalidRequestError(f"input {quote(name)}: type {array.dtype} is not a number, a boolean or a string")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
