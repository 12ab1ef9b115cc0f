"""What a model is said to need is what it takes."""

import re

import numpy as np
import pytest

from session_group.delta import TensorType, Vocabulary
from session_group.errors import CapacityError
from session_group.options import GroupOptions
from session_group.tables.layout import lay_out_tables
from tests.support.calls import call
from tests.support.models import Net, assert_close, reference

KEYED = {"id": Vocabulary(("id",), "int64", np.arange(100), np.arange(100))}
REQUEST = {"id": np.arange(5)}


def several_widths():
    net = Net()
    ids = net.input("id", np.int64, "batch")
    rows = [net.Gather(net.weight(f"table{n}", 100, width), ids) for n, width in enumerate((1, 4, 4, 16))]
    return net.model(y=net.Concat(*rows, axis=1))


@pytest.mark.parametrize("vocabularies", [{}, KEYED], ids=["rows", "keys"])
def test_the_least_budget_is_named_before_loading_and_is_enough(serve, planned, vocabularies):
    plan, export = planned(model := several_widths())
    types = {name: TensorType(tensor.dtype, tensor.shape) for name, tensor in export.tensors.items()}
    with pytest.raises(CapacityError) as refusal:
        lay_out_tables(plan, types, vocabularies, GroupOptions(), 2**21, None)  # all that `inspect` does
    least = int(re.search(r"memory_budget_bytes of at least (\d+)", str(refusal.value))[1])
    group = serve(model, vocabularies=vocabularies, memory_budget_bytes=least)
    assert group.table_bytes == least
    assert_close(call(group.submit, REQUEST), reference(model, REQUEST))
    with pytest.raises(CapacityError, match=f"at least {least}"):
        serve(model, vocabularies=vocabularies, memory_budget_bytes=least - 1)


@pytest.mark.parametrize("budget", [10_000, 2**20, 2**21, 2**22, 6 * 2**20])
def test_with_a_disk_what_does_not_fit_goes_there(serve, tmp_path, budget):
    group = serve(model := several_widths(), vocabularies=KEYED, memory_budget_bytes=budget, state_dir=tmp_path)
    assert "disk" in {table.home.tier for table in group.tables.values()}
    assert_close(call(group.submit, REQUEST), reference(model, REQUEST))
