"""What the processor says about its models, for the transports, the admin port and the metrics."""

from typing import Literal

from msgspec import Struct

ROUTE_PLATFORM = "route"


class TensorMetadata(Struct, frozen=True, omit_defaults=True):
    name: str
    datatype: str
    shape: tuple[int, ...]  # -1 for a free size
    optional: bool = False  # an input that may be left out, given the model's feature sets


class ModelMetadata(Struct, frozen=True, omit_defaults=True):
    name: str
    versions: tuple[str, ...]  # those that can be asked for, oldest first
    platform: str
    inputs: tuple[TensorMetadata, ...]
    outputs: tuple[TensorMetadata, ...]
    # The settings of these names, which only TensorFlow Serving's protocol reads.
    version_labels: dict[str, int | Literal["latest"]] = {}
    signature_names: tuple[str, ...] = ()


class Refusal(Struct, frozen=True):
    version: int
    cause: str  # one of a few fixed words, fit for a metric's label
    reason: str
    time: float  # seconds since the Unix epoch


class Served(Struct, frozen=True):
    version: int
    time: float  # when it began to serve, in seconds since the Unix epoch
    lag_s: float | None  # since its commit was written; None for the versions found at the start
    written: float = 0  # when its commit was, which is the time in `freshrank history`
    reloaded_at: float | None = None  # when it was last loaded again, under changed settings


class SessionStatus(Struct, frozen=True):
    device: str
    cpuset: tuple[int, ...]  # empty if not pinned
    threads: int
    batches: int
    requests: int
    rows: int
    busy_s: float
    device_bytes: int | None = None  # of tables on its GPU, which the sessions there share
    exact_rows: int = 0  # answered in FP32 on the CPU, since low precision or the GPU could not answer them


class TableStatus(Struct, frozen=True):
    name: str
    rows: int
    bytes: int
    tier: str = "ram"


class LogStatus(Struct, frozen=True):
    """Of a model's prediction log. The counts are since the start."""

    location: str  # the model's folder of the log; empty if the log has been turned off
    written_rows: int
    written_files: int
    pending_rows: int  # taken, and not yet in a file
    dropped_rows: dict[str, int]  # by cause: `queue_full`, `store` or `encoding`
    problem: str  # why rows were last dropped by the writer; empty again once a file is written


class RemoteStatus(Struct, frozen=True):
    """Of a model's tables, or of one feature set, in a remote store. The counts are since its last whole load."""

    part: str  # `tables` or `features/KEY`
    store: str  # without a password
    base: int  # the version up to which changes have been left to the store
    changed_bytes: int  # of the later ones
    hits: int
    misses: int
    cached: int  # rows and keys
    cached_bytes: int
    limit_bytes: int
    fetches: int
    fetch_s: float
    failures: int
    problem: str  # why the last fetch failed; else empty


class FeatureStatus(Struct, frozen=True):
    key: str
    version: int | None  # None if no version of the set has loaded
    keys: int
    columns: tuple[str, ...]
    bytes: int  # reserved for its values and keys
    served_at: float | None  # when `version` began to serve, in seconds since the Unix epoch
    update_lag_s: float | None  # from its commit being written until then; None for the one found at the start
    updates: int
    unknown_keys: int  # that requests have asked for, since the start
    reason: str  # a problem with its folder; else empty
    refusals: tuple[Refusal, ...]  # the latest few, oldest first
    refusal_counts: dict[str, int]


class ItemStatus(Struct, frozen=True):
    """The item stores of a model's retained exports. The counts of items are since the start."""

    hits: int = 0
    misses: int = 0
    entries: int = 0
    bytes: int = 0
    limit_bytes: int = 0  # of the newest export's store
    why_off: str = ""  # if the newest export has none
    skipped: int = 0  # in rankings of a whole catalogue, since they could not be looked up


class ModelStatus(Struct, frozen=True):
    name: str
    state: Literal["loading", "ready", "failed"]
    reason: str  # why it is not ready, or why its repository cannot be read; else empty
    version: int | None = None
    retained: tuple[int, ...] = ()
    served_at: float | None = None  # when `version` began to serve, in seconds since the Unix epoch
    update_lag_s: float | None = None  # from its commit being written until then
    updates: int = 0  # versions served since the start
    refusals: tuple[Refusal, ...] = ()  # the latest few, oldest first
    refusal_counts: dict[str, int] = {}  # by cause, since the start
    unknown_ids: dict[str, int] = {}  # by input, since the start
    queued_requests: int = 0
    table_bytes: int = 0  # reserved for the tables and keys of all retained versions
    sessions: tuple[SessionStatus, ...] = ()
    tables: tuple[TableStatus, ...] = ()
    history: tuple[Served, ...] = ()  # the latest few and all that are retained, each once, oldest first
    refused_versions: int = 0  # since the start, each counted once however often it was tried
    inputs: tuple[TensorMetadata, ...] = ()
    outputs: tuple[TensorMetadata, ...] = ()
    shared_inputs: tuple[str, ...] = ()  # computed once for each user
    keyed_inputs: tuple[str, ...] = ()
    features: tuple[FeatureStatus, ...] = ()
    item_store: ItemStatus | None = None  # if it has features
    prediction_log: LogStatus | None = None
    remote: tuple[RemoteStatus, ...] = ()
