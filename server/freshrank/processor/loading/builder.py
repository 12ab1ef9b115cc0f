"""From a whole export and a model's settings to a session group."""

import gc
import logging
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from freshrank.checkpoints.format.features import FEATURES, feature_schema
from freshrank.checkpoints.reading.repository import Base, Listing
from freshrank.checkpoints.storage.store import Store
from freshrank.config.model import CONFIG_NAMES, MAX_CONFIG_BYTES, ModelSettings, parse_config
from freshrank.config.server import ServerSettings
from freshrank.config.triton import TRITON_CONFIG
from freshrank.config.triton.choice import Choice
from freshrank.config.triton.group import TritonGroup, default_ports, input_defaults
from freshrank.config.triton.placement import Machine
from freshrank.config.triton.reading import TritonConfig, TritonModel, read_triton_config
from freshrank.files.requests import Arrays
from freshrank.prediction_log.model_log import check_log_settings
from freshrank.processor.loading.device import choose_device, may_use_cpu
from freshrank.processor.loading.loader import Loader
from freshrank.processor.loading.plan_cache import default_cache_dir
from freshrank.processor.loading.warmup_file import for_inputs, read_warmup
from freshrank.processor.ranking import check_blend
from session_group.accuracy.precision_gate import describe
from session_group.backends.select import count_gpus, why_no_gpu
from session_group.delta import Vocabulary, key_codes
from session_group.errors import ModelError, SettingsError
from session_group.features.schema import FeatureSchema
from session_group.group import SessionGroup, Source
from session_group.machine import allowed_cpus, usable_cores
from session_group.options import BackendName, GroupOptions
from session_group.plan import Brief, Packed, Plan
from session_group.scheduling.placement import check_cpus, rows_in_cache
from session_group.tensors import Array, quote

_log = logging.getLogger(__name__)
_WARMUP_NAMES = ("warmup.npz", "warmup.json", "warmup.jsonl")
_MAX_WARMUP_REQUESTS, _MAX_JUDGED_REQUESTS = 64, 4000
_MAX_LOAD_THREADS, _MAX_LOADS = 8, 4
_SESSIONS_A_GPU = 2  # while the GPU runs one's batch, the other copies its last out and stages its next


@dataclass(frozen=True)
class Setup:
    """What a model's folder and the `--set` flags say about how to serve it."""

    settings: ModelSettings
    warmup: Sequence[Arrays] = ()
    labels: Sequence[Array] = ()  # for each warm-up request, or for none
    triton: TritonModel | None = None
    warmup_is_log: bool = False
    schemas: tuple[FeatureSchema, ...] = ()  # of its feature sets, which decide what the item's side is
    choice: Choice = field(default_factory=Choice)

    def for_export(self, base: Base) -> "Setup":
        defaults = input_defaults(self.triton, base.export)
        if not self.warmup_is_log:
            return replace(self, warmup=[defaults | request for request in self.warmup]) if defaults else self
        kept = for_inputs(self.warmup, {value.name for value in base.export.model.graph.input} | defaults.keys())
        labels = [self.labels[position] for position in kept if self.labels]
        return replace(self, warmup=list(kept.values()), labels=labels, warmup_is_log=False)


class Builder:
    def __init__(self, loader: Loader, overrides: Mapping[str, Any], server: ServerSettings) -> None:
        self._loader, self._overrides, self._server = loader, overrides, server
        self.is_serving: Callable[[], bool] = lambda: False  # whether a load would take cores from requests
        # Held while a whole model is read, built or warmed. Hundreds at once would only fight over the GIL.
        self.loading = threading.BoundedSemaphore(_MAX_LOADS)

    def setup_stamp(self, listing: Listing, setup: Setup | None) -> Hashable:
        """Changes when a file that `read_setup` reads does."""
        named = setup.settings.warmup_file if setup and "warmup_file" not in self._overrides else None
        labels = setup.triton.label_files if setup and setup.triton else ()
        names = (*CONFIG_NAMES, TRITON_CONFIG, *labels, *([named] if named else _WARMUP_NAMES))
        return listing.choice_stamp(), *map(listing.file_stamp, names)

    def read_tiers(self, store: Store, listing: Listing) -> ModelSettings:
        """The settings as far as they say where tables and features are, which must be known before those load."""
        values = _read_config(store, listing) | dict(self._overrides)
        tiers = ModelSettings.of({name: values.get(name) for name in ("table_tiers", "remote_store", "hot_rows_bytes")})
        tiers.check_remote_store()
        return tiers

    def read_setup(self, store: Store | None, listing: Listing | None) -> Setup:
        """A lone export has no folder, and so only the flags."""
        values = _read_config(store, listing) if store and listing else {}
        triton, choice = None, listing.choice if listing else Choice()
        if store and listing and listing.file_stamp(TRITON_CONFIG):
            data, where = store.read(TRITON_CONFIG, MAX_CONFIG_BYTES + 1), f"{store}/{TRITON_CONFIG}"
            read = partial(read_triton_config, data, str(store), {*values, *self._overrides})
            found = self._with_usable_gpus(lambda gpus: read(Machine(self._cores, gpus), store.read))
            _log.log(logging.WARNING if found.unused else logging.INFO, "%s: %s", quote(where), found.describe())
            values, triton = values | found.values, found.model
        elif self._server.triton_compatible:
            triton = TritonModel()
        settings = ModelSettings.of(values | dict(self._overrides))
        check_cpus("update_cpus", settings.update_cpus, allowed_cpus())
        check_log_settings(settings)
        settings.check_remote_store()

        name = settings.warmup_file or (next(filter(listing.file_stamp, _WARMUP_NAMES), None) if listing else None)
        if name is None:
            return Setup(settings, triton=triton, choice=choice)
        lowered = (settings.precision, settings.table_precision) != ("fp32", "fp32")
        most = _MAX_JUDGED_REQUESTS if lowered else _MAX_WARMUP_REQUESTS
        where, requests, is_log = read_warmup(name, store, listing, "warmup_file" in self._overrides, most)
        if store and listing and FEATURES in listing.view.names() and not is_log:  # a log has whole requests
            from freshrank.processor.loading.warmup_features import with_features

            requests = with_features(store, requests, settings.feature_inputs)
        labels = [np.atleast_1d(request.pop(settings.label)) for request in requests if settings.label in request]
        if len(labels) not in (0, len(requests)) or any(array.dtype.kind not in "biuf" for array in labels):
            raise SettingsError(f"{where}: every request or none must have {quote(settings.label)}, as numbers")
        return Setup(settings, requests, labels if lowered else (), triton, is_log, choice=choice)

    def _with_usable_gpus(self, read: Callable[[int], TritonConfig]) -> TritonConfig:
        """`read` is told how many there are. Only the first that the file names is tried, since that takes memory."""
        if self._server.device == "cpu" or not (count := count_gpus()):
            return read(0)
        try:
            found = read(count)
        except SettingsError:
            if not why_no_gpu():
                raise
            return read(0)
        gpus = found.values.get("gpus")
        return read(0) if gpus and why_no_gpu(min(gpus[0], count - 1)) else found

    def plan(self, base: Base, setup: Setup) -> Plan:
        if schema := feature_schema(base.export.model):
            raise ModelError(
                f"this folder holds the features of {quote(schema.key)}; name the model's own, two levels above it"
            )
        settings, setup = setup.settings, setup.for_export(base)
        keyed = {name: vocabulary for vocabulary in base.vocabularies.values() for name in vocabulary.inputs}
        item_key, item_inputs = "", tuple[str, ...]()
        if setup.schemas:
            from freshrank.processor.loading.item_inputs import find_item_inputs

            kinds = {name: vocabulary.kind for name, vocabulary in keyed.items()}
            item_key, item_inputs = find_item_inputs(base.export, kinds, setup.schemas, settings, setup.warmup)
        brief = Brief(
            shared_inputs=settings.shared_inputs,
            keyed_inputs=tuple(keyed),
            initializer_inputs=default_ports(setup.triton, base.export),
            item_key=item_key,
            item_inputs=item_inputs,
            examples=tuple(map(Packed.of, _with_row_numbers(setup.warmup, keyed))),
            example_keys=tuple(Packed.of({n: key_codes(r[n]) for n in keyed if n in r}) for r in setup.warmup if keyed),
            labels=tuple(Packed.of({"": labels}) for labels in setup.labels),
            batching=settings.batching,
            precision=settings.precision,
            table_precision=settings.table_precision,
            max_score_error=settings.max_score_error,
            min_auc_share=settings.min_auc_share,
            tensorrt_rows=self.group_options(settings, "tensorrt").max_batch_rows
            if settings.backend == "tensorrt"
            else None,
        )
        return self._loader.plan(base.export, base.content_id + "/remote" * bool(base.remote), brief)

    def options(self, plan: Plan, settings: ModelSettings) -> tuple[GroupOptions, str]:
        """With the reason, if the model is on the CPU and nobody asked for that."""
        backend, why_cpu = choose_device(plan, settings, self._server.device)
        options = self.group_options(settings, backend)
        check_blend(plan, options)
        if backend == "cpu" and not settings.max_batch_rows:
            options = replace(options, max_batch_rows=rows_in_cache(plan.widest_row_bytes, options))
        return options, why_cpu

    @property
    def _cores(self) -> int:
        return max(1, usable_cores() - self._server.gateway_count)

    def group_options(self, settings: ModelSettings, backend: BackendName) -> GroupOptions:
        options = settings.group_options(
            backend, self._cores, self._server.state_dir, self._server.cache_dir or default_cache_dir()
        )
        if backend == "cpu" or options.sessions or options.cpusets:
            return options
        return replace(options, sessions=_SESSIONS_A_GPU * max(1, len(options.gpus)))

    def build(self, name: str, number: int, base: Base, setup: Setup) -> SessionGroup:
        """The group has its own copy of everything, and is not yet started."""
        if setup.settings.has_remote_tables and not base.remote:
            raise SettingsError("setting table_tiers: remote needs a model's folder, with the export as its version")
        setup = setup.for_export(base)
        plan = self.plan(base, setup)
        source = Source(
            number, plan, base.export.tensors, base.vocabularies, setup.warmup[:_MAX_WARMUP_REQUESTS], base.remote
        )
        settings = setup.settings
        options, why_cpu = self.options(plan, settings)
        group = self._group(source, options, base, setup)
        while options.backend == "cuda" and (reason := group.why_device_disagrees()):
            if options.tf32:
                change, remedy = dict[str, Any](tf32=False), "is tried without TF32"
            elif may_use_cpu(settings, self._server.device):
                change, remedy, why_cpu = {"backend": "cpu"}, "runs on the CPU", f"on the GPU {reason}"
            else:
                raise ModelError(
                    f"on the GPU it disagrees with the CPU, even without TF32: {reason}; set backend to cpu"
                )
            _log.warning("model %s %s, since on the GPU %s", quote(name), remedy, reason)
            del group
            gc.collect()  # so that the next one's tables have the room
            settings = settings.model_copy(update=change)
            options, _ = self.options(plan, settings)
            group = self._group(source, options, base, setup)
        for difference in group.differences if isinstance(group, TritonGroup) else ():
            _log.warning("model %s: %s", quote(name), difference)
        summary = [
            f"sessions: {len(group.sessions)}, on {options.backend}" + (f" ({why_cpu})" if why_cpu else ""),
            f"tables lifted: {len(plan.tables)}",
            f"inputs shared: {len(plan.shared)}",
            f"unbatched, since {plan.unbatched}" if plan.unbatched else "batched",
        ]
        if plan.lowering:
            summary.append(f"in low precision it {describe(plan.lowering.verdict)}")
        _log.info("model %s is built from version %d: %s", quote(name), number, "; ".join([*summary, *plan.notes]))
        return group

    def _group(self, source: Source, options: GroupOptions, base: Base, setup: Setup) -> SessionGroup:
        options = replace(options, hot_rows_bytes=setup.settings.hot_rows_share(one.key for one in setup.schemas))
        if not self.is_serving():
            options = replace(options, load_threads=min(usable_cores(), _MAX_LOAD_THREADS))
        if setup.triton:
            return TritonGroup(source, options, setup.triton, input_defaults(setup.triton, base.export))
        return SessionGroup(source, options)


def _read_config(store: Store, listing: Listing) -> dict[str, Any]:
    name = next(filter(listing.file_stamp, CONFIG_NAMES), None)
    return parse_config(store.read(name, MAX_CONFIG_BYTES + 1), f"{store}/{name}") if name else {}


def _with_row_numbers(requests: Sequence[Arrays], keyed: Mapping[str, Vocabulary]) -> list[Arrays]:
    """As the export itself takes them. A key that is not in the vocabulary, perhaps no longer, gets row 0."""
    mapped = [dict(request) for request in requests]
    for name, vocabulary in keyed.items() if requests else ():
        known = key_codes(vocabulary.keys)
        order = np.argsort(known)
        known, rows = np.append(known[order], 0), np.append(vocabulary.rows[order], 0)
        for request in (request for request in mapped if name in request):
            if request[name].size and request[name].dtype.kind not in ("OUS" if vocabulary.kind == "string" else "iu"):
                raise ModelError(f"input {quote(name)} of a warm-up request must hold {vocabulary.kind} keys")
            codes = key_codes(request[name])
            places = np.searchsorted(known[:-1], codes)
            request[name] = np.where(known[places] == codes, rows[places], 0)
    return mapped
