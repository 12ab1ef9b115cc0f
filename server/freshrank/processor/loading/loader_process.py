"""The loader process. It answers each export's path and brief with a plan or an error, until its parent goes.

Plans and briefs cross in the encoding of the plan cache, so a new plan is the same as a cached one. An export
whose tables are remote comes itself, and its rows are asked of the parent.
"""

import os
from dataclasses import replace
from functools import partial

import msgspec

from freshrank.runtime.child import link_to_parent, listen
from session_group.errors import FreshrankError, ModelError, SettingsError
from session_group.graph.export import Export
from session_group.plan import Brief
from session_group.stored import Fetched
from session_group.tensors import Array

_NICENESS = 5  # requests come first


def _main() -> None:
    os.nice(_NICENESS)
    jobs = listen(link := link_to_parent())
    from session_group.planning.planner import make_plan

    def ask_for_rows(table: str, ids: Array) -> Array:
        link.send((table, ids))
        rows: Array = jobs.get()
        return rows

    while True:
        export, brief = jobs.get()
        for name, table in export.tensors.items() if isinstance(export, Export) else ():
            if isinstance(table, Fetched):
                export.tensors[name] = replace(table, get=partial(ask_for_rows, name))
        answer: bytes | FreshrankError
        try:
            answer = msgspec.msgpack.encode(make_plan(export, msgspec.msgpack.decode(brief, type=Brief)))
        except FreshrankError as error:
            answer = (SettingsError if isinstance(error, SettingsError) else ModelError)(str(error))
        except Exception as error:
            answer = ModelError(
                f"{'the model' if isinstance(export, Export) else export} could not be planned: {error!r}"
            )
        link.send(answer)


if __name__ == "__main__":
    _main()
