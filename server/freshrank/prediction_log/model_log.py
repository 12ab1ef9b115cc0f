"""One model's prediction log, as the processor sees it. Until a model turns it on, pyarrow is not imported."""

import logging
import random
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import xxhash

from freshrank.checkpoints.storage.location import open_store
from freshrank.config.model import ModelSettings
from freshrank.prediction_log.rows import LogSetup, Row, SentKeys
from freshrank.service.context import Context
from freshrank.service.status import LogStatus
from session_group.delta import nearest
from session_group.errors import SettingsError
from session_group.group import SessionGroup
from session_group.options import matches
from session_group.request import Request
from session_group.tensors import quote

if TYPE_CHECKING:
    from freshrank.prediction_log.writer import Writer

_ROW_OVERHEAD_BYTES = 640  # about what Python's objects add to a row's tensors

_log = logging.getLogger(__name__)
_random = random.Random()


def check_log_settings(settings: ModelSettings) -> None:
    """Raises if the log could never be written. A store that is only down or full is no reason not to serve."""
    if not settings.prediction_log:
        return
    try:
        import freshrank.prediction_log.writer  # noqa: F401
    except ImportError as error:
        raise SettingsError(
            f"setting prediction_log needs pyarrow ({error}); install Freshrank with its `parquet` extra"
        ) from None
    try:
        path = open_store(settings.prediction_log).local_path
    except SettingsError as error:
        raise SettingsError(f"setting prediction_log: {error}") from None
    if path and path.is_file():
        raise SettingsError(f"setting prediction_log: {quote(settings.prediction_log)} is a file; name a folder")


def give_id(context: Context) -> str:
    """The caller's id for the request, or else one that is made now and that the reply will carry."""
    if not (context.call.id or context.reply_id):
        context.reply_id = f"{_random.getrandbits(128):032x}"
    return context.call.id or context.reply_id


def _sent_keys(request: Request, setup: LogSetup) -> SentKeys | None:
    """The join drops the keys that the model does not take, but clicks are matched by them."""
    if not request.features:
        return None
    names = {fill.by for fill in request.features.filled.values()} - setup.input_names
    return SentKeys(names, request.context.call.layout_key, request.context.call.data) if names else None


class ModelLog:
    """The model's update thread calls `follow`, and the event loop calls `record`."""

    def __init__(self, model: str) -> None:
        self.on = False
        self._model = model
        self._setups: dict[int, LogSetup] = {}  # by version, oldest first; replaced whole
        self._writer: Writer | None = None

    def follow(self, settings: ModelSettings, groups: Mapping[int, SessionGroup]) -> None:
        """Call it before these versions serve. It keeps those of the call before, whose requests may be running."""
        if not settings.prediction_log:
            self.on = False
            return
        from freshrank.prediction_log.writer import Writer

        versions = {number: (group.inputs, group.outputs) for number, group in groups.items()}
        known = {(one.inputs, one.outputs): one for one in self._setups.values() if one.settings is settings}
        for ports in versions.values():
            if ports not in known:
                known[ports] = LogSetup(open_store(settings.prediction_log).child(self._model), settings, *ports)
                self._warn_of_unmatched_patterns(known[ports])
        earlier = list(self._setups.items())[-len(versions) - 1 :]
        setups = {number: setup for number, setup in earlier if number not in versions}
        self._setups = setups | {number: known[ports] for number, ports in versions.items()}
        self._writer = self._writer or Writer(self._model, settings.prediction_log_interval_s)
        self._writer.interval_s = settings.prediction_log_interval_s
        self.on = True

    def record(self, requests: Sequence[Request]) -> None:
        """Takes the requests of one batch. Those that failed and those marked as a benchmark's are not logged."""
        answered = [request for request in requests if request.error is None and not request.context.call.benchmark]
        if not (answered and self._writer):
            return
        setups, version = self._setups, answered[0].version or 0
        setup = setups.get(version) or next(reversed(setups.values()))
        fraction, epoch_offset, rows = setup.settings.prediction_log_sample, time.time() - time.monotonic(), []
        for request in answered:
            context: Context = request.context
            call, request_id = context.call, give_id(context)
            # Sampling goes by the id, so a shadow's row is kept with that of the request that it copies.
            if fraction < 1 and xxhash.xxh3_64_intdigest(request_id.encode(errors="replace")) >= fraction * 2**64:
                continue
            size = len(request.data) + sum([len(tensor.data) for tensor in request.results]) + _ROW_OVERHEAD_BYTES
            if keys := _sent_keys(request, setup):
                size += len(keys.data)
            rows.append(
                Row(
                    setup,
                    request_id,
                    call.received + epoch_offset,
                    version,
                    request.features.numbers if request.features else (),
                    context.route,
                    context.shadow,
                    request.layout_key,
                    request.data,
                    request.results,
                    call.top,
                    size,
                    keys,
                )
            )
        self._writer.add(rows)

    def status(self) -> LogStatus | None:
        if not self._writer:
            return None
        return self._writer.status(str(next(reversed(self._setups.values())).store) if self.on else "")

    def close(self) -> None:
        """Begins to write what is left, and returns at once."""
        self.on = False
        if self._writer:
            self._writer.close()

    def join(self, timeout_s: float) -> None:
        if self._writer:
            self._writer.join(timeout_s)

    def _warn_of_unmatched_patterns(self, setup: LogSetup) -> None:
        """No error, since one `--set` serves for models with different inputs."""
        names = [port.name for port in setup.inputs]
        for pattern in setup.settings.prediction_log_exclude:
            if not any(matches(name, pattern) for name in names):
                problem = f"no input matches {quote(pattern)}; {nearest(pattern, names)}"
                _log.warning("model %s: setting prediction_log_exclude: %s", quote(self._model), problem)
