"""Sizes that are not known until a request comes, such as `rows * length * 8`.

A size is a number, or a number times some symbols. Any other arithmetic gives a new symbol that records how it was
made, so two sizes that compare equal are equal in every request. Sizes that compare unequal may still be equal.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias


@dataclass(frozen=True)
class Symbol:
    kind: str
    parts: tuple[Any, ...] = ()
    counts_rows: bool = False  # it changes when requests are batched, padded or split
    signed: bool = False  # it may be negative


@dataclass(frozen=True)
class Product:
    factor: int
    symbols: tuple[Symbol, ...]


Size: TypeAlias = int | Product
Sizes: TypeAlias = tuple[Size, ...]

ROWS = Product(1, (Symbol("rows", counts_rows=True),))
USERS = Product(1, (Symbol("users", counts_rows=True),))


def input_axis(name: str, axis: int) -> Product:
    return Product(1, (Symbol("input", (name, axis)),))


def opaque(kind: str, *parts: Any, signed: bool = False) -> Product:
    """The result of an operation that is not followed any further."""
    counted = any(isinstance(part, Product) and counts_rows(part) for part in parts)
    return Product(1, (Symbol(kind, parts, counted, signed),))


def symbols(size: Size) -> tuple[Symbol, ...]:
    return () if isinstance(size, int) else size.symbols


def parts_of(size: Size, kind: str) -> tuple[Any, ...]:
    """What a size was made from, if it is just one symbol of this kind."""
    alone = isinstance(size, Product) and size.factor == 1 and len(size.symbols) == 1
    return symbols(size)[0].parts if alone and symbols(size)[0].kind == kind else ()


def counts_rows(size: Size) -> bool:
    return any(symbol.counts_rows for symbol in symbols(size))


def may_be_negative(size: Size) -> bool:
    return _factor(size) < 0 or any(symbol.signed for symbol in symbols(size))


def per_row(size: Size) -> Size | None:
    """The entries that an axis of this size has for each row or user, if it has the same number for each."""
    shares = (divide_exactly(size, count) for count in (ROWS, USERS))
    return next((share for share in shares if share is not None and not counts_rows(share)), None)


def multiply(sizes: Iterable[Size]) -> Size:
    factor, found = 1, list[Symbol]()
    for size in sizes:
        factor *= _factor(size)
        found += symbols(size)
    return _product(factor, found)


def divide_exactly(size: Size, divisor: Size) -> Size | None:
    """None unless the division leaves no remainder in any request."""
    left = Counter(symbols(size))
    left.subtract(symbols(divisor))
    if not _factor(divisor) or _factor(size) % _factor(divisor) or min(left.values(), default=0) < 0:
        return None
    return _product(_factor(size) // _factor(divisor), left.elements())


def divide(size: Size, divisor: Size) -> Size:
    """Rounds towards zero, as ONNX does."""
    if (exact := divide_exactly(size, divisor)) is not None:
        return exact
    if isinstance(size, int) and isinstance(divisor, int) and divisor:
        return abs(size) // abs(divisor) * (1 if (size < 0) == (divisor < 0) else -1)
    return opaque("quotient", size, divisor, signed=may_be_negative(size) or may_be_negative(divisor))


def add(sizes: Iterable[Size]) -> Size:
    factors = Counter[tuple[Symbol, ...]]()
    for size in sizes:
        for term in parts_of(size, "sum") or (size,):
            factors[symbols(term)] += _factor(term)
    terms = sorted((_product(factor, found) for found, factor in factors.items() if factor), key=repr)
    if len(terms) < 2:
        return terms[0] if terms else 0
    return opaque("sum", *terms, signed=any(map(may_be_negative, terms)))


def subtract(size: Size, other: Size) -> Size:
    return add([size, *(multiply([-1, term]) for term in parts_of(other, "sum") or (other,))])


def cancel(left: Size, right: Size) -> tuple[Size, Size]:
    """A simpler pair that is equal whenever this one is."""
    for count in (ROWS, USERS):  # these are never zero, unlike a length
        if (one := divide_exactly(left, count)) and (other := divide_exactly(right, count)):
            left, right = one, other
    for factor in (_factor(left), _factor(right)):
        if (one := divide_exactly(left, factor)) and (other := divide_exactly(right, factor)):
            left, right = one, other
    for size in (left, right):
        if number := next((term for term in parts_of(size, "sum") if isinstance(term, int)), 0):
            return subtract(left, number), subtract(right, number)
    return left, right


def _factor(size: Size) -> int:
    return size if isinstance(size, int) else size.factor


def _product(factor: int, found: Iterable[Symbol]) -> Size:
    ordered = tuple(sorted(found, key=repr))
    return Product(factor, ordered) if factor and ordered else factor
