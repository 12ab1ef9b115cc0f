"""Triton's configuration, statistics and repository calls. Each answer fits both JSON and the message."""

from collections.abc import Iterable
from typing import Any

from freshrank.api import protocol
from freshrank.service.interface import Service, Statistics
from freshrank.service.status import TensorMetadata
from session_group.errors import InvalidRequestError
from session_group.tensors import quote

_STATES = {"ready": "READY", "loading": "LOADING", "failed": "UNAVAILABLE", "": ""}


async def model_config(service: Service, model: str, version: str) -> dict[str, Any]:
    metadata = await service.metadata(model, protocol.parse_version(version))
    size = await service.max_batch_size(model)
    return {
        "name": metadata.name,
        "platform": metadata.platform,
        "backend": "onnxruntime",
        "max_batch_size": min(size, 2**31 - 1),
        "input": [_port(tensor, size > 0) for tensor in metadata.inputs],
        "output": [_port(tensor, size > 0) for tensor in metadata.outputs],
    }


async def statistics(service: Service, model: str, version: str) -> dict[str, Any]:
    number = protocol.parse_version(version) if model else None
    if model:
        await service.metadata(model, number)  # raises unless it serves
    return {
        "model_stats": [
            _statistics(summary.name, one.versions[-1] if number is None else number, one)
            for summary in await service.summaries()
            for one in summary.statistics
            if model in ("", summary.name) and number in (None, *one.versions)
        ]
    }


async def repository_index(service: Service, only_ready: bool) -> list[dict[str, str]]:
    return [
        {"name": model.name, "version": str(version), "state": _STATES[model.state], "reason": model.reason}
        for model in sorted(await service.summaries(), key=lambda model: model.name)
        for version in model.versions or ([] if only_ready else [""])
    ]


async def control_model(service: Service, model: str, load: bool, parameters: Iterable[str]) -> None:
    """No model depends on another, so `unload_dependents` changes nothing."""
    for name in parameters:
        if load or name != "unload_dependents":
            raise InvalidRequestError(
                f"parameter {quote(name)} is not supported: a model's files and settings come only from the repository"
            )
    await service.control(model, load)


def _port(tensor: TensorMetadata, batched: bool) -> dict[str, Any]:
    datatype = "STRING" if tensor.datatype == "BYTES" else tensor.datatype
    dims = tensor.shape[1:] or (1,) if batched else tensor.shape
    port = {"name": tensor.name, "data_type": f"TYPE_{datatype}", "dims": dims}
    return port | {"optional": True} if tensor.optional else port


def _statistics(model: str, version: int, totals: Statistics) -> dict[str, Any]:
    total_s, queue_s, compute_s = totals.stage_s
    return {
        "name": model,
        "version": str(version),
        "last_inference": round(totals.last_answer * 1000),
        "inference_count": totals.rows,
        "execution_count": totals.executions,
        "inference_stats": {
            "success": _duration(totals.answered, total_s),
            "fail": _duration(sum(totals.failures.values()), totals.failed_s),
            "queue": _duration(totals.answered, queue_s),
            **_compute(totals.answered, compute_s),
            **dict.fromkeys(("cache_hit", "cache_miss"), _duration(0, 0)),
        },
        "batch_stats": [{"batch_size": rows, **_compute(count, seconds)} for rows, count, seconds in totals.batches],
    }


def _compute(count: int, seconds: float) -> dict[str, Any]:
    """Inputs and outputs are not timed apart from the model."""
    untimed = _duration(count, 0)
    return {"compute_input": untimed, "compute_infer": _duration(count, seconds), "compute_output": untimed}


def _duration(count: int, seconds: float) -> dict[str, int]:
    return {"count": count, "ns": round(seconds * 1e9)}
