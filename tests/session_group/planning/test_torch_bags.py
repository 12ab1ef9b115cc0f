"""EmbeddingBag in each of its forms, as the installed PyTorch exports it."""

import numpy as np
import onnx
import pytest

from session_group.errors import InvalidRequestError
from tests.support.calls import call
from tests.support.models import assert_close, reference

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore")]
ROWS = 30
EXPORTERS = {"dynamo": {}, "unoptimised": {"optimize": False}, "tracing": {"dynamo": False}}


@pytest.fixture
def exported(tmp_path):
    torch = pytest.importorskip("torch", reason="PyTorch is absent; install the torch-test extra")

    class Ranker(torch.nn.Module):
        def __init__(self, **form):
            super().__init__()
            self.bag = torch.nn.EmbeddingBag.from_pretrained(torch.randn(ROWS, 4), **form)

        def forward(self, x, ids, offsets=None, scales=None):
            return self.bag(ids, offsets, scales).tanh() + x

    def export(exporter, arrays, **form):
        torch.manual_seed(0)
        axes = {name: dict(enumerate(["batch", "length"][: array.ndim])) for name, array in arrays.items()}
        axes["x"] = {0: "batch"}
        if "offsets" in arrays:
            axes |= {name: {0: "count"} for name in arrays.keys() & {"ids", "scales"}} | {"offsets": {0: "bags"}}
        free = {"dynamic_axes" if exporter == "tracing" else "dynamic_shapes": axes}
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        options = {"input_names": list(arrays), "external_data": False, **free, **EXPORTERS[exporter]}
        torch.onnx.export(Ranker(**form).eval(), (), tmp_path / "bag.onnx", kwargs=tensors, **options)
        return onnx.load(tmp_path / "bag.onnx")

    return export


def request(form, shape, scaled):
    """Half of the ids are 3, by one of its two names, and the first bag has no other."""
    random = np.random.default_rng(0)
    ids = np.where(
        random.random((6, 9)) < 0.5, random.choice([3, 3 - ROWS], (6, 9)), random.integers(ROWS, size=(6, 9))
    )
    ids[0] = 3
    arrays = {"x": random.random((6, 1), np.float32), "ids": ids}
    if shape == "flat":
        offsets = np.array([0, 4, 4, 30, 31, 40, 54])
        arrays |= {"ids": ids.ravel(), "offsets": offsets[: 6 + form.get("include_last_offset", False)]}
    return arrays | ({"scales": random.random(arrays["ids"].shape, np.float32)} if scaled else {})


FORMS = [
    ({"mode": "mean"}, False),
    ({"mode": "sum"}, True),
    ({"mode": "max", "include_last_offset": True}, False),
    ({"mode": "mean", "padding_idx": 3, "include_last_offset": True}, False),
    ({"mode": "sum", "padding_idx": 3}, True),
    ({"mode": "max", "padding_idx": 3}, False),
]
# Tracing cannot export a padding id, and without one ONNX Runtime crashes on opening some unoptimised exports.
CASES = [
    (exporter, form, scaled)
    for form, scaled in FORMS
    for exporter in ("dynamo", "unoptimised" if "padding_idx" in form else "tracing")
]


@pytest.mark.parametrize("shape", ["flat", "matrix"])
@pytest.mark.parametrize(("exporter", "form", "scaled"), CASES, ids=str)
def test_every_form_is_pooled_and_gives_the_exports_answers(serve, exported, exporter, form, scaled, shape):
    arrays = request(form, shape, scaled)
    model = exported(exporter, arrays | {"ids": arrays["ids"] % ROWS}, **form)
    user = tuple(arrays.keys() - {"x"})
    group = serve(model, max_batch_rows=4, shared_inputs=user)
    plan = group.plan
    assert (plan.fused["EmbeddingBag"], plan.unbatched, plan.tables_left, plan.notes) == (1, None, {}, ())
    assert set(plan.shared_inputs()) == set(user)
    if scaled and "padding_idx" in form:
        arrays["scales"][arrays["ids"] == 3] = np.inf  # as 1 / count gives for padding; the export never reads it
    assert_close(call(group.submit, arrays), reference(model, arrays, broadcast=False))


@pytest.mark.parametrize("shape", [(6, 2, 3), (6, 6)], ids=str)
def test_several_bags_for_each_candidate_are_pooled(serve, tmp_path, shape):
    torch = pytest.importorskip("torch", reason="PyTorch is absent; install the torch-test extra")

    class Fields(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bag = torch.nn.EmbeddingBag(ROWS, 4, padding_idx=3)

        def forward(self, ids):
            return self.bag(ids.reshape(-1, 3)).reshape(-1, 8)

    ids = np.arange(36).reshape(shape) % 7
    axes, path = ({0: "batch"},), tmp_path / "fields.onnx"
    torch.onnx.export(Fields().eval(), (torch.from_numpy(ids),), path, dynamic_shapes=axes, external_data=False)
    group = serve(model := onnx.load(path), max_batch_rows=4)
    assert (group.plan.fused["EmbeddingBag"], group.plan.unbatched) == (1, None)
    assert_close(call(group.submit, {"ids": ids}), reference(model, {"ids": ids}))


@pytest.mark.parametrize("exporter", ["dynamo", "tracing"])
def test_a_matrix_of_no_ids_is_refused_as_the_export_refuses_it(serve, exported, exporter):
    arrays = request({}, "matrix", False)
    group = serve(model := exported(exporter, arrays | {"ids": arrays["ids"] % ROWS}, mode="max"))
    arrays["ids"] = arrays["ids"][:, :0]
    with pytest.raises(Exception, match="Range"):
        reference(model, arrays)
    with pytest.raises(InvalidRequestError, match=r'"ids" has shape \[6, 0\], .* needs at least 1 on axis 1'):
        call(group.submit, arrays)


def test_a_last_offset_that_the_export_would_not_heed_is_refused(serve, exported):
    form = {"mode": "mean", "include_last_offset": True}
    group = serve(exported("dynamo", (arrays := request(form, "flat", False)) | {"ids": arrays["ids"] % ROWS}, **form))
    arrays["offsets"][-1] -= 1
    with pytest.raises(InvalidRequestError, match='"offsets" must end with the number of ids, which is 54'):
        call(group.submit, arrays)
