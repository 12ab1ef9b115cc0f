import itertools

import pytest

from session_group.backends.select import open_backend
from session_group.graph.export import read_export
from session_group.group import Source
from session_group.options import GroupOptions
from session_group.plan import Brief, Packed
from session_group.planning.planner import make_plan
from tests.support.groups import ServedGroup
from tests.support.models import save


@pytest.fixture
def planned(tmp_path):
    """Gives (plan, export) for a model or the path of one."""
    numbers = itertools.count()

    def plan(model, examples=(), labels=(), **brief):
        path = save(model, tmp_path / f"{next(numbers)}.onnx") if hasattr(model, "graph") else model
        examples, labels = tuple(map(Packed.of, examples)), tuple(Packed.of({"": one}) for one in labels)
        return make_plan(path, Brief(examples=examples, labels=labels, **brief)), read_export(path)

    return plan


@pytest.fixture
def serve(planned):
    """Gives a started group. With `machine` it runs on the CUDA backend, over host memory."""
    groups = []

    def start(model, machine=None, vocabularies=None, **choices):
        options = {name: choices.pop(name) for name in GroupOptions.__dataclass_fields__.keys() & choices.keys()}
        keyed = tuple(name for vocabulary in (vocabularies or {}).values() for name in vocabulary.inputs)
        plan, export = planned(model, keyed_inputs=keyed, **choices)
        if machine:
            options = {"backend": "cuda", "max_batch_rows": 64} | options
        source = Source(1, plan, export.tensors, vocabularies or {})
        groups.append(ServedGroup(source, GroupOptions(**options), machine.backend if machine else open_backend))
        groups[-1].start()
        return groups[-1]

    yield start
    for group in groups:
        group.close()
