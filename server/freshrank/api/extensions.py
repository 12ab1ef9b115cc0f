"""Triton's configuration, statistics and repository index. Each is a mapping that fits both JSON and the message."""

from typing import Any

from freshrank.api import protocol
from freshrank.service.interface import ModelSummary, Service
from freshrank.service.status import TensorMetadata

_STATES = {"ready": "READY", "loading": "LOADING", "failed": "UNAVAILABLE"}
_UNTIMED_STAGES = ("compute_input", "compute_output", "cache_hit", "cache_miss")  # Triton's tools read these too


async def model_config(service: Service, model: str, version: str) -> dict[str, Any]:
    metadata = await service.metadata(model, protocol.parse_version(version))
    return {
        "name": metadata.name,
        "platform": metadata.platform,
        "backend": "onnxruntime",
        "max_batch_size": 0,  # with any other, perf_analyzer drops the first axis of every input
        "input": list(map(_port, metadata.inputs)),
        "output": list(map(_port, metadata.outputs)),
    }


async def statistics(service: Service, model: str, version: str) -> dict[str, Any]:
    if model:
        await service.metadata(model, protocol.parse_version(version))  # raises unless it serves
    models = [one for one in await service.summaries() if one.versions and model in ("", one.name)]
    return {"model_stats": [_statistics(one, version or str(one.versions[-1])) for one in models]}


async def repository_index(service: Service, only_ready: bool) -> list[dict[str, str]]:
    return [
        {"name": model.name, "version": str(version), "state": _STATES[model.state], "reason": model.reason}
        for model in sorted(await service.summaries(), key=lambda model: model.name)
        for version in model.versions or ([] if only_ready else [""])
    ]


def _port(tensor: TensorMetadata) -> dict[str, Any]:
    datatype = "STRING" if tensor.datatype == "BYTES" else tensor.datatype
    port = {"name": tensor.name, "data_type": f"TYPE_{datatype}", "dims": tensor.shape}
    return port | {"optional": True} if tensor.optional else port


def _statistics(model: ModelSummary, version: str) -> dict[str, Any]:
    timed = zip(("success", "queue", "compute_infer"), model.stage_s, strict=True)
    stages = {stage: {"count": model.answered, "ns": round(seconds * 1e9)} for stage, seconds in timed}
    for stage in _UNTIMED_STAGES:
        stages[stage] = {"count": model.answered * stage.startswith("compute"), "ns": 0}
    return {
        "name": model.name,
        "version": version,
        "last_inference": round(model.last_answer * 1000),
        "inference_count": model.answered,
        "execution_count": model.batches,
        "inference_stats": stages | {"fail": {"count": model.failed, "ns": 0}},
    }
