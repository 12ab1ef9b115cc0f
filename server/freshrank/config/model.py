"""One model's settings: `config.yaml` in its folder, under the server's `--set` flags."""

import io
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from freshrank.config import notation
from freshrank.config.remote_url import check_client, checked_url
from freshrank.config.server import describe_problems
from freshrank.files.text import decode_text
from session_group.delta import MAX_TABLE_ROWS, nearest
from session_group.errors import SettingsError
from session_group.options import (
    FEATURE_TABLES,
    BackendName,
    Fill,
    GroupOptions,
    Selection,
    Tier,
    UnknownIds,
    choice_for,
)
from session_group.plan import Precision, TablePrecision
from session_group.tensors import quote

CONFIG_NAMES = ("config.yaml", "config.yml")
MAX_CONFIG_BYTES = 2**20
_DEEPREC_POLICIES = {"rr": "round_robin", "mod": "by_connection"}


def _policy(value: Any) -> Any:
    return _DEEPREC_POLICIES.get(notation.word(value), notation.word(value)) if isinstance(value, str) else value


_Word = BeforeValidator(notation.word)
_Numbers = Annotated[tuple[int, ...], BeforeValidator(notation.numbers)]
_Bytes = Annotated[int | None, BeforeValidator(notation.byte_count), Field(gt=0)]
_Key = Annotated[int, Field(strict=True, ge=-(2**63), lt=2**63)] | Annotated[str, Field(strict=True, max_length=4096)]


def _by_pattern(value: Any) -> dict[str, Any]:
    """As `notation.by_input`, but with text left as it was written."""
    if isinstance(value, dict):
        return {str(pattern): choice for pattern, choice in value.items()}
    return {} if value is None else {"*": value}


def _by_head(value: Any) -> Any:
    return {str(head): weight for head, weight in value.items()} if isinstance(value, dict) else value


class ModelSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    shared_inputs: Annotated[tuple[str, ...] | None, BeforeValidator(notation.names)] = Field(
        None,
        description="Names or globs of the user's inputs, whose work is done once for each user. By default, the "
        "inputs that have one row beside longer ones in every warm-up request.",
    )
    warmup_file: str | None = Field(
        None,
        description="Sample requests, or a prediction log's file or folder, in the model's folder. By default "
        "`warmup.npz`, `.json` or `.jsonl`.",
    )
    backend: Annotated[Literal["auto", "cpu", "cuda", "tensorrt"], _Word] = Field(
        "auto", description="`cpu`, `cuda` or `tensorrt`; `auto` follows the server's `--device`."
    )
    tf32: bool = Field(True, description="Whether the `cuda` backend may use TF32 for FP32 matrix products.")
    cuda_graphs: bool = Field(True, description="Whether GPU sessions capture their batches as CUDA graphs.")
    tensorrt_min_nodes: int = Field(3, ge=1, le=2**20, description="The fewest nodes in a TensorRT partition.")
    tensorrt_excluded_ops: Annotated[tuple[str, ...], BeforeValidator(notation.names)] = Field(
        (), description="ONNX operator types to keep out of TensorRT, such as `Softmax`."
    )
    tensorrt_workspace_bytes: Annotated[int, BeforeValidator(notation.byte_count)] = Field(
        2**30, gt=0, le=2**40, description="The most scratch memory for a TensorRT engine, such as `2GiB`."
    )
    sessions: int | None = Field(
        None,
        ge=1,
        le=1024,
        description="By default one for each cpuset, else two for each GPU, else one for each free core.",
    )
    threads: int | None = Field(
        None, ge=1, le=1024, description="Threads in each CPU session. By default the size of its cpuset, else 1."
    )
    cpusets: Annotated[tuple[tuple[int, ...], ...], BeforeValidator(notation.number_sets)] = Field(
        (), description="The CPUs of each session, such as `0-3;4-7`. By default sessions are not pinned."
    )
    gpus: _Numbers = Field((), description="The GPUs that sessions are dealt to. By default GPU 0.")
    selection: Annotated[Selection, BeforeValidator(_policy)] = Field(
        "least_busy", description="How a request finds a session: `least_busy`, `round_robin` or `by_connection`."
    )
    batching: bool = Field(True, description="Whether requests may be batched, when the model's rows are independent.")
    pad_inputs: Annotated[dict[str, _Key | float], BeforeValidator(_by_pattern)] = Field(
        {},
        description="The inputs whose [lengths may be padded](models.md#padding-lengths), as a mapping from globs to "
        'the value that the model masks, such as `{"hist_*": 0}`. By default none.',
    )
    pad_lengths: Annotated[tuple[Annotated[int, Field(ge=2)], ...], BeforeValidator(notation.numbers)] = Field(
        GroupOptions.pad_lengths, min_length=1, max_length=4, description="Up to four lengths that they are padded to."
    )
    max_batch_rows: int | None = Field(
        None,
        ge=1,
        le=2**20,
        description="The most rows in a batch; more are split. By default 4,096 on a GPU, and 1,024 on a CPU, or "
        "down to 64 if the model's values would outgrow the cache.",
    )
    max_batch_bytes: Annotated[int, BeforeValidator(notation.byte_count)] = Field(
        2**30,
        ge=2**20,
        le=2**44,
        description="The most memory for the rows that a batch looks up, and for the values that the model computes "
        "on a CPU, such as `2GiB`. A request that needs more runs in pieces, or is refused if it cannot.",
    )
    max_request_rows: int = Field(2**20, ge=1, le=2**24, description="The most rows in a request.")
    max_queued_requests: int = Field(
        4096, ge=1, le=2**20, description="Beyond this many waiting, requests are refused."
    )
    max_queue_s: float = Field(1, gt=0, le=30, description="Beyond this much waiting work, requests are refused.")
    latency_target_ms: Annotated[float | None, BeforeValidator(notation.milliseconds)] = Field(
        None,
        gt=0,
        le=3.6e6,
        description="A deadline for every request, such as `50ms`. A caller may set an earlier one.",
    )
    max_batch_s: float = Field(60, gt=0, description="A batch that runs for longer turns liveness false.")
    precision: Annotated[Precision, _Word] = Field(
        "fp32", description="Of the dense layers: `fp32`, `int8` on a CPU or TensorRT, or `fp16` or `bf16` on a GPU."
    )
    table_precision: Annotated[TablePrecision, _Word] = Field(
        "fp32", description="Of the tables in memory: `fp32`, `fp16`, or `int8` with a scale for each row."
    )
    max_score_error: float = Field(
        0.01, gt=0, description="Without labels, the mean change of a score that low precision may cause."
    )
    min_auc_share: float = Field(
        0.999, gt=0, le=1, description="With labels, the share of FP32's AUC that it must keep."
    )
    label: str = Field("label", description="The array in the warm-up file that holds labels, if there is one.")
    table_tiers: Annotated[dict[str, Tier], BeforeValidator(notation.by_input)] = Field(
        {},
        description="`auto` (the default), `gpu`, `ram`, `disk` or `remote`: one word, or a mapping from table globs "
        "to words. `features/KEY` names a feature set, which is in RAM unless it is `remote`.",
    )
    remote_store: Annotated[str, AfterValidator(checked_url)] | None = Field(
        None,
        repr=False,
        description="The Valkey or Redis of [the remote tier](remote-tables.md), such as `redis://valkey:6379`.",
    )
    hot_rows_bytes: Annotated[int, BeforeValidator(notation.byte_count)] = Field(
        2**28,
        ge=0,
        le=2**40,
        description="The most memory for the most used rows, keys and features of the remote tier, such as `4GiB`. "
        "Each GPU keeps as much of the tables that are in RAM or on disk.",
    )
    gpu_memory_budget_bytes: _Bytes = Field(
        None, description="The most GPU memory for one export's tables at load. By default 80% of what is free."
    )
    unknown_ids: Annotated[dict[str, UnknownIds], BeforeValidator(notation.by_input)] = Field(
        {}, description="`error` (the default), `zeros` or `default`: one word, or a mapping from input globs to words."
    )
    default_row: Annotated[
        dict[str, Annotated[int, Field(ge=0, le=MAX_TABLE_ROWS)]], BeforeValidator(notation.by_input)
    ] = Field({}, description="The row that `unknown_ids: default` reads, 0 unless set: one number, or a mapping.")
    padding_key: Annotated[dict[str, _Key], BeforeValidator(_by_pattern)] = Field(
        {}, description='The key that pads a keyed input, such as `""` or `-1`: one key, or a mapping from input globs.'
    )
    padding_row: Annotated[
        dict[str, Annotated[int, Field(ge=-MAX_TABLE_ROWS, le=MAX_TABLE_ROWS)]], BeforeValidator(_by_pattern)
    ] = Field({}, description="The id that the model gets for `padding_key`, 0 unless set: one number, or a mapping.")
    feature_inputs: dict[str, Fill] = Field(
        {},
        description="For inputs that are not named after their [feature](features.md) column, where each comes from, "
        "such as `{watched_genres: {key: item_id, column: genre, by: watched}}`.",
    )
    item_store_bytes: Annotated[int, BeforeValidator(notation.byte_count)] = Field(
        2**28,
        ge=0,
        le=2**40,
        description="The most memory for [what is computed from each item alone](recommending.md), such as `1GiB`. "
        "0 keeps nothing.",
    )
    top_k_weights: Annotated[dict[str, float], BeforeValidator(_by_head)] = Field(
        {},
        max_length=64,
        description="Makes `top_k` rank by a [blend](recommending.md) of outputs, such as `{click: 1, buy: 5}`.",
    )
    top_k_blend: Annotated[Literal["sum", "product"], _Word] = Field(
        "sum",
        description="That blend is a weighted `sum`, or the `product` of the outputs to the power of the weights.",
    )
    max_score_drift: float | None = Field(
        None, ge=0, description="Refuses a version whose sample scores move from its parent's by more, on average."
    )
    retained_versions: int = Field(2, ge=1, le=64, description="How many versions can be asked for by number.")
    version_labels: Annotated[
        dict[str, Annotated[int, Field(ge=0, lt=2**63)] | Literal["latest"]], BeforeValidator(_by_head)
    ] = Field(
        {},
        max_length=64,
        description="Names by which [TensorFlow Serving's callers](tensorflow-serving.md) ask for versions, such as "
        "`{stable: 3, canary: latest}`.",
    )
    signature_names: Annotated[tuple[str, ...], BeforeValidator(notation.names)] = Field(
        (), max_length=64, description="Signatures that those callers may name besides `serving_default`."
    )
    update_cpus: _Numbers = Field((), description="The CPUs for loading and applying updates. By default any.")
    memory_budget_bytes: _Bytes = Field(
        None, description="The most RAM for one export's tables and keys, such as `8GiB`. By default what is free."
    )
    prediction_log: str | None = Field(
        None, description="A folder or `s3://` URL to log requests and their answers to, as Parquet. By default none."
    )
    prediction_log_sample: Annotated[float, BeforeValidator(notation.fraction)] = Field(
        1, ge=0, le=1, description="The fraction of requests that is logged."
    )
    prediction_log_exclude: Annotated[tuple[str, ...], BeforeValidator(notation.names)] = Field(
        (), description="Names or globs of inputs to leave out of the log."
    )
    prediction_log_interval_s: float = Field(
        10, ge=0.1, le=3600, description="How long a logged request may wait for its file to be written."
    )

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "ModelSettings":
        for key in values:
            if key not in cls.model_fields:
                raise SettingsError(f"there is no setting {quote(key)}; {nearest(key, cls.model_fields)}")
        try:
            settings = cls(**{key: value for key, value in values.items() if value is not None})
        except ValidationError as error:
            raise SettingsError(describe_problems(error)) from None
        on_cuda = settings.backend == "cuda" or (settings.gpus and settings.backend != "tensorrt")
        if settings.precision == "int8" and on_cuda:
            raise SettingsError("setting precision: int8 runs on the CPU or with backend tensorrt; on CUDA use fp16")
        if settings.precision in ("fp16", "bf16") and settings.backend == "cpu":
            raise SettingsError(f"setting precision: {settings.precision} needs a GPU; on the CPU use int8")
        return settings

    @property
    def gpu_backend(self) -> BackendName:
        return "cuda" if self.backend in ("auto", "cpu") else self.backend

    @property
    def has_remote_tables(self) -> bool:
        return any(tier == "remote" and not name.startswith(FEATURE_TABLES) for name, tier in self.table_tiers.items())

    def check_remote_store(self) -> None:
        """Once the flags and the file are put together, since each may give one of the two."""
        if "remote" in self.table_tiers.values():
            if not self.remote_store:
                raise SettingsError("setting table_tiers: remote needs the setting remote_store, as redis://HOST:PORT")
            check_client()

    def has_remote_features(self, key: str) -> bool:
        return choice_for(self.table_tiers, FEATURE_TABLES + key, "auto") == "remote"

    def hot_rows_share(self, keys: Iterable[str]) -> int:
        """The tables together, and each remote one among the feature sets of these keys, get equal shares."""
        return self.hot_rows_bytes // max(1, self.has_remote_tables + sum(map(self.has_remote_features, keys)))

    def group_options(
        self, backend: BackendName, cores: int, state_dir: Path | None, cache_dir: Path | None = None
    ) -> GroupOptions:
        same = GroupOptions.__dataclass_fields__.keys() & type(self).model_fields.keys()
        values: dict[str, Any] = {name: getattr(self, name) for name in same} | {
            "backend": backend,
            "cores": cores,
            "state_dir": state_dir,
            "cache_dir": cache_dir,
        }
        values["max_batch_rows"] = self.max_batch_rows or (1024 if backend == "cpu" else 4096)
        return GroupOptions(**values)


def parse_overrides(flags: Sequence[str]) -> dict[str, Any]:
    """`KEY=VALUE` texts, checked. `KEY.PATTERN=VALUE` sets one entry of a mapping."""
    values: dict[str, Any] = {}
    for flag in flags:
        name, equals, text = flag.partition("=")
        if not equals:
            raise SettingsError(f"--set takes KEY=VALUE, not {quote(flag.rpartition('@')[2])}")
        key, dot, pattern = name.strip().partition(".")
        key, value = notation.word(key), notation.flag_value(text)
        values[key] = _by_pattern(values.get(key)) | {pattern: value} if dot else value
    ModelSettings.of(values)
    return values


def parse_config(data: bytes, where: str) -> dict[str, Any]:
    if len(data) > MAX_CONFIG_BYTES:
        raise SettingsError(f"{where} is over the limit of {MAX_CONFIG_BYTES} bytes")
    try:
        values = yaml.load(io.StringIO(decode_text(data)), _Loader)  # of a stream, an error quotes no line or password
    except notation.YAML_ERRORS as error:
        hint = "; put quotes round a value that starts with *" if "alias" in str(error) else ""
        problem = " ".join(str(error).replace('in "<file>",', "at").split())
        raise SettingsError(f"{where} is not YAML: {problem[:300]}{hint}") from None
    if not isinstance(values, dict | None):
        raise SettingsError(f"{where} must hold lines of the form `key: value`")
    keys = [notation.word(str(key)) for key in values or {}]
    if repeated := [key for key, count in Counter(keys).items() if count > 1]:
        raise SettingsError(f"{where} sets {quote(repeated[0])} more than once")
    return dict(zip(keys, (values or {}).values(), strict=True))


class _Loader(yaml.SafeLoader):
    """Refuses what PyYAML would take in silence: a repeated key, and aliases, which can expand without bound."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("an alias is not allowed")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str):
                if key.value in seen:
                    raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {quote(key.value)}")
                seen.add(key.value)
        return super().construct_mapping(node, deep)
