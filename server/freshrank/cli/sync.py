"""The command that keeps a remote store filled."""

import json
import signal
import sys
import time
from contextlib import closing
from typing import Annotated

import typer

from session_group.errors import FreshrankError, RemoteError, SettingsError

_INTERVAL_S, _LONGEST_PAUSE_S = 1, 30


def sync(
    folder: Annotated[str, typer.Argument(metavar="MODEL_FOLDER", help="One model's folder, or its s3:// URL.")],
    to: Annotated[
        str, typer.Option(metavar="URL", envvar="FRESHRANK_REMOTE_STORE", help="The store, as redis://HOST:PORT.")
    ],
    follow: Annotated[bool, typer.Option("--follow", help="Go on until stopped, as versions come.")] = False,
    lag_versions: Annotated[
        int, typer.Option(min=0, help="How far the base stays behind the newest version. A rollback so far is quick.")
    ] = 32,
    as_json: Annotated[bool, typer.Option("--json", help="Print the base as JSON.")] = False,
) -> None:
    """Write a model's tables and features to Valkey or Redis, and move that base forward."""
    from freshrank.checkpoints.errors import ConflictError
    from freshrank.config.remote_url import check_client, checked_url

    check_client()
    from freshrank.remote.model_sync import ModelSync

    try:
        url = checked_url(to)
    except ValueError as error:
        raise SettingsError(f"--to: {error}") from None
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0 if follow else 128 + signal.SIGTERM))  # it may stop anywhere
    with closing(ModelSync(folder, url, lag_versions)) as model:
        shown, told, pause_s = "", [""], _INTERVAL_S
        while True:
            try:
                base, features = model.run()
                problems, pause_s = model.warnings, _INTERVAL_S
            except FreshrankError as error:
                if not follow or isinstance(error, ConflictError):
                    raise
                problems = [f"{error}; trying again"]  # a damaged version costs a whole reading each time
                pause_s = _INTERVAL_S if isinstance(error, RemoteError) else min(2 * pause_s, _LONGEST_PAUSE_S)
            else:
                if (result := _shown(base, features, as_json)) != shown:
                    print(shown := result, flush=True)
            for problem in problems:
                if problem not in told:
                    print(f"warning: {problem}", file=sys.stderr, flush=True)
            if not follow:
                return
            told = problems
            time.sleep(pause_s)


def _shown(base: int, features: dict[str, int], as_json: bool) -> str:
    if as_json:
        return json.dumps({"base": base} | ({"features": features} if features else {}))
    return "; ".join([f"the base is version {base}", *(f"of features {key}, {n}" for key, n in features.items())])
