import numpy as np
import pytest

from tests.session_group.holding import held
from tests.support.calls import call, send
from tests.support.host_device import Machine
from tests.support.models import assert_close, reference
from tests.support.shared import NAMES, Case, needs_cases

pytestmark = needs_cases
# A dense graph that takes strings is placed on the CPU.
BATCHABLE = [(n, gpu) for n in NAMES for gpu in (False, True) if n != "batch_dice" and not (gpu and "strings" in n)]


@pytest.mark.parametrize(("name", "on_gpu"), BATCHABLE)
def test_requests_of_unequal_sizes_get_the_frameworks_answers_from_one_batch(serve, name, on_gpu):
    case = Case(name)
    group = serve(case.path, Machine() if on_gpu else None, shared_inputs=case.shared, max_queue_s=30)
    assert (group.plan.notes, group.plan.unbatched) == ((), None)
    one_row = name != "rechub_dssm_user"  # it has no candidate's input to give the number of rows
    spans = [(0, 16, one_row), (16, 17, False), (17, 40, False), (48, 55, one_row)]
    with held(group, case.rows(0, 2)):
        answers = [send(group.submit, case.rows(*span)) for span in spans]
    for (start, stop, _), answer in zip(spans, answers, strict=True):
        assert_close(answer.result(), {key: value[start:stop] for key, value in case.expected.items()})
    assert_close(call(group.submit, case.rows(5, 6)), {key: value[5:6] for key, value in case.expected.items()})
    assert_close(call(group.submit, case.inputs), case.expected)
    assert group.sessions[0].batches == 4


def test_a_model_whose_rows_mix_is_never_batched_or_split(serve):
    case = Case("batch_dice")
    group = serve(case.path, shared_inputs=case.shared, max_batch_rows=8)
    assert "not independent" in group.plan.unbatched
    with held(group, case.inputs):
        whole, part = send(group.submit, case.inputs), send(group.submit, case.rows(0, 9))
    assert_close(whole.result(), case.expected)
    assert_close(part.result(), reference(case.path, case.rows(0, 9)))


@pytest.mark.parametrize("name", NAMES)
def test_every_table_that_a_request_looks_up_is_lifted(planned, name):
    case = Case(name)
    plan, _ = planned(case.path, shared_inputs=case.shared)
    uses = {key: " ".join(table["uses"]) for key, table in case.about["measured"]["tables"].items()}
    wanted = {key for key, use in uses.items() if "Gather" in use and "Range" not in use}
    assert set(plan.tables) == wanted
    assert plan.dense_sources().isdisjoint(wanted)


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        ("rechub_din", {"Dice": 4, "attention": 2, "row loop": 2}),
        ("dlrm_bag_dynamo", {"EmbeddingBag": 3}),
        ("dlrm_bag_legacy", {"EmbeddingBag": 3}),
    ],
)
def test_patterns_are_fused(planned, name, fused):
    assert planned(Case(name).path, shared_inputs=Case(name).shared)[0].fused == fused


@pytest.mark.parametrize("name", ["deepctr_xdeepfm", "torchfm_fused", "dlrm_bag_legacy"])
def test_the_users_columns_of_a_packed_input_are_shared(planned, name):
    sharing = planned(Case(name).path, shared_inputs=Case(name).shared)[0].sharing
    assert sharing.split_products
    assert sharing.multiplies_per_candidate < sharing.multiplies_before


def test_columns_declared_shared_are_compared_not_assumed_equal(serve):
    case = Case("torchfm_fused")
    shuffled = {"x": np.random.default_rng(0).permutation(case.inputs["x"])}
    assert_close(call(serve(case.path, shared_inputs=case.shared).submit, shuffled), reference(case.path, shuffled))
