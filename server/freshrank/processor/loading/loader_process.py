"""The loader process. It answers each export's path and brief with a plan or an error, until its parent goes.

Plans and briefs cross in the encoding of the plan cache, so a new plan is the same as a cached one.
"""

import os
from pathlib import Path

import msgspec

from freshrank.runtime.child import link_to_parent, listen
from session_group.errors import FreshrankError, ModelError, SettingsError
from session_group.plan import Brief

_NICENESS = 5  # requests come first


def _main() -> None:
    os.nice(_NICENESS)
    jobs = listen(link := link_to_parent())
    from session_group.planning.planner import make_plan

    while True:
        path, brief = jobs.get()
        answer: bytes | FreshrankError
        try:
            answer = msgspec.msgpack.encode(make_plan(Path(path), msgspec.msgpack.decode(brief, type=Brief)))
        except FreshrankError as error:
            answer = (SettingsError if isinstance(error, SettingsError) else ModelError)(str(error))
        except Exception as error:
            answer = ModelError(f"{path} could not be planned: {error!r}")
        link.send(answer)


if __name__ == "__main__":
    _main()
