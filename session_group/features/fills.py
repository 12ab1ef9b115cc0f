"""Decides which of a model's inputs can be filled from its feature sets, and from which column.

An input is filled from the column of its own name. For a list of keys, names go together by their affix: beside an
input `history_item_id`, the input `history_genre` gets the column `genre` of each of those items. The setting
`feature_inputs` covers any other naming.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from session_group.features.schema import Column, FeatureSchema
from session_group.options import Fill
from session_group.plan import Port
from session_group.tensors import Shape, quote

KEY_TYPES = ("INT64", "INT32", "BYTES")


def find_fills(ports: Sequence[Port], schemas: Sequence[FeatureSchema], named: Mapping[str, Fill]) -> dict[str, Fill]:
    """By input. Each comes after the one, if any, that fills the input which holds its keys."""
    finder = FillFinder(ports, schemas, named)
    wanted = {name: fill for name, fill in finder.wanted.items() if not finder.why_not(name)}
    fills, ready = {}, {fill.by for fill in wanted.values()}.difference(wanted)
    while wanted:
        # Where inputs could only fill each other, the caller has to send one of them.
        ready = ready or {wanted[min(wanted)].by}
        found = {name: fill for name, fill in wanted.items() if fill.by in ready and name not in ready}
        wanted = {name: fill for name, fill in wanted.items() if name not in found and name not in ready}
        fills.update(found)
        ready = set(found)
    return fills


class FillFinder:
    """`wanted` has the column that each input's name or setting asks for, whether or not that column would do."""

    def __init__(self, ports: Sequence[Port], schemas: Sequence[FeatureSchema], named: Mapping[str, Fill]) -> None:
        self._ports = {port.name: port for port in ports}
        self._schemas = {schema.key: schema for schema in schemas}
        self._columns = {schema.key: schema.by_name for schema in schemas}
        self.wanted: dict[str, Fill] = {}
        self._rivals: dict[str, Fill] = {}
        matches: dict[str, list[Fill]] = {name: [] for name in self._ports}
        for schema in schemas:
            for by, prefix, suffix in ((schema.key, "", ""), *affixed(schema.key, self._ports)):
                for column in schema.columns[1:]:
                    matches.get(prefix + column.name + suffix, []).append(Fill(schema.key, column.name, by))
        for name, fills in matches.items():
            if fill := named.get(name):
                self.wanted[name] = Fill(fill.key, fill.column or name, fill.by or fill.key)
            elif fills:
                self.wanted[name], *others = sorted(fills, key=self._rank)
                if others and self._rank(others[0]) == self._rank(self.wanted[name]):
                    self._rivals[name] = others[0]

    def _rank(self, fill: Fill) -> tuple[bool, bool]:
        """A column of the input's own name comes before any affix, and then a set whose key the model takes."""
        return fill.by != fill.key, fill.by not in self._ports

    def why_not(self, name: str) -> str | None:
        """None if the input can be filled."""
        if (fill := self.wanted.get(name)) is None:
            return f"the features of {' and '.join(map(quote, self._schemas))} have no column {quote(name)}"
        if rival := self._rivals.get(name):
            return f"it could be filled by {quote(fill.by)} or by {quote(rival.by)}; choose in feature_inputs"
        if fill.key not in self._schemas:
            return f"there are no features for the key {quote(fill.key)}"
        if (column := self._columns[fill.key].get(fill.column)) is None:
            return f"the features of {quote(fill.key)} have no column {quote(fill.column)}"
        port, by, key = self._ports[name], self._ports.get(fill.by), self._schemas[fill.key].columns[0]
        what = f"column {quote(fill.column)} of the features of {quote(fill.key)}"
        if column.is_text != (port.datatype == "BYTES"):
            return f"{what} is {column.datatype}, but the model takes {port.datatype}"
        if by and key.is_text != (by.datatype == "BYTES"):
            return f"the features of {quote(fill.key)} have {key.datatype} keys, but {quote(by.name)} is {by.datatype}"
        if by and by.shape is not None and not _fits(shape := filled_shape(by.shape, column, port), port.shape):
            return f"{what} gives it the shape {list(shape)}, but the model takes {list(port.shape or ())}"
        return None


def filled_shape(keys: Shape, column: Column, port: Port) -> Shape:
    """One value for each key. Keys of shape [N, 1] count as [N] where the input has no room for that axis."""
    keys = keys or (1,)
    while port.shape is not None and len(keys) + len(column.shape) > len(port.shape) and keys[1:][-1:] == (1,):
        keys = keys[:-1]
    return keys + column.shape


def _fits(shape: Shape, wanted: Shape | None) -> bool:
    if wanted is None:
        return True
    rank = max(len(shape), len(wanted))
    given, needed = (sizes + (1,) * (rank - len(sizes)) for sizes in (shape, wanted))
    return all(one == other or -1 in (one, other) for one, other in zip(given, needed, strict=True))


def affixed(key: str, names: Collection[str]) -> Iterator[tuple[str, str, str]]:
    """Each name that is the key with a prefix or a suffix, and those."""
    pattern = re.compile(rf"(.*[_./-]|){re.escape(key)}([_./-].*|)")
    for name in names:
        if name != key and (match := pattern.fullmatch(name)):
            yield name, match[1], match[2]
