"""Says whether a term is an EmbeddingBag. Every part of it must be accounted for, so one more step is no match."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from session_group.planning.bags.reading import Scope
from session_group.planning.bags.terms import Term, add

_BAG, _POSITION, _KEPT = ("turn", 0), ("turn", 1), ("carried", 1)
_OF_NO_ROWS = {"sum": 0.0, "mean": 0.0, "max": float("-inf")}  # as ONNX Runtime reduces


class Pooling(NamedTuple):
    """As `plan.Bag`, with terms for the ids, their offsets and their factors."""

    table: str
    mode: Literal["sum", "mean", "max"]
    ids: Term
    offsets: Term
    scales: Term
    last_offset: bool
    ends_with_ids: bool
    padding: tuple[int, ...]
    empty: float


def recognise(scope: Scope, name: str) -> Pooling | None:
    match scope.term(name):
        case "stack", count, step:
            return _Step(scope, count, keepdims=0).pooling(step)
        case "ConcatFromSequence", ("fold", 0, count, ("SequenceEmpty",), ("SequenceInsert", ("carried", 0), step)):
            return _Step(scope, count, keepdims=1).pooling(step)
    return None


class _Step:
    """What one turn of a Loop over `count` bags computes."""

    def __init__(self, scope: Scope, count: Term, keepdims: int) -> None:
        self._scope, self._count, self._keepdims = scope, count, keepdims
        self._stated_ends: list[Term] = []  # where it takes the last bag to end, whatever the offsets say

    def pooling(self, step: Term) -> Pooling | None:
        is_empty = filling = None
        match step:
            case "If", test, ("filled", number, shape), otherwise:
                is_empty, filling, step = test, (number, shape), otherwise
        match self._as_for_any_bag(step):
            case "reduce", mode, self._keepdims, rows:
                factors = sorted(_factors(rows, None), key=lambda pair: not _is_lookup(pair[0]))
            case _:
                return None
        spans = [span for _, span in factors]
        match factors:
            case [(("Gather", ("value", table), ids), span), *_] if span and spans.count(span) == len(spans):
                pass
            case _:
                return None

        sizes, length = self._scope.sizes(table), self._scope.length(ids)
        start, stop, padding = span[-2], span[-1], _padding(span, ids)
        offsets = self._offsets(start, stop, length)
        weights = _weights([factor for factor, _ in factors[1:]], ids, length)
        if len(sizes) != 2 or length is None or padding is None or offsets is None or weights is None:
            return None
        scales, masked = weights
        empty = _OF_NO_ROWS[mode]
        if filling:
            wanted = ("Equal", ("count", ("fold", start, stop, *span[1:3])), 0) if padding else ("Equal", start, stop)
            if is_empty != wanted or filling[1] != (1, sizes[1])[1 - self._keepdims :]:
                return None
            empty = float(filling[0])
        if (masked and (mode != "sum" or empty)) or (scales and (mode == "max" or self._scope.length(scales) is None)):
            return None
        vector, last_offset = offsets
        if any(end != length for end in self._stated_ends):
            return None
        ends_with_ids = last_offset and bool(self._stated_ends)
        return Pooling(table, mode, ids, vector, scales, last_offset, ends_with_ids, (*padding, *masked), empty)

    def _as_for_any_bag(self, step: Term) -> Term:
        """The newer exporter treats the last bag apart, in ways that change nothing if it ends where the ids do."""
        is_last = "Equal", _BAG, add(self._count, -1)
        match step:
            case "reduce", mode, keep, ("If", test, ("Slice", rows, start, end), ("Slice", _, _, _) as usual):
                if test == is_last and usual[1:3] == (rows, start):
                    self._stated_ends.append(end)
                    return "reduce", mode, keep, usual
            case "If", test, ("If", ("Greater", ("Sub", end, start) as size, 0), mean, total), usual:
                match usual:
                    case "reduce", "mean", keep, ("Slice", _, first, _) as rows if (test, first) == (is_last, start):
                        if total == ("reduce", "sum", keep, rows) and mean == ("Div", total, size):
                            self._stated_ends.append(end)
                            return usual
        return step

    def _offsets(self, start: Term, stop: Term, ids_length: Term) -> tuple[Term, bool] | None:
        """The offsets, and whether they include the end of the last bag, if bag i runs from offset i to the next."""
        match start:
            case "at", bounds, ("turn", 0) if stop == ("at", bounds, add(_BAG, 1)):
                if self._scope.length(bounds) != add(self._count, 1):
                    return None
            case _:
                return None
        match bounds:
            case "Concat", offsets, end:
                return (offsets, False) if end == ids_length else None
            case "ScatterElements", offsets, -1, end:
                self._stated_ends.append(end)
                return offsets, True
        return bounds, True


def _factors(term: Term, span: Term) -> Iterator[tuple[Term, Term]]:
    """What is multiplied together, each as it would be for all ids, with the span of them that is taken.

    A span is ("all", start, stop) or ("kept", first, step, start, stop), where the latter are those of a fold.
    """
    match term:
        case "Mul", left, right:
            yield from _factors(left, span)
            yield from _factors(right, span)
        case "Slice", whole, start, stop if span is None:
            yield from _factors(whole, ("all", start, stop))
        case "Gather", whole, ("fold", start, stop, first, step) if span is None:
            yield from _factors(whole, ("kept", first, step, start, stop))
        case *head, ("Slice", vector, start, stop) if span is None and head[0] in ("Gather", "column"):
            yield (*head, vector), ("all", start, stop)
        case _:
            yield term, span


def _is_lookup(term: Term) -> bool:
    return isinstance(term, tuple) and term[0] == "Gather"


def _padding(span: Term, ids: Term) -> tuple[int, ...] | None:
    """The ids that a span leaves out. None if it chooses its positions in any other way."""
    one = "at", ids, _POSITION
    match span:
        case "all", _, _:
            return ()
        case "kept", ("no elements",), ("If", ("Not", ("Equal", seen, int(padding))), longer, same), _, _:
            if (longer, same) != (("Concat", _KEPT, _POSITION), _KEPT):
                return None
            match seen:
                case "If", test, ("Add", negative, int(rows)), other if 0 <= padding < rows:
                    return (
                        (padding, padding - rows) if (test, negative, other) == (("Less", one, 0), one, one) else None
                    )
            return (padding,) if seen == one else None
    return None


def _weights(factors: list[Term], ids: Term, length: Term) -> tuple[Term, tuple[int, ...]] | None:
    """The one vector that scales the rows, if any, and the ids whose rows are multiplied by zero."""
    scales, masked = None, []
    for factor in factors:
        match factor:
            case "column", ("Expand", 1, size) if size == length:
                pass
            case "column", ("Cast", ("Not", ("Equal", compared, int(padding)))) if compared == ids:
                masked.append(padding)
            case "column", (("value" | "flat", _) as vector) if scales is None:
                scales = vector
            case _:
                return None
    return scales, tuple(masked)
