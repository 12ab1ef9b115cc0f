"""What is known about a tensor in every request, and the view of one node that an operator's rule is given."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from typing import Any, TypeAlias

import numpy as np
from onnx import NodeProto

from session_group.graph.graph import attribute
from session_group.graph.independence.sizes import Size, Sizes, counts_rows, opaque, parts_of
from session_group.tensors import Array

MAX_CONTENT = 64  # the most integers in a tensor whose entries are followed one by one
ALONG_ROWS = "works along the candidate axis"
READS_COUNT = "uses the number of candidates"


class UnprovenError(Exception):
    """A node may let one row affect another. The text completes a sentence that starts with the node."""


@dataclass(frozen=True, eq=False)
class Value:
    """At most one axis counts rows, and the entries that belong to a row depend on that row alone.

    A value with no such axis is the same however requests are batched, but for the entries of `content` that count
    rows. A value with a `fault` keeps none of these promises, though its shape is right if it has one.
    """

    shape: Sizes | None  # None if even the rank is unknown
    outer: Size | None = None  # in a row axis merged from [a, rows, b], the size a. A rule may leave it to be inherited
    content: Array | None = None  # a Size for each entry of a small tensor of integers or booleans
    positions: Size | None = None  # ROWS or USERS, if the entries are their own row's or user's number
    only_first: bool = False  # `positions` holds only for the first entry along the last axis
    fault: str | None = None

    @classmethod
    def of(cls, array: Array) -> "Value":
        # Arithmetic on other integers wraps round at small values.
        followed = array.dtype in (np.int32, np.int64, np.bool_) and array.size <= MAX_CONTENT
        return cls.holding([int(entry) for entry in array.flat], array.shape) if followed else cls(array.shape)

    @classmethod
    def holding(cls, entries: Any, shape: Sequence[int] | None = None) -> "Value":
        content = np.array(entries, object)
        content = content if shape is None else content.reshape(shape)
        return cls(content.shape, content=content)

    @property
    def sizes(self) -> Sizes:
        if self.shape is None:
            raise UnprovenError("reads a value whose shape is not known")
        return self.shape

    @cached_property
    def axis(self) -> int | None:
        """The axis that counts rows."""
        return next((axis for axis, size in enumerate(self.shape or ()) if counts_rows(size)), None)

    @cached_property
    def holds_count(self) -> bool:
        return self.content is not None and any(map(counts_rows, self.content.flat))

    @property
    def is_common(self) -> bool:
        """Whether it is one value for all rows, however many there are."""
        return self.axis is None and not (self.holds_count or self.positions or self.fault)

    def axes(self, axes: Iterable[int]) -> list[int]:
        """These axes, counted from the front. Raises if the rows lie along one of them."""
        rank, given = len(self.sizes), list(axes)
        if any(not -rank <= axis < rank for axis in given):
            raise UnprovenError("names an axis that its input lacks")
        if self.axis in (found := [axis % rank for axis in given]):
            raise UnprovenError(ALONG_ROWS)
        return found


@dataclass
class Findings:
    """What a walk notices on the way."""

    equal: list[tuple[Size, Size]] = field(default_factory=list)  # no request runs unless these are equal
    aligned: list[tuple[Size, Size]] = field(default_factory=list)  # axes whose places a node pairs, as in a sum
    min_rows: int = 1


@dataclass
class Call:
    """One node, with what is known about its inputs."""

    node: NodeProto
    inputs: list[Value | None]
    opset: int
    findings: Findings
    # The inputs whose row counts or positions the rule has shown to be harmless. In any other, they are a fault.
    cleared: set[int] = field(default_factory=set)

    def __getitem__(self, position: int) -> Value:
        if (value := self.optional(position)) is None:
            raise UnprovenError("lacks an input")
        return value

    def optional(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def given(self, start: int = 0) -> list[Value]:
        return [value for value in self.inputs[start:] if value is not None]

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def unknown(self, *, signed: bool = False) -> Size:
        """A size that is the same for all rows, and of which nothing else is known."""
        return opaque("unknown", object(), signed=signed)

    def entries(self, position: int, name: str = "") -> list[Size] | None:
        """The integers in an input, or in the attribute that older operator sets have in its place."""
        if (value := self.optional(position)) is None:
            return None if (found := self.attribute(name)) is None else list(np.ravel(found).tolist())
        if value.content is not None:
            return list(value.content.flat)
        if not value.is_common or len(value.sizes) > 1 or not isinstance(count := (*value.sizes, 1)[0], int):
            raise UnprovenError("takes a size, an axis or a bound from the request's values")
        return [self.unknown(signed=True) for _ in range(min(count, MAX_CONTENT))]

    def entry(self, position: int, name: str = "") -> Size:
        (entry,) = self.entries(position, name) or []
        return entry

    def numbers(self, position: int, name: str = "") -> list[int] | None:
        """As `entries`, for those that must be constants."""
        if (entries := self.entries(position, name)) is None:
            return None
        if len(numbers := [entry for entry in entries if isinstance(entry, int)]) < len(entries):
            raise UnprovenError(READS_COUNT if any(map(counts_rows, entries)) else "has axes that are not constant")
        return numbers

    def require_common(self, start: int, stop: int | None = None) -> None:
        if any(value and value.axis is not None for value in self.inputs[start:stop]):
            raise UnprovenError("takes its parameters from the candidates")

    def same(self, size: Size, other: Size) -> Size:
        """The size of two axes that the operator needs to be equal."""
        if size != other:
            if counts_rows(size) or counts_rows(other):
                raise UnprovenError("matches the candidate axis with another axis")
            self.findings.equal.append((size, other))
        return other if isinstance(other, int) else size

    def broadcast(self, *shapes: Sizes) -> Sizes:
        result = []
        for aligned in zip_longest(*map(reversed, shapes), fillvalue=1):
            size: Size = 1
            for other in aligned:
                size = self._broadcast(size, other)
            result.append(size)
        return tuple(reversed(result))

    def _broadcast(self, size: Size, other: Size) -> Size:
        if size == other or 1 in (size, other):
            return other if size == 1 else size
        if counts_rows(size) or counts_rows(other):
            raise UnprovenError("matches the candidate axis with another axis")
        self.findings.aligned.append((size, other))
        for one, two in ((size, other), (other, size)):
            # A table cut to a sequence's length, `positions[:length]`, has that length or cannot be broadcast.
            if isinstance(one, int) or (parts_of(two, "at most")[:1] == (one,)):
                return one
        members = {member for one in (size, other) for member in parts_of(one, "broadcast") or (one,)}
        return opaque("broadcast", *sorted(members, key=repr))


Rule: TypeAlias = Callable[[Call], Value | list[Value]]


def replaced(shape: Sizes, axis: int, *sizes: Size) -> Sizes:
    """A shape with other axes, or none, in place of one."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
