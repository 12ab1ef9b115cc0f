"""Asks which versions a server would accept, so that compaction can keep the last good one.

The answer comes from the server's own update code, in a child process. So the samples and rules cannot differ from a
server's, and a model that crashes or holds the GIL does neither to the trainer.
"""

import os
import subprocess
import sys
from collections.abc import Collection, Mapping
from pathlib import Path

import msgspec

from freshrank.checkpoints.storage.store import Store
from session_group.errors import FreshrankError

VERDICTS_FILE = "verdicts.json"
_PROGRAM = "freshrank.processor.following.dry_run"
_TIMEOUT_S = 6 * 3600


class Verdict(msgspec.Struct, frozen=True):
    """What a server would do if a version were the newest."""

    served: int | None  # that version if it is accepted, and otherwise the last good one
    reason: str = ""  # why it is not accepted


def check_guards(
    store: Store, versions: Collection[int], scratch: Path, environment: Mapping[str, str]
) -> dict[int, Verdict]:
    """`scratch` needs room for the model's tables. `environment` is the one in which the store was opened."""
    command = [sys.executable, "-P", "-m", _PROGRAM, str(store), str(scratch), *map(str, sorted(versions))]
    path = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env={**environment, **path}, timeout=_TIMEOUT_S
        )
        if not done.returncode:
            return msgspec.json.decode((scratch / VERDICTS_FILE).read_bytes(), type=dict[int, Verdict])
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        cause = f"its process ended with status {done.returncode}: {last_line[:500]}"
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = str(error)
    raise FreshrankError(
        f"nothing was pruned, since the guards could not be run on {store}: {cause}; "
        "to prune without them, pass compaction_guards=False or run `freshrank compact --no-guards`"
    )
