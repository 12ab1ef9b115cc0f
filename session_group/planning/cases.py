"""The requests that calibrate low precision, and the others that judge it."""

from collections.abc import Sequence

from session_group.errors import SettingsError
from session_group.graph.rewrites.lift import Lifted
from session_group.plan import Brief, Case, Packed
from session_group.planning.evaluate import Trial
from session_group.planning.samples import Batch
from session_group.planning.subject import Subject

MAX_CALIBRATION_REQUESTS = 500
MIN_REQUESTS_TO_CALIBRATE = 16
# The gate runs again after updates, so it is kept small; an AUC needs more rows than a mean.
_JUDGED_ROWS, _LABELLED_ROWS = 1024, 32768
_GENERATED_COUNTS = (16,) * 32


def make_cases(subject: Subject, pieces: Lifted, shared: Sequence[str], brief: Brief) -> tuple[list[Case], list[Case]]:
    """(those that judge, those that calibrate). Generated requests never calibrate."""
    index = Trial(pieces.index, subject.weights) if pieces.index else None
    needed = {*pieces.dense.inputs, *(lookup.ids for block in pieces.blocks for lookup in block.lookups)}
    study = subject.study

    def case(batch: Batch, labels: Packed | None = None) -> Case:
        feeds = batch.feeds(shared)
        values = feeds | (index.run(feeds) if index else {})
        return Case(Packed.of({name: array for name, array in values.items() if name in needed}), labels)

    given = [
        (
            Batch(example, ()) if study.unbatched else Batch.of(example, shared),
            brief.labels[n] if brief.labels else None,
        )
        for n, example in enumerate(subject.examples)
    ]
    for number, (batch, labels) in enumerate(given, 1):
        if labels and not study.unbatched and (count := len(labels.arrays()[""])) != sum(batch.counts):
            raise SettingsError(f"warm-up request {number} has {sum(batch.counts)} rows and {count} labels")
    given = [(batch, labels) for batch, labels in given if study.unbatched or sum(batch.counts) >= study.min_rows]
    if not given:
        drawn = (
            [Batch.draw(study.source, _GENERATED_COUNTS, subject.shared)]
            if study.source and not study.unbatched
            else []
        )
        return [case(batch) for batch in drawn or study.checks], []
    calibration = []
    if brief.precision == "int8" and len(given) >= MIN_REQUESTS_TO_CALIBRATE:
        cut = 2 * MAX_CALIBRATION_REQUESTS
        calibration, given = [case(batch) for batch, _ in given[:cut:2]], given[1:cut:2] + given[cut:]
    judges, rows = [], 0
    for batch, labels in given:
        if rows < (_LABELLED_ROWS if labels else _JUDGED_ROWS):
            judges.append(case(batch, labels))
            rows += sum(batch.counts) or max((len(array) for array in batch.arrays.values() if array.ndim), default=1)
    return judges, calibration
