"""The commands that write and list a model's versions."""

import json
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from session_group.errors import SettingsError

_Folder = Annotated[str, typer.Argument(metavar="MODEL_FOLDER", help="One model's folder, or its s3:// URL.")]
_Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def publish(
    export: Annotated[Path, typer.Argument(metavar="FILE.onnx", help="The export to publish.")],
    to: Annotated[str, typer.Option(metavar="MODEL_FOLDER", help="One model's folder, or its s3:// URL.")],
    keys: Annotated[
        Path | None, typer.Option(help="A JSON or .npz file: each keyed input's keys in row order.")
    ] = None,
    no_keys: Annotated[bool, typer.Option("--no-keys", help="Serve a keyed model by row number from now on.")] = False,
    parent: Annotated[int | None, typer.Option(help="The version to go on from, if not the newest.")] = None,
    full: Annotated[bool, typer.Option("--full", help="Write a full version even if a delta would do.")] = False,
    as_json: _Json = False,
) -> None:
    """Publish an export: as a delta if only its values changed, and otherwise as a full version."""
    from freshrank.checkpoints.publishing.compaction import KEEP_VERSIONS
    from freshrank.checkpoints.publishing.keyfile import read_keys
    from freshrank.checkpoints.publishing.writer import Writer
    from session_group.graph.export import read_export

    if keys and no_keys:
        raise SettingsError("--keys and --no-keys cannot go together")
    writer = Writer(to, KEEP_VERSIONS)
    if parent is not None:
        writer.resume(parent)
    given = read_keys(keys) if keys else {} if no_keys else None
    result = writer.publish(read_export(export), given, {}, full=full)
    print(
        json.dumps(result._asdict()) if as_json else f"published version {result.version} ({result.kind})", flush=True
    )
    writer.close()


def rollback(
    folder: _Folder, to: Annotated[int, typer.Option(help="The version to restore.")], as_json: _Json = False
) -> None:
    """Restore an earlier version on every server, as a new version."""
    from freshrank.checkpoints.publishing.writer import Writer

    version = Writer(folder, None).rollback(to)
    result = {"version": version, "kind": "rollback", "parent": to}
    print(json.dumps(result) if as_json else f"published version {version}, which restores version {to}")


def compact(
    folder: _Folder,
    keep: Annotated[int, typer.Option(min=1, help="How many of the last versions stay restorable.")] = 32,
    as_json: _Json = False,
) -> None:
    """Write a snapshot and prune old versions. Safe beside running servers and trainers."""
    from freshrank.checkpoints.publishing import compaction
    from freshrank.checkpoints.reading.repository import ModelFolder
    from freshrank.checkpoints.storage.location import open_store

    result = compaction.compact(ModelFolder(open_store(folder)), keep, newest=True)
    written = ", ".join(f"version {number}" for number in result.snapshots) or "none needed"
    print(json.dumps(asdict(result)) if as_json else f"new snapshots: {written}; versions pruned: {len(result.pruned)}")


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
        note = entry.problem or ("snapshot" if entry.snapshot else "")
        line = f"{entry.version:>8}  {when}  {entry.kind:8}  {parent:>8}  {entry.rows:>11,}  {entry.bytes:>15,}  {note}"
        print(line.rstrip())
