"""Scores against labels, and against the original export's FP32 answers."""

import struct
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from freshrank.files.requests import Arrays
from freshrank.loadgen.report.result import Accuracy, BenchmarkError
from freshrank.loadgen.requests.payloads import read_outputs
from freshrank.loadgen.spec import Protocol, Spec
from session_group.accuracy.auc import auc
from session_group.delta import nearest
from session_group.errors import FreshrankError, SettingsError
from session_group.tensors import Array, quote

_CLIP = 1e-7


def log_loss(labels: Array, scores: Array, logits: bool) -> float:
    if logits:
        return float(np.logaddexp(0, np.where(labels > 0, -scores, scores)).mean())
    return float(-np.log(np.clip(np.where(labels > 0, scores, 1 - scores), _CLIP, 1)).mean())


def difference(got: Arrays, wanted: Arrays) -> float:
    """The largest over all outputs: absolute up to 1 and relative beyond. Infinite if they are not alike in kind."""
    worst = 0.0
    for name, expected in wanted.items():
        if name not in got or got[name].size != expected.size:
            return np.inf
        actual, expected = got[name].ravel(), expected.ravel()
        if expected.dtype.kind != "f" or actual.dtype.kind != "f":
            if _plain(actual) != _plain(expected):
                return np.inf
            continue
        same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        with np.errstate(invalid="ignore"):
            gaps = np.abs(actual.astype(float) - expected) / np.maximum(1, np.abs(expected))
        worst = max(worst, float(np.where(np.isnan(gaps), np.inf, gaps)[~same].max(initial=0)))
    return worst


def outputs_of(protocol: Protocol, reply: bytes) -> Arrays:
    try:
        return read_outputs(protocol, reply)
    except (FreshrankError, LookupError, ValueError, TypeError, OverflowError, struct.error) as error:
        raise BenchmarkError(f"a reply's outputs cannot be read: {quote(repr(error))}") from None


def assess(
    spec: Spec,
    answers: Mapping[int, Arrays],
    labels: Sequence[Array] | None,
    reference: Callable[[int], Arrays | None] | None,
) -> tuple[Accuracy, list[str], list[str]]:
    """The figures, the reasons why they are not good enough, and notes."""
    output, reasons, notes = _score_output(spec.score, next(iter(answers.values())), labels is not None), [], []
    originals = {index: found for index in answers if reference and (found := reference(index))}
    worst = max((difference(answers[index], wanted) for index, wanted in originals.items()), default=None)
    if reference and len(originals) < len(answers):
        notes.append(
            f"the export itself cannot answer {len(answers) - len(originals)} requests, so FP32 leaves them out"
        )
    figures: dict[str, float | None] = {"fp32_max_difference": None if worst is None else min(worst, 1e30)}
    if labels is not None:
        truth, scores = _columns(answers, list(answers), output, labels)
        if not np.isfinite(scores).all():
            return Accuracy(output), [f"output {quote(output)} is not finite for some candidates"], notes
        logits = bool(scores.min() < -1e-3 or scores.max() > 1 + 1e-3)
        notes += [f"output {quote(output)} is outside 0 to 1, so log loss takes it as a logit"] * logits
        figures |= {"auc": auc(scores, truth > 0), "log_loss": log_loss(truth, scores, logits)}
        notes += ["the labels are all alike, so there is no AUC"] * (figures["auc"] is None)
        if originals:
            truth, exact = _columns(originals, list(originals), output, labels)
            served = _columns(answers, list(originals), output, labels)[1]
            best, reached = auc(exact, truth > 0), auc(served, truth > 0)
            share = reached / best if best and reached is not None else None
            figures |= {"fp32_auc": best, "fp32_log_loss": log_loss(truth, exact, logits), "fp32_share": share}
    if (share := figures.get("fp32_share")) is not None:
        if share < spec.accuracy_target:
            reasons.append(f"AUC is {share:.2%} of FP32's, under the target of {spec.accuracy_target:.2%}")
    elif worst is not None and worst > spec.tolerance:
        reasons.append(f"answers differ from FP32's by up to {worst:.3g}, over the tolerance of {spec.tolerance:g}")
    elif worst is None:
        notes.append("there are no FP32 answers to compare with, so the verdict covers only errors")
    return Accuracy(output, **figures), reasons, notes


def _score_output(wanted: str | None, answer: Arrays, needed: bool) -> str:
    if wanted is not None and wanted not in answer:
        raise SettingsError(f"--score: the model has no output {quote(wanted)}; {nearest(wanted, answer)}")
    floats = [name for name, array in answer.items() if array.dtype.kind == "f"]
    if wanted is None and needed and len(floats) != 1 and "score" not in floats:
        raise SettingsError(f"say with --score which output to compare with the labels; {nearest('', answer)}")
    return wanted or ("score" if "score" in floats else next(iter(floats or answer)))


def _columns(
    answers: Mapping[int, Arrays], indices: Sequence[int], output: str, labels: Sequence[Array]
) -> tuple[Array, Array]:
    scores = []
    for index in indices:
        array, count = answers[index].get(output, np.empty(0)), np.size(labels[index])
        if array.dtype.kind == "O" or (array.size != count and array.shape != (count, 2)):
            raise SettingsError(
                f"request {index + 1} has {count} labels, and output {quote(output)} has shape {list(array.shape)}; "
                "it needs one number for each label, or two class probabilities"
            )
        scores.append(array.ravel() if array.size == count else array[:, 1])
    return np.concatenate([np.ravel(labels[index]) for index in indices]), np.concatenate(scores).astype(float)


def _plain(array: Array) -> list[object]:
    return [item.encode() if isinstance(item, str) else item for item in array.tolist()]
