"""How one group treats ids: which inputs are keyed, which key is padding, and what an unknown id or key becomes."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

import numpy as np

from session_group.delta import Vocabulary, key_codes
from session_group.errors import SettingsError
from session_group.options import GroupOptions, check_patterns, choice_for
from session_group.plan import Plan
from session_group.tables.gather import REFUSE, ZEROS
from session_group.tables.keys import NO_PADDING
from session_group.tensors import DTYPES, Array, Shape, quote

NO_SUCH_ROW = -(2**31)  # outside every table, as an int32 too

# "strict" follows the settings. "lenient" reads row 0 for an unknown key that would be an error, so that a sample
# outlives its keys. "rows" takes row numbers in place of keys.
KeyMode = Literal["strict", "lenient", "rows"]


class KeyedInput(NamedTuple):
    name: str
    vocabulary: str
    row_bytes: int  # of a row number, as the graph takes it
    fallback: int
    padding: Array  # as `map_keys` takes it


class IdRules:
    def __init__(self, plan: Plan, vocabularies: Mapping[str, Vocabulary], options: GroupOptions) -> None:
        names = [port.name for port in plan.inputs]
        check_patterns("unknown_ids", options.unknown_ids, "input", names)
        check_patterns("default_row", options.default_row, "input", names)
        self._fallbacks = {
            name: {"error": REFUSE, "zeros": ZEROS, "default": choice_for(options.default_row, name, 0)}[
                choice_for(options.unknown_ids, name, "error")
            ]
            for name in names
        }
        owners = {name: vocabulary for vocabulary, entry in vocabularies.items() for name in entry.inputs}
        self.kinds: dict[str, str] = {name: vocabularies[vocabulary].kind for name, vocabulary in owners.items()}
        check_patterns("padding_key", options.padding_key, "keyed input", list(owners))
        check_patterns("padding_row", options.padding_row, "keyed input", list(owners))
        self.keyed = {
            port.name: KeyedInput(
                port.name,
                owners[port.name],
                DTYPES[port.datatype].itemsize,
                self._fallbacks[port.name],
                padding_of(port.name, self.kinds[port.name], options.padding_key, options.padding_row),
            )
            for port in plan.inputs
            if port.name in owners
        }
        for keyed in self.keyed.values():
            if keyed.fallback == ZEROS and (left := set(plan.keyed_tables[keyed.name]) - set(plan.tables)):
                raise SettingsError(
                    f"setting unknown_ids: input {quote(keyed.name)} cannot have zeros, since table "
                    f"{quote(left.pop())} is not lifted; use default"
                )

    def fallback(self, inputs: Iterable[str]) -> int:
        """For a lookup whose ids come from these inputs. Unless they all agree, an unknown id is an error."""
        choices = {self._fallbacks[name] for name in inputs}
        return choices.pop() if len(choices) == 1 else REFUSE

    def check_rows(self, plan: Plan, shapes: Mapping[str, Shape]) -> None:
        """Refuses settings that name a row which a table lacks."""
        reads = [(lookup.table, lookup.inputs) for block in plan.blocks for lookup in block.lookups]
        named = [("default_row", max(self.fallback(inputs), 0), table) for table, inputs in reads]
        named += [("default_row", max(self.fallback([bag.ids]), 0), bag.table) for bag in plan.bags]
        for keyed in self.keyed.values():
            named += [
                ("padding_row", row, table) for row in keyed.padding[1:] for table in plan.keyed_tables[keyed.name]
            ]
        for setting, row, table in named:
            if not -(size := shapes[table][0]) <= row < size:
                raise SettingsError(f"setting {setting}: row {row} is outside table {quote(table)} (0-{size - 1})")


def padding_of(name: str, kind: str, keys: Mapping[str, int | str], rows: Mapping[str, int]) -> Array:
    """A keyed input's padding code and row, or neither. A key that is set for all inputs is for those of its kind."""
    key = choice_for(keys, name, None)
    if key is not None and isinstance(key, str) == (kind == "string"):
        code = key_codes(np.array([key], object)).item() if isinstance(key, str) else key
        return np.array([code, choice_for(rows, name, 0)], np.int64)
    if key not in (None, keys.get("*")):
        raise SettingsError(f"setting padding_key: input {quote(name)} has {kind} keys, and {key!r:.200} is not one")
    return NO_PADDING
