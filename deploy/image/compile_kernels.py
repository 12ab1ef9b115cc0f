"""Fills Numba's cache. A server imports some kernels only for the models that need them, so they are searched for."""

import importlib
import re
from pathlib import Path

from session_group.backends.cpu.kernels.driver import compile_every_kernel

_DEFINES_A_KERNEL = re.compile(rb"^@kernel\(", re.MULTILINE)

for package in ("session_group", "freshrank"):
    folder = Path(importlib.import_module(package).__path__[0])
    for path in sorted(folder.rglob("*.py")):
        if _DEFINES_A_KERNEL.search(path.read_bytes()):
            importlib.import_module(".".join(path.relative_to(folder.parent).with_suffix("").parts))
compile_every_kernel()  # the dense kernel is made for an instruction set, and not at import
