"""How one group treats ids: which inputs are keyed, and what an unknown id or key becomes."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from session_group.delta import Vocabulary
from session_group.errors import SettingsError
from session_group.options import GroupOptions, check_patterns, choice_for
from session_group.plan import Plan
from session_group.tables.gather import REFUSE, ZEROS
from session_group.tensors import DTYPES, quote

NO_SUCH_ROW = -(2**31)  # outside every table, as an int32 too

# "strict" follows the settings. "lenient" reads row 0 for an unknown key that would be an error, so that a sample
# outlives its keys. "rows" takes row numbers in place of keys.
KeyMode = Literal["strict", "lenient", "rows"]


class KeyedInput(NamedTuple):
    name: str
    vocabulary: str
    row_bytes: int  # of a row number, as the graph takes it
    fallback: int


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
        self.keyed = {
            port.name: KeyedInput(
                port.name, owners[port.name], DTYPES[port.datatype].itemsize, self._fallbacks[port.name]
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

    def check_default_rows(self, plan: Plan, sizes: Mapping[str, int]) -> None:
        for lookup in (lookup for block in plan.blocks for lookup in block.lookups):
            if (row := self.fallback(lookup.inputs)) >= sizes[lookup.table]:
                raise SettingsError(
                    f"setting default_row: row {row} is outside table {quote(lookup.table)} "
                    f"(0-{sizes[lookup.table] - 1})"
                )
