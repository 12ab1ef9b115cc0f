"""The machine that a result came from."""

import os
import platform
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from freshrank.loadgen.report.result import Hardware
from session_group.machine import usable_cores

_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_UNITS = {"K": 2**10, "M": 2**20}


def describe_hardware() -> Hardware:
    named = re.search(r"^model name\s*:\s*(.+)$", _text(Path("/proc/cpuinfo")), re.MULTILINE)
    sizes = [re.fullmatch(r"(\d+)([KM])", _text(path).strip()) for path in _CACHES.glob("index*/size")]
    return Hardware(
        cpu=named[1] if named else platform.machine(),
        cores=usable_cores(),
        cache_bytes=max((int(size[1]) * _UNITS[size[2]] for size in sizes if size), default=None),
        memory_bytes=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        gpus=_gpus(),
        platform=f"{platform.system()} {platform.release()}, Python {platform.python_version()}",
    )


def _gpus() -> tuple[str, ...]:
    with suppress(OSError, subprocess.SubprocessError):
        command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        return tuple(
            subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.splitlines()
        )
    return ()


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
