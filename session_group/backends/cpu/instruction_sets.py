"""The instruction sets that the dense kernel can be compiled for, and which of them this processor has."""

from functools import cache
from typing import NamedTuple

from llvmlite import binding

_AVX2 = ("avx", "avx2", "fma")


class InstructionSet(NamedTuple):
    name: str
    features: tuple[str, ...]  # by LLVM's names
    # The register tile: this many rows by this many panels of 16 columns are summed without leaving the registers.
    tile_rows: int
    tile_panels: int


AVX512_VNNI = InstructionSet(
    "AVX-512 VNNI", (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"), 6, 4
)
AVX_VNNI = InstructionSet("AVX-VNNI", (*_AVX2, "avxvnni"), 6, 1)
AVX2 = InstructionSet("AVX2", _AVX2, 4, 1)
INSTRUCTION_SETS = (AVX512_VNNI, AVX_VNNI, AVX2)  # the fastest first


@cache
def usable_instruction_sets() -> tuple[InstructionSet, ...]:
    """Asks the processor, not Numba, whose target may have been set to an older one."""
    if not binding.get_process_triple().startswith("x86_64"):
        return ()
    present = binding.get_host_cpu_features()
    return tuple(one for one in INSTRUCTION_SETS if all(map(present.get, one.features)))


def best_instruction_set() -> InstructionSet | None:
    return next(iter(usable_instruction_sets()), None)
