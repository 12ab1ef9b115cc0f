"""A limit on the memory that ONNX Runtime takes while it runs one graph on the CPU.

No shape needs to be predicted: the session allocates from an arena of that size, and a run that outgrows it fails.
"""

import copy
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import onnxruntime

from session_group.tensors import Array

_EXTEND_BY_WHAT_IS_ASKED = 1
_SLOW_RUN_S = 0.025  # a quicker run cannot have touched much more than 100 MB of new memory
_CPU = onnxruntime.OrtMemoryInfo(
    "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
)
_registering = threading.Lock()


@contextmanager
def own_arena(options: Any, max_bytes: int) -> Iterator[None]:
    """The session that is opened with `options` inside the block gets an arena to itself.

    Only the process's shared arena can be given a limit, but a session keeps the one that was shared when it opened.
    """
    options.add_session_config_entry("session.use_env_allocators", "1")
    # A pattern is one block, sized by an earlier run whose shapes hash alike, so a small run could fill the arena.
    options.enable_mem_pattern = False
    settings = onnxruntime.OrtArenaCfg({"max_mem": max_bytes, "arena_extend_strategy": _EXTEND_BY_WHAT_IS_ASKED})
    with _registering:
        onnxruntime.create_and_register_allocator(_CPU, settings)
        try:
            yield
        finally:
            onnxruntime.create_and_register_allocator(_CPU, settings)  # an empty one, so this dies with its session


def is_arena_full(error: Exception) -> bool:
    return "is smaller than requested bytes" in str(error)  # ONNX Runtime gives it no code of its own


class ArenaRuns:
    """Runs a session that several threads share, so that a run fails only if it is too large by itself."""

    def __init__(self, run: Callable[..., list[Any]]) -> None:
        self._run = run
        self._alone = threading.Lock()
        self._in_progress: list[None] = []  # a count that needs no lock
        # An arena shrinks only at the end of a run, so this is one that stops before its first node.
        self._shrink = onnxruntime.RunOptions()
        self._shrink.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        self._shrink.terminate, self._shrink.log_severity_level = True, 4

    def run(self, outputs: list[str], feeds: Mapping[str, Array], options: None) -> list[Any]:
        with self._alone:  # only to wait for a run that has the arena to itself
            self._in_progress.append(None)
        try:
            return self._run_and_give_back(outputs, feeds)
        except Exception as error:
            if not is_arena_full(error):
                raise
        finally:
            self._in_progress.pop()
        with self._alone:
            while self._in_progress:
                time.sleep(0.001)
            self._give_back(outputs, feeds)
            return self._run_and_give_back(outputs, feeds)

    def _run_and_give_back(self, outputs: list[str], feeds: Mapping[str, Array]) -> list[Any]:
        started, results = time.monotonic(), []
        try:
            results = self._run(outputs, feeds, None)
        finally:
            if time.monotonic() - started > _SLOW_RUN_S:
                results = copy.deepcopy(results)  # a result lies in the arena, and would keep its whole region
                self._give_back(outputs, feeds)
        return results

    def _give_back(self, outputs: list[str], feeds: Mapping[str, Array]) -> None:
        with suppress(Exception):
            self._run(outputs, feeds, self._shrink)
