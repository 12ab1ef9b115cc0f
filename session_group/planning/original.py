"""The model that the rewrites work on, with what is known about it: its row form, samples and their answers."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from session_group.accuracy.compare import disagreement
from session_group.errors import FreshrankError, InvalidRequestError, ModelError
from session_group.execution.binding import Signature, broadcast
from session_group.graph.export import Export
from session_group.graph.graph import Graph
from session_group.graph.initializer_inputs import with_inputs
from session_group.graph.lookups import Lookups
from session_group.graph.ports import port, with_free_outputs, with_tensor_outputs
from session_group.graph.rewrites.empty_values import with_guarded_recurrence
from session_group.plan import Brief, Packed, Sample
from session_group.planning.evaluate import Evaluator, Weights
from session_group.planning.probe import Prober
from session_group.planning.row_form import RowForm, Wishes, read_wishes
from session_group.planning.samples import Arrays

_SAMPLE_BYTES = 2**24
_PROBED_EXAMPLES = 64


class OriginalModel:
    def __init__(self, export: Export, brief: Brief) -> None:
        export = with_inputs(export, brief.initializer_inputs)
        whole = Graph.of(export)
        self.fixed_sizes = Lookups(whole).fixed_sizes()
        declared = with_tensor_outputs(whole)
        self.inputs = tuple(port(value, "input") for value in declared.inputs.values())
        self.outputs = tuple(port(value, "output") for value in declared.outputs.values())
        self.original = with_guarded_recurrence(with_free_outputs(declared))
        self.lookups = Lookups(self.original)
        self.keyed_tables = {name: self.lookups.keyed_tables(name) for name in brief.keyed_inputs}
        self.weights = Weights(export)
        self.notes: list[str] = []
        self._brief, self._original = brief, Evaluator(self.original, self.weights)
        self._signature = Signature(self.inputs, {}, batchable=False)

        wishes = None if brief.shared_inputs is None else read_wishes(brief.shared_inputs, self.inputs)
        packed = {
            name: chosen for name, chosen in (wishes or Wishes()).columns.items() if name not in self.keyed_tables
        }
        # Cutting an input serves only to share its columns, so a model that runs alone is tried again uncut.
        attempts = [packed, {}] if packed and brief.batching else [{}]
        for columns in attempts if brief.generate else ():
            try:
                form = RowForm.of(self.original, self.weights, self.inputs, Wishes(columns=columns))
                if not form.is_rewritten:
                    break
                if not (reason := self._adopt(form, wishes)):
                    return
            except Exception as error:  # no export may fail to be served because of a rewrite
                reason = str(error) or type(error).__name__
            self.notes.append(f"{'cutting packed inputs' if columns else 'pooling bags'} was dropped: {reason}")
        self._adopt(RowForm(self.original, self.weights, self.inputs), wishes)

    def _adopt(self, form: RowForm, wishes: Wishes | None) -> str | None:
        """Probes the model in this form. Returns why it cannot stand in for the export, if it cannot."""
        self.form, self.ports = form, tuple(port(value, "input") for value in form.graph.inputs.values())
        prober = Prober(form.graph, self.ports, self.weights)
        self.examples = [self._example(prober, n, packed) for n, packed in enumerate(self._brief.examples, 1)]
        self.shared = form.shared(self._usual_shared(form) if wishes is None else wishes.inputs)
        self.probed = prober.probe(
            self.shared, self.examples[:_PROBED_EXAMPLES], batching=self._brief.batching, generate=self._brief.generate
        )
        if form.columns and self.probed.unbatched:
            return self.probed.unbatched
        if self.probed.unbatched:
            self.examples = [broadcast(example, self.probed.aligned) for example in self.examples]
        self.answers = [prober.original.run(batch.arrays) for batch in self.probed.checks]
        self.samples, size = list[Sample](), 0
        for batch in self.probed.checks:
            arrays = form.outward(batch, () if self.probed.unbatched else self.shared)
            answer, again = self._original.run(arrays), prober.original.run(form.inward(arrays))
            if (reason := disagreement(again, answer)) and form.is_rewritten:
                return reason
            sample = Sample(Packed.of(arrays), Packed.of({} if reason else answer))  # it may answer at random
            size += len(sample.inputs.data) + len(sample.outputs.data)
            if size <= _SAMPLE_BYTES or not self.samples:
                self.samples.append(sample)
        return None if self.samples else "no sample request was found"

    def _usual_shared(self, form: RowForm) -> set[str]:
        """Those that the examples show to be the user's. Without any, all that are not stored for each item."""
        shown = _one_row_inputs(self.examples, form)
        if shown or not self._brief.item_key:
            return shown
        return set(map(form.sources, form.graph.inputs)).difference(self._brief.item_inputs)

    def _example(self, prober: Prober, number: int, packed: Packed) -> Arrays:
        try:
            arrays = self._signature.arrays(packed.layout_key, packed.data)
            with suppress(InvalidRequestError):
                return self._accepted(prober, arrays)
            return self._accepted(prober, self._within_tables(arrays))
        except FreshrankError as error:
            raise ModelError(f"warm-up request {number} fails: {error}") from None

    def _accepted(self, prober: Prober, arrays: Arrays) -> Arrays:
        with suppress(IndexError, ValueError):
            prober.accept(inward := self.form.inward(arrays))
            return inward
        raise InvalidRequestError("its bags do not fit their tables or offsets")

    def _within_tables(self, arrays: Arrays) -> Arrays:
        """With 0 for ids that have no row. Deltas may add the row, or a policy allow it, so the sessions judge them."""
        arrays = dict(arrays)
        for site in self.lookups.sites:
            rows = self.original.weights[site.table].shape[0]
            for name in site.inputs if site.stays is None and len(site.inputs) == 1 else ():
                if (ids := arrays[name]).dtype.kind in "iuf":
                    arrays[name] = np.where((ids < -rows) | (ids >= rows), ids.dtype.type(0), ids)
        return arrays


def _one_row_inputs(examples: Sequence[Arrays], form: RowForm) -> set[str]:
    ranking = [example for example in examples if any(array.shape[:1] > (1,) for array in example.values())]
    names = form.graph.inputs if ranking else ()
    return {form.sources(name) for name in names if all(example[name].shape[:1] == (1,) for example in ranking)}
