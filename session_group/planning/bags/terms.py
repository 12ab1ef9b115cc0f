"""Terms: what a value is computed from, as nested tuples, written the same way however an exporter spelt it.

`("Mul", a, b)` is what that operator gives. A tensor with one element and at most one axis is a scalar, and a
constant scalar is a Python number. The heads that are not operators are:

    ("value", name)                   a value of the graph that is not looked into
    ("filled", number, shape)         a constant whose elements are all equal
    ("size", name, axis, label)       a free size of such a value; the label is its declared name
    ("shape", *sizes)                 of a value with several axes
    ("flat", name)                    a value with several axes, as one vector
    ("count", vector)                 a length that has no simpler form
    ("at", vector, position)          one element
    ("from", vector, position)        all the elements from a constant position on
    ("column", vector)                with a second axis of size 1
    ("reduce", mode, keepdims, x)     over the first axis
    ("turn", depth)                   a Loop's counter; the outermost has depth 0
    ("carried", depth)                the value that it builds up
    ("stack", count, step)            the result of each turn, stacked
    ("fold", start, stop, first, step)  the carried value after the turns from `start` to `stop`
"""

from typing import Any, TypeAlias

Term: TypeAlias = Any
NO_ELEMENTS = ("no elements",)
_ELEMENTWISE = frozenset({"Add", "Sub", "Mul", "Less", "Greater", "Equal", "Not"})


def is_scalar(term: Term) -> bool:
    if not isinstance(term, tuple):
        return True
    return term[0] in ("size", "count", "at", "turn") or (term[0] in _ELEMENTWISE and all(map(is_scalar, term[1:])))


def add(left: Term, right: Term) -> Term:
    """Whole numbers are gathered on the right."""
    match left, right:
        case int(), int():
            return left + right
        case int(), tuple():
            return add(right, left)
        case _, 0:
            return left
        case ("Add", inner, int(first)), int():
            return add(inner, first + right)
    return "Add", left, right


def multiply(left: Term, right: Term) -> Term:
    return left if right == 1 else right if left == 1 else ("Mul", left, right)


def element(vector: Term, position: Term) -> Term:
    match vector, position:
        case ("from", whole, first), ("turn", 0):
            return "at", whole, add(position, first)
    return "at", vector, position


def as_product(*sizes: Term) -> tuple[int, list[str]]:
    """The constant and the free factors of their product. Sizes that the model declares under one name are equal."""
    constant, free, left = 1, [], list(sizes)
    while left:
        match size := left.pop():
            case int():
                constant *= size
            case "Mul", *factors:
                left += factors
            case "size", _, _, label if label:
                free.append(label)
            case _:
                free.append(repr(size))
    return constant, sorted(free)
