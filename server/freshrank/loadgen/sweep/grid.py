"""A sweep's axes, as people write them in a file or in flags, and the points that they span."""

import itertools
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import msgspec
from msgspec.structs import replace

from freshrank.config import notation
from freshrank.config.model import MAX_CONFIG_BYTES, ModelSettings, parse_config
from freshrank.files.text import decode_text
from freshrank.loadgen.endpoint import spelled
from freshrank.loadgen.spec import Spec
from session_group.delta import nearest
from session_group.errors import SettingsError
from session_group.tensors import quote

Point: TypeAlias = dict[str, Any]
Axes: TypeAlias = dict[str, list[Any]]

MAX_POINTS = 1000
MAX_GPUS = 64
LOAD_AXES = ("candidates", "qps")  # what callers send, as opposed to how the model is served
_RUN_OPTIONS = {"scenario": str, "protocol": str, "latency_ms": float, "duration_s": float, "warmup_s": float}
_RUN_OPTIONS |= {"samples": int, "seed": int}
_ALIASES = {"batch_size": "max_batch_rows", "duration": "duration_s", "warmup": "warmup_s"}
_THOUSANDS = re.compile(r"(?<![\d.])\d{1,3},0\d\d(?!\d)")


def read_sweep_file(path: Path) -> tuple[Axes, dict[str, Any]]:
    """YAML or JSON: the axes, and the options of every run."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
        if len(data) <= MAX_CONFIG_BYTES:  # YAML forbids the tabs that editors indent JSON with
            text = decode_text(data).replace("\t", " ").replace("\xa0", " ")
            _refuse_thousands(str(path), re.sub(r"#.*", "", text))
            data = text.encode()
    except OSError as error:
        raise SettingsError(f"cannot read the sweep file {quote(str(path))}: {error.strerror}") from None
    except UnicodeError:
        raise SettingsError(f"the sweep file {quote(str(path))} is not UTF-8 or UTF-16; save it as UTF-8") from None
    given = parse_config(data, str(path))
    values = {_ALIASES.get(key, key): value for key, value in given.items()}
    if len(values) < len(given):
        raise SettingsError(f"{path} sets one thing under two names; keep one of each: {_ALIASES}")
    if empty := [key for key, value in given.items() if value is None]:
        raise SettingsError(f"{path}: {quote(empty[0])} has no value; give one, or remove the line")
    try:
        options = {name: _option(name, values.pop(name)) for name in _RUN_OPTIONS if name in values}
        return read_axes(values), options
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from None


def read_axes(given: Mapping[str, Any]) -> Axes:
    """Each value is checked alone. Values that do not go together make a point that fails."""
    axes, known = {}, [*LOAD_AXES, *ModelSettings.model_fields]
    for key, values in given.items():
        name = _ALIASES.get(notation.word(key), notation.word(key))
        if name not in known:
            raise SettingsError(f"there is no axis {quote(key)}; {nearest(name, [*known, *_ALIASES, *_RUN_OPTIONS])}")
        if isinstance(values, str):
            _refuse_thousands(name, values)
            values = [part.strip() for part in re.split(r"[,;]", values.strip().strip("[]")) if part.strip()]
        values = values if isinstance(values, list) else [values]
        if not values or len(values) > MAX_POINTS:
            raise SettingsError(f"axis {name} has {len(values)} values; give from 1 to {MAX_POINTS}")
        checked = [_value(name, value) for value in values]
        axes[name] = [value for place, value in enumerate(checked) if value not in checked[:place]]
    return axes


def points_of(axes: Axes) -> list[Point]:
    if (count := math.prod(map(len, axes.values()))) > MAX_POINTS:
        raise SettingsError(f"the grid has {count} points, over the limit of {MAX_POINTS}; give fewer values")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def model_settings_of(point: Point) -> dict[str, Any]:
    """On the grid, `gpus` is how many to use; in a model's settings it is which."""
    values = {name: value for name, value in point.items() if name not in LOAD_AXES}
    if "gpus" in values:
        count, backend = values["gpus"], values.get("backend", "auto")
        if backend != "auto" and (backend == "cpu") != (count == 0):
            raise SettingsError(f"backend {backend} cannot run on {count} GPUs")
        values |= {"gpus": list(range(count)), "backend": backend if count else "cpu"}
    return values


def spec_of(base: Spec, point: Point) -> Spec:
    load = {name: point[name] for name in LOAD_AXES if name in point}
    return with_settings(replace(base, **load), model_settings_of(point))


def with_settings(spec: Spec, settings: Mapping[str, Any]) -> Spec:
    texts = [f"{name}={msgspec.json.encode(value).decode()}" for name, value in settings.items()]
    return replace(spec, overrides=(*spec.overrides, *texts))


def shown(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def label_of(point: Point) -> str:
    return " ".join(f"{name}={shown(value)}" for name, value in point.items()) or "defaults"


def _refuse_thousands(where: str, text: str) -> None:
    if match := _THOUSANDS.search(text):
        raise SettingsError(f"{where}: commas separate values, so write {quote(match[0])} without one")


def _value(name: str, value: Any) -> Any:
    if name == "candidates":
        return Spec(target="", candidates=str(value).strip()).candidates
    if name == "qps":
        rate = Spec(target="", qps=_convert(name, value, float)).qps or 0.0
        return int(rate) if rate.is_integer() else rate
    if name == "gpus":
        if not 0 <= (count := _convert(name, value, int)) <= MAX_GPUS:
            raise SettingsError(f"gpus is {count}; it is how many GPUs to use, from 0 to {MAX_GPUS}")
        return count
    if value is None or (isinstance(value, bool) and name != "batching"):
        raise SettingsError(f"axis {name} has the value {shown(value)}; give values that the setting takes")
    checked = getattr(ModelSettings.of({name: value}), name)
    return msgspec.json.decode(msgspec.json.encode(checked))


def _option(name: str, value: Any) -> Any:
    try:
        value = notation.milliseconds(value) if name == "latency_ms" else value
    except ValueError as error:
        raise SettingsError(f"{name}: {error}") from None
    return _convert(name, spelled(value) if _RUN_OPTIONS[name] is str else value, _RUN_OPTIONS[name])


def _convert(name: str, value: Any, kind: type) -> Any:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        wanted = {int: "a whole number", float: "a number", str: "a word"}[kind]
        raise SettingsError(f"{name} is {quote(str(value))}; it must be {wanted}") from None
