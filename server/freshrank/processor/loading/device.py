"""Chooses the backend that a model runs on. Everything else follows this choice."""

from typing import NamedTuple

from freshrank.config.model import ModelSettings
from session_group.backends.select import require_gpu, why_cpu_only, why_no_gpu
from session_group.errors import SettingsError
from session_group.options import BackendName
from session_group.plan import Plan


class DeviceChoice(NamedTuple):
    backend: BackendName
    why_cpu: str = ""  # if the model is on the CPU and nobody asked for that


def may_use_cpu(settings: ModelSettings, server_device: str) -> bool:
    """Whether nothing asks for a GPU."""
    needs_gpu = settings.gpus or settings.precision in ("fp16", "bf16") or "gpu" in settings.table_tiers.values()
    return settings.backend == server_device == "auto" and not needs_gpu


def choose_device(plan: Plan, settings: ModelSettings, server_device: str) -> DeviceChoice:
    """The model's own settings come before the server's `--device`."""
    half = settings.precision in ("fp16", "bf16")
    if half and settings.backend == "auto" and server_device == "cpu":
        raise SettingsError(f"setting precision: {settings.precision} needs a GPU, and --device is cpu; use int8")
    wanted = settings.backend if settings.backend != "auto" else "cuda" if settings.gpus or half else server_device
    if wanted == "cpu":
        return DeviceChoice("cpu")
    if wanted != "auto":
        require_gpu(wanted, settings.gpus)
    gpu, by_row = settings.gpus[0] if settings.gpus else 0, settings.precision == "int8" and wanted != "tensorrt"
    reason = "int8 runs on the CPU" if by_row else why_no_gpu(gpu) or why_cpu_only(plan)
    if reason and wanted == "tensorrt":
        raise SettingsError(f"setting backend: TensorRT cannot run this model, since {reason}; use cpu")
    if reason and half:
        raise SettingsError(f"setting precision: {settings.precision} needs a GPU, but {reason}")
    return DeviceChoice("cpu", reason) if reason else DeviceChoice(settings.gpu_backend)
