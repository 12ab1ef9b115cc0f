"""`freshrank features`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from session_group.errors import DeltaError, SettingsError


def features(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Parquet, CSV or JSON Lines, with a row for each key.")],
    to: Annotated[str, typer.Option(metavar="MODEL_FOLDER", help="One model's folder, or its s3:// URL.")],
    key: Annotated[str, typer.Option(metavar="INPUT", help="The input, and the file's column, that holds the keys.")],
    column: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Read this column and no others. May be repeated.")
    ] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Drop the keys and columns that the file lacks.")] = False,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the file's keys from the set.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Publish a catalogue, or changes to it, so that requests can send keys in place of features."""
    from rich.console import Console
    from rich.progress import Progress

    from freshrank.checkpoints.publishing.feature_file import FeatureReader
    from freshrank.checkpoints.publishing.feature_publisher import FeaturePublisher, NewColumnError, column_ports
    from freshrank.checkpoints.publishing.feature_values import CellError
    from freshrank.checkpoints.reading.features import read_schema, set_store
    from freshrank.checkpoints.reading.repository import ModelFolder
    from freshrank.checkpoints.storage.location import open_store
    from session_group.tensors import quote

    if remove and (replace or column):
        raise SettingsError("--remove reads only the keys, so it cannot go with --replace or --column")
    store, console = open_store(to), Console(stderr=True)
    with FeaturePublisher(to, key) as publisher:
        schema = None if replace else read_schema(ModelFolder(set_store(store, key)))
        reader = FeatureReader(key, column_ports(store, key), schema, () if remove else column or None)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task("Reading", total=1)
            table = reader.read(file.expanduser(), lambda done: bar.update(task, completed=done))
            bar.update(task, description="Publishing", total=None)
            write, version = publisher.replace if replace else publisher.update, None
            while version is None:
                try:
                    version = publisher.update((), removed=table.keys) if remove else write(table.keys, table.columns)
                except CellError as error:
                    raise DeltaError(f"{file}: {table.describe(error)}; nothing was published") from None
                except NewColumnError as error:
                    if error.column not in table.spare or len(table.columns) == 1:
                        raise
                    del table.columns[error.column]
                    table.left_out[error.column] = "it is new, and the file does not have every key"
        for name, reason in table.left_out.items():
            print(f"note: column {quote(name)}, which the model does not take, is left out: {reason}", file=sys.stderr)
        count, names = len(table.keys), list(table.columns)
        result = {"version": version, "key": key, "rows": count, "columns": names, "left_out": table.left_out}
        what = "removed" if remove else f"with {', '.join(map(quote, names)) or 'no columns'}"
        text = f"published version {version} of the features of {quote(key)}: {count:,} key{'s' * (count != 1)} {what}"
        print(json.dumps(result) if as_json else text, flush=True)
