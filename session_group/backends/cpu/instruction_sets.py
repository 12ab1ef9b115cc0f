"""The instruction sets that the dense kernel can be compiled for, and which of them this processor has."""

import ctypes
import sys
from functools import cache
from typing import NamedTuple

from llvmlite import binding

_AVX2 = ("avx", "avx2", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18  # as Linux numbers them


class InstructionSet(NamedTuple):
    name: str
    features: tuple[str, ...]  # by LLVM's names
    # The register tile: this many rows by this many panels of 16 columns are summed without leaving the registers.
    tile_rows: int
    tile_panels: int


AMX = InstructionSet("AMX", (*_AVX512, "amx-tile", "amx-int8"), 6, 4)  # uses AVX-512 VNNI for a few rows
AVX512_VNNI = InstructionSet("AVX-512 VNNI", _AVX512, 6, 4)
AVX_VNNI = InstructionSet("AVX-VNNI", (*_AVX2, "avxvnni"), 6, 1)
AVX2 = InstructionSet("AVX2", _AVX2, 4, 1)
INSTRUCTION_SETS = (AMX, AVX512_VNNI, AVX_VNNI, AVX2)  # the fastest first


def is_x86() -> bool:
    return bool(binding.get_process_triple().startswith("x86_64"))


@cache
def usable_instruction_sets() -> tuple[InstructionSet, ...]:
    """Asks the processor, not Numba, whose target may have been set to an older one."""
    if not is_x86():
        return ()
    present = binding.get_host_cpu_features()
    found = (one for one in INSTRUCTION_SETS if all(map(present.get, one.features)))
    return tuple(one for one in found if one != AMX or _may_use_tiles())


def _may_use_tiles() -> bool:
    """Linux lets a process use AMX's registers only once it has asked, and older kernels and sandboxes say no."""
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*request)


def best_instruction_set() -> InstructionSet | None:
    return next(iter(usable_instruction_sets()), None)
