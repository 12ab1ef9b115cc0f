"""How one group treats ids: which inputs are keyed, and what an unknown id or key becomes."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from session_group.delta import Vocabulary, nearest
from session_group.errors import SettingsError
from session_group.options import GroupOptions, for_input, matches
from session_group.plan import Plan
from session_group.tables.gather import REFUSE, ZEROS
from session_group.tensors import DTYPES, quote

NO_SUCH_ROW = -(2**31)  # outside every table, as an int32 too


class KeyedInput(NamedTuple):
    name: str
    position: int
    vocabulary: str
    row_bytes: int  # of a row number, as the graph takes it
    fallback: int


class IdRules:
    def __init__(self, plan: Plan, vocabularies: Mapping[str, Vocabulary], options: GroupOptions) -> None:
        names = [port.name for port in plan.inputs]
        for setting, choices in (("unknown_ids", options.unknown_ids), ("default_row", options.default_row)):
            for pattern in choices:
                if pattern != "*" and not any(matches(name, pattern) for name in names):
                    raise SettingsError(
                        f"setting {setting}: no input matches {quote(pattern)}; {nearest(pattern, names)}"
                    )
        self._fallbacks = {
            name: {"error": REFUSE, "zeros": ZEROS, "default": for_input(options.default_row, name, 0)}[
                for_input(options.unknown_ids, name, "error")
            ]
            for name in names
        }
        owners = {name: vocabulary for vocabulary, entry in vocabularies.items() for name in entry.inputs}
        self.kinds: dict[str, str] = {name: vocabularies[vocabulary].kind for name, vocabulary in owners.items()}
        self.keyed = tuple(
            KeyedInput(
                port.name, position, owners[port.name], DTYPES[port.datatype].itemsize, self._fallbacks[port.name]
            )
            for position, port in enumerate(plan.inputs)
            if port.name in owners
        )
        for keyed in self.keyed:
            if keyed.fallback == ZEROS and (left := set(plan.keyed_tables[keyed.name]) - set(plan.tables)):
                raise SettingsError(
                    f"setting unknown_ids: input {quote(keyed.name)} cannot have zeros, since table "
                    f"{quote(left.pop())} is not lifted; use default"
                )

    def fallback(self, inputs: Iterable[str]) -> int:
        """For a lookup whose ids come from these inputs. Unless they all agree, an unknown id is an error."""
        choices = {self._fallbacks[name] for name in inputs}
        return choices.pop() if len(choices) == 1 else REFUSE

    def check_default_rows(self, plan: Plan, sizes: Mapping[str, int]) -> None:
        for lookup in (lookup for block in plan.blocks for lookup in block.lookups):
            if (row := self.fallback(lookup.inputs)) >= sizes[lookup.table]:
                raise SettingsError(
                    f"setting default_row: row {row} is outside table {quote(lookup.table)} "
                    f"(0-{sizes[lookup.table] - 1})"
                )
