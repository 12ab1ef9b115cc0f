"""The commands that write and list a model's versions."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from session_group.errors import SettingsError

_Folder = Annotated[
    str, typer.Argument(metavar="MODEL_FOLDER", help="One model's folder or its `features/KEY`, or an s3:// URL.")
]
_Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
_GUARDS_HELP = "Before pruning, run a server's guards, and keep the last version that passes them."
_HELD = "publishing is on hold until `freshrank release`"


def publish(
    export: Annotated[Path, typer.Argument(metavar="FILE.onnx", help="The export to publish.")],
    to: Annotated[str, typer.Option(metavar="MODEL_FOLDER", help="One model's folder, or its s3:// URL.")],
    keys: Annotated[
        Path | None, typer.Option(help="A JSON or .npz file: each keyed input's keys in row order.")
    ] = None,
    no_keys: Annotated[bool, typer.Option("--no-keys", help="Serve a keyed model by row number from now on.")] = False,
    parent: Annotated[int | None, typer.Option(help="The version to go on from, if not the newest.")] = None,
    full: Annotated[bool, typer.Option("--full", help="Write a full version even if a delta would do.")] = False,
    compaction_guards: Annotated[bool, typer.Option(help=_GUARDS_HELP)] = True,
    as_json: _Json = False,
) -> None:
    """Publish an export: as a delta if only its values changed, and otherwise as a full version."""
    from freshrank.checkpoints.publishing.compaction import KEEP_VERSIONS
    from freshrank.checkpoints.publishing.keyfile import read_keys
    from freshrank.checkpoints.publishing.writer import Writer
    from session_group.graph.export import read_export

    if keys and no_keys:
        raise SettingsError("--keys and --no-keys cannot go together")
    writer = Writer(to, KEEP_VERSIONS, guards=compaction_guards)
    if parent is not None:
        writer.resume(parent)
    given = read_keys(keys) if keys else {} if no_keys else None
    with _showing_log():
        result = writer.publish(read_export(export), given, {}, full=full)
        fields = {name: value for name, value in result._asdict().items() if value}
        print(json.dumps(fields) if as_json else f"published version {result.version} ({result.kind})", flush=True)
        writer.close()


def rollback(
    folder: _Folder,
    to: Annotated[int, typer.Option(help="The version to restore.")],
    hold: Annotated[bool, typer.Option("--hold", help="Refuse every publish until `freshrank release`.")] = False,
    as_json: _Json = False,
) -> None:
    """Restore an earlier version on every server, as a new version."""
    from freshrank.checkpoints.publishing.writer import Writer

    version = Writer(folder, None).rollback(to, with_hold=hold)
    result = {"version": version, "kind": "rollback", "parent": to}
    print(json.dumps(result) if as_json else f"published version {version}, which restores version {to}")
    if hold and not as_json:
        print(_HELD)


def release(folder: _Folder, as_json: _Json = False) -> None:
    """End the hold of `rollback --hold`, so that trainers can publish again."""
    from freshrank.checkpoints.publishing.hold import release_hold
    from freshrank.checkpoints.reading.repository import ModelFolder
    from freshrank.checkpoints.storage.location import open_store

    released = release_hold(ModelFolder(open_store(folder)))
    print(json.dumps({"released": released}) if as_json else "released the hold" if released else "there is no hold")


def compact(
    folder: _Folder,
    keep: Annotated[int, typer.Option(min=1, help="How many of the last versions stay restorable.")] = 32,
    guards: Annotated[bool, typer.Option(help=_GUARDS_HELP)] = True,
    as_json: _Json = False,
) -> None:
    """Write a snapshot and prune old versions. Safe beside running servers and trainers."""
    from freshrank.checkpoints.publishing import compaction
    from freshrank.checkpoints.reading.features import read_schema
    from freshrank.checkpoints.reading.repository import ModelFolder
    from freshrank.checkpoints.storage.location import open_store

    versions = ModelFolder(open_store(folder))
    guards = guards and not read_schema(versions)  # a feature set has no scores to guard
    result = compaction.compact(versions, keep, newest=True, guards=guards)
    fields = asdict(result)
    if result.warning:
        print(f"warning: {result.warning}", file=sys.stderr)
    else:
        del fields["warning"]
    written = ", ".join(f"version {number}" for number in result.snapshots) or "none needed"
    print(json.dumps(fields) if as_json else f"new snapshots: {written}; versions pruned: {len(result.pruned)}")


def history(folder: _Folder, as_json: _Json = False) -> None:
    """List a model's versions."""
    from freshrank.checkpoints.errors import CheckpointError
    from freshrank.checkpoints.reading.history import read_history
    from freshrank.checkpoints.reading.repository import ModelFolder
    from freshrank.checkpoints.storage.location import open_store

    if not (entries := read_history(ModelFolder(open_store(folder)))):
        raise CheckpointError(f"{folder} holds no version; name one model's folder")
    if as_json:
        print(json.dumps([asdict(entry) for entry in entries]))
        return
    print(f"{'version':>8}  {'time (UTC)':19}  {'kind':8}  {'parent':>8}  {'rows':>11}  {'bytes':>15}")
    for entry in entries:
        when = datetime.fromtimestamp(entry.time, UTC).strftime("%Y-%m-%d %H:%M:%S")
        parent = "" if entry.parent is None else entry.parent
        note = entry.problem or entry.reason or ("snapshot" if entry.snapshot else "")
        line = f"{entry.version:>8}  {when}  {entry.kind:8}  {parent:>8}  {entry.rows:>11,}  {entry.bytes:>15,}  {note}"
        print(line.rstrip())
    if entries[-1].held:
        print(_HELD)


@contextmanager
def _showing_log() -> Iterator[None]:
    """Sends what the publisher logs, such as why a version is full, to standard error."""
    log, handler = logging.getLogger("freshrank.publisher"), logging.StreamHandler()
    level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
