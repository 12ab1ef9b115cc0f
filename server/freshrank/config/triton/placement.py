"""Triton's `instance_group`, as settings."""

import math
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

from freshrank.config.triton.pbtxt import Message, messages, take_enum, take_flag, take_number, take_numbers, take_text

# Settings that describe one placement together: if the user gives any of them, none is taken from Triton's.
_PLACEMENT = {"backend", "gpus", "cpusets"}


class Machine(NamedTuple):
    cores: int  # that sessions may use
    gpus: int


def take_placement(config: Message, machine: Machine, given: Collection[str], unused: list[str]) -> dict[str, Any]:
    """One model runs on one kind of device here, so GPU groups win where there is a GPU."""
    on_cpu, on_gpu, notes = list[int](), Counter[int](), list[str]()
    for group in messages(config, "instance_group"):
        kind = take_enum(group, "kind", "KIND_AUTO", "KIND_GPU", "KIND_CPU", "KIND_MODEL")
        take_text(group, "name")
        count, gpus = take_number(group, "count"), take_numbers(group, "gpus")
        if take_flag(group, "passive"):
            notes.append("a passive instance_group (it would get no requests)")
        elif kind == "KIND_GPU" and not machine.gpus:
            notes.append("instance_group of KIND_GPU (no GPU is in use, so it runs on the CPU)")
        elif kind == "KIND_CPU" or not machine.gpus:
            on_cpu.append(count)
        else:
            on_gpu.update(dict.fromkeys(gpus or range(machine.gpus), max(1, count)))
    if overriding := sorted(_PLACEMENT.intersection(given)):
        unused += [f"instance_group (the setting {overriding[0]} goes over it)"] * ("instance_group" in config)
        return {}
    unused += notes
    if on_gpu:
        unused += ["instance_group of KIND_CPU (the model runs on GPUs)"] * bool(on_cpu)
        unused += ["uneven counts in instance_group (sessions are dealt to the GPUs in turn)"] * (
            len(set(on_gpu.values())) > 1
        )
        return {"gpus": sorted(on_gpu), "sessions": on_gpu.total()}
    if not (sessions := sum(on_cpu)) or "sessions" in given:
        return {"backend": "cpu"} if on_cpu else {}
    # In Triton each instance may use every core. Here a session has threads of its own, so they are shared out.
    return {"backend": "cpu", "sessions": sessions, "threads": math.ceil(machine.cores / sessions)}
