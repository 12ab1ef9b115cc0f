"""Calls the dense kernel. It reads and writes by address, so every shape is checked here first."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np

from session_group.backends.cpu.instruction_sets import InstructionSet
from session_group.backends.cpu.kernels.driver import compile_kernel
from session_group.backends.cpu.kernels.packing import PackedChains, aligned_memory
from session_group.plan import OWNER, Chain
from session_group.tensors import Array

_ROWS_FOR_A_THREAD = 64  # fewer would not repay its wake-up


class Workspace:
    """One session's scratch memory and extra threads. Those start from its own thread, and so keep to its CPUs."""

    def __init__(self, threads: int = 1) -> None:
        self.threads, self.size = threads, 0
        self.pool = ThreadPoolExecutor(max(1, threads - 1), "kernel")
        self.addresses: Sequence[int] = ()

    def grow(self, size: int) -> None:
        self._memory, self.addresses = zip(*(aligned_memory(size) for _ in range(self.threads)), strict=True)
        self.size = size


class Call(NamedTuple):
    arguments: Array
    output_bytes: int  # which are allocated, but not yet touched


class KernelStage:
    """Chains that run in one call, with one version's weights. Any number of threads may run it at once."""

    def __init__(self, chains: Sequence[Chain], weights: Mapping[str, Array], instructions: InstructionSet) -> None:
        self._chains, self._packed, self._kernel = chains, PackedChains(chains, weights), compile_kernel(instructions)

    def bind(self, values: dict[str, Array], users: int) -> Call | None:
        """Adds its outputs to `values`, which must outlive the call. None if a shape is not as it was planned."""
        arguments, size = [0], 0
        for chain in self._chains:
            if chain.gathered:
                lead, arguments[0] = values[OWNER].shape, _address(values, OWNER)
            else:
                lead = values[next(iter(chain.inputs))].shape[:-1]
            for name, width in chain.inputs.items():
                if values[name].shape != (*lead, width):
                    return None
            for name, width in chain.gathered.items():
                if values[name].shape != (users, width):
                    return None
            for name, width in chain.outputs.items():
                values[name] = output = np.empty((*lead, width), np.float32)
                size += output.nbytes
            arguments.append(math.prod(lead))
        return Call(np.array(arguments + [_address(values, name) for name in self._packed.arrays], np.int64), size)

    def run(self, call: Call, workspace: Workspace) -> None:
        packed, arguments = self._packed, call.arguments
        if workspace.size < packed.scratch_bytes:
            workspace.grow(packed.scratch_bytes)
        if workspace.threads == 1:
            self._kernel(packed.steps, packed.values, packed.chains, arguments, workspace.addresses[0], 0, 1)
            return
        for chain in packed.chains:  # one may read any row of an earlier one, so the threads share one at a time
            parts = max(1, min(workspace.threads, arguments[chain[2]] // _ROWS_FOR_A_THREAD))
            tables = packed.steps, packed.values, chain[None], arguments
            others = [
                workspace.pool.submit(self._kernel, *tables, workspace.addresses[n], n, parts) for n in range(1, parts)
            ]
            self._kernel(*tables, workspace.addresses[0], 0, parts)
            wait(others)


def _address(values: dict[str, Array], name: str) -> int:
    """`array.ctypes` takes three times as long, but also serves an array that is empty or read-only."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(values[name].data))
    except (TypeError, ValueError):
        values[name] = np.ascontiguousarray(values[name])
        return values[name].ctypes.data
