"""The item's side of real exports, with every input that is not the user's taken as stored."""

import numpy as np
import pytest

from tests.support import shared
from tests.support.calls import call
from tests.support.models import assert_close, reference

pytestmark = pytest.mark.full
# Rows mix, every input is the user's, or the inputs are strings.
NOTHING_KEPT = {"batch_dice", "rechub_dssm_user", "sklearn_strings", "tied_matmul"}


def assert_store_changes_nothing(group, request, wanted):
    rows = max(map(len, wanted.values()))

    def submit(one):
        one.item_rows = np.where(np.arange(rows) < known, np.arange(rows), -1)
        group.submit(one)

    for known in (1, rows - 1, rows, rows):  # noqa: B007
        assert_close(call(submit, request), wanted)
    assert group.item_counts()[:2] == (2 * rows, rows)


@shared.needs_cases
@pytest.mark.parametrize("name", shared.NAMES)
def test_a_case_gives_its_frameworks_answers_from_the_store(serve, name):
    case = shared.Case(name)
    stored = tuple(sorted(case.inputs.keys() - set(case.about["user_inputs"])))
    group = serve(case.path, shared_inputs=case.shared, item_key="item", item_inputs=stored, sessions=1)
    assert (group.plan.items is None) == (name in NOTHING_KEPT), group.plan.why_no_items
    assert not [note for note in group.plan.notes if "item" in note]
    if group.plan.items:
        wanted = {output: values[:16] for output, values in case.expected.items()}
        assert_store_changes_nothing(group, case.rows(0, 16, one_user=True), wanted)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("form", ["sum", "bmm", "cosine"])
def test_pytorchs_two_towers_become_one_product(serve, tmp_path, dynamo, form):
    torch = pytest.importorskip("torch")
    nn = torch.nn

    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.users, self.items, self.layer = nn.Embedding(20, 8), nn.Embedding(30, 4), nn.Linear(8, 8)

        def forward(self, user_id, item_id):
            user, looked_up = self.users(user_id), self.items(item_id)
            item = self.layer(looked_up.view(looked_up.size(0), -1))
            if form == "cosine":
                return nn.functional.cosine_similarity(user, item)
            if form == "bmm":
                return torch.bmm(user.unsqueeze(1), item.unsqueeze(2)).squeeze(2)
            return (nn.functional.normalize(user) * nn.functional.normalize(item)).sum(-1).sigmoid()

    example, path = (torch.arange(5), torch.arange(10).view(5, 2)), tmp_path / "towers.onnx"
    names = {"input_names": ["user_id", "item_id"], "output_names": ["score"]}
    axes = (
        {"dynamic_shapes": [{0: "batch"}] * 2} if dynamo else {"dynamic_axes": {n: [0] for n in names["input_names"]}}
    )
    torch.onnx.export(Towers().eval(), example, path, dynamo=dynamo, **names, **axes)
    group = serve(path, item_key="item_id", item_inputs=("item_id",), sessions=1)
    assert group.plan.items.one_user
    request = {"user_id": np.array([3]), "item_id": np.arange(12).reshape(6, 2)}
    assert_store_changes_nothing(group, request, reference(path, request))
