"""DeepRec's Processor configuration, as model settings. Every key is either mapped or named with the reason."""

import json
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote as percent_encode

import json5

from freshrank.config import notation
from freshrank.config.model import MAX_CONFIG_BYTES, ModelSettings
from freshrank.config.server import ServerSettings
from freshrank.files.text import decode_text
from session_group.delta import nearest
from session_group.errors import SettingsError
from session_group.machine import usable_cores
from session_group.tensors import quote

MAPPED = {
    "session_num": "sessions",
    "select_session_policy": "selection",
    "cpusets": "cpusets",
    "gpu_ids_list": "gpus",
    "intra_op_parallelism_threads": "threads",
    "warmup_file_name": "warmup_file",
}
REDIS = ("feature_store_type", "redis_url", "redis_password")
_REASONS = {
    "each session always has its own threads": "use_per_session_threads",
    "each GPU session always has its own stream": "use_multi_stream",
    "a session runs one operator at a time": "inter_op_parallelism_threads enable_inline_execute",
    "OpenMP is not used": "omp_num_threads kmp_blocktime",
    "updates have a thread of their own, which update_cpus pins": (
        "model_update_inter_threads model_update_intra_threads"
    ),
    "an ONNX model has one signature": "signature_name",
    "/api/predict always takes protobuf": "serialize_protocol",
    "the server is not ready until its models have loaded": "init_timeout_minutes",
    "models come from PATH, a folder or an s3:// URL": "model_store_type checkpoint_dir savedmodel_dir",
    "S3 stores are set by the AWS_* environment variables": "oss_endpoint oss_access_id oss_access_key",
    "the remote tier has no thread pools or lock to set": "read_thread_num update_thread_num lock_timeout",
    "tables are not sharded": "shard_embedding embedding_names shard_instance_count id_type",
    "tables go on disk by table_tiers and --state-dir": "ev_storage_type ev_storage_path ev_storage_size",
    "TensorFlow timelines are not written; the admin port has the timings": (
        "timeline_start_step timeline_interval_step timeline_trace_count timeline_path"
    ),
}
UNUSED = {key: reason for reason, keys in _REASONS.items() for key in keys.split()}
_REDIS_ADDRESS = re.compile(r"(?:redis://)?(?P<host>[\w.-]+|\[[0-9a-f:]+\])(?::(?P<port>\d{1,5}))?/?", re.A | re.I)
_REDIS_DATABASE = 2  # DeepRec takes 0 and 1, and may still be serving from them
_WARMUP_SUFFIXES = (".npz", ".json", ".jsonl", ".csv", ".parquet")
# DeepRec's manual shows the file with `#` comments, which JSON5 lacks. The group skips strings and other comments.
_HASH_COMMENT = re.compile(r"""("(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?|//.*|(?s:/\*.*?(?:\*/|\Z)))|#.*""")
_log = logging.getLogger(__name__)


def translate(path: Path, settings: ServerSettings) -> list[str]:
    """The settings as `--set` takes them. Each key is logged, but only some with values: others are secrets."""
    try:
        return _translate(_read(path), max(1, usable_cores() - settings.gateway_count))
    except SettingsError as error:
        raise SettingsError(f"--deeprec-config {quote(str(path))}: {error}") from None


def _translate(config: dict[str, Any], cores: int) -> list[str]:
    config = {key: value for key, value in config.items() if value not in (None, "")}
    if not config.keys() & {*MAPPED, *REDIS, *UNUSED}:
        raise SettingsError("it holds none of DeepRec's settings, such as session_num")
    values, unused = {}, dict(_unused(config))
    for key, setting in MAPPED.items():
        if key in config and key not in unused:
            try:
                values[setting] = getattr(ModelSettings.of({setting: config[key]}), setting)
            except SettingsError as error:
                raise SettingsError(f"{key}: {error}") from None
    if "sessions" in values and "gpus" in values:
        values["sessions"] *= len(values["gpus"]) or 1  # DeepRec's number is for each GPU
    if "threads" in values:
        if "cpusets" in values:
            del values["threads"]
            unused["intra_op_parallelism_threads"] = "each session has a thread for each CPU of its cpuset"
        else:
            # DeepRec's number is a pool that idle sessions leave to the others; here each session owns its threads.
            sessions = values.get("sessions", 1)
            pool = values["threads"] * (sessions if config.get("use_per_session_threads") in (True, "true") else 1)
            values["threads"] = max(1, min(pool, cores) // sessions)
    texts = {setting: f"{setting}={json.dumps(value, ensure_ascii=False)}" for setting, value in values.items()}
    for key, setting in MAPPED.items():
        if setting in texts:
            _log.info("--deeprec-config: %s becomes %s", key, texts[setting])
    remote = _remote_tier(config) if _uses_redis(config) else []
    for key, why in unused.items():
        _log.warning("--deeprec-config: %s does not apply: %s", key, why)
    return [*texts.values(), *remote]


def _uses_redis(config: dict[str, Any]) -> bool:
    return bool(notation.word(config.get("feature_store_type")) == "redis")


def _remote_tier(config: dict[str, Any]) -> list[str]:
    """No message shows `redis_url` as it was written, since somebody may have put the password in it."""
    match = _REDIS_ADDRESS.fullmatch(str(config.get("redis_url", "")).strip())
    if not match or not 0 < (port := int(match["port"] or 6379)) < 2**16:
        raise SettingsError("feature_store_type is redis, so redis_url must be HOST:PORT, with no password or database")
    address, login = f"{match['host']}:{port}/{_REDIS_DATABASE}", ""
    _log.info("--deeprec-config: feature_store_type becomes table_tiers=remote")
    _log.info("--deeprec-config: redis_url becomes remote_store=redis://%s", address)
    if "redis_password" in config:
        login = f":{percent_encode(str(config['redis_password']), safe='', errors='replace')}@"
        _log.info("--deeprec-config: redis_password becomes the password of remote_store")
    return ["table_tiers=remote", f"remote_store={json.dumps(f'redis://{login}{address}')}"]


def _unused(config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if key in UNUSED:
            yield key, UNUSED[key]
        elif key in REDIS:
            if not _uses_redis(config):
                yield key, "each replica holds its own tables, unless feature_store_type is redis"
        elif key not in MAPPED:
            yield quote(key), f"it is not a known DeepRec setting; {nearest(key, [*MAPPED, *REDIS, *UNUSED])}"
        elif key == "warmup_file_name" and not str(value).lower().endswith(_WARMUP_SUFFIXES):
            yield key, "warm-up requests are generated, or read from warmup.json or warmup.npz in the model's folder"
        elif key == "intra_op_parallelism_threads" and value in (0, "0"):
            yield key, "0 leaves the choice to the server"


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
        if len(data) > MAX_CONFIG_BYTES:
            raise SettingsError(f"it is over the limit of {MAX_CONFIG_BYTES} bytes")
        config = _parse(decode_text(data))
        # A PAI-EAS service description holds the settings under this key, as an object or as text.
        if isinstance(config, dict) and isinstance(inner := config.get("model_config"), dict | str):
            config = _parse(inner) if isinstance(inner, str) else inner
    except OSError as error:
        raise SettingsError(f"it cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"it is not JSON: {str(error).replace('<string>:', 'line ')}") from None
    if not isinstance(config, dict):
        raise SettingsError('it must hold one JSON object, such as {"session_num": 2}')
    return config


def _parse(text: str) -> Any:
    text = _HASH_COMMENT.sub(r"\1", text.replace("\r\n", "\n").replace("\r", "\n"))
    return json5.loads(text, object_pairs_hook=_object)


def _object(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if values.setdefault(notation.word(key), value) != value:
            raise SettingsError(f"it sets {quote(key)} twice, to different values")
    return values
