"""The command that publishes a DeepRec trainer's checkpoints."""

import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from session_group.errors import SettingsError
from session_group.tensors import quote

_POLL_S = 1


def follow_deeprec(
    checkpoints: Annotated[Path, typer.Argument(metavar="CHECKPOINT_DIR", help="The folder that DeepRec saves to.")],
    to: Annotated[str, typer.Option(metavar="MODEL_FOLDER", help="One model's folder, or its s3:// URL.")],
    table: Annotated[
        list[str],
        typer.Option(metavar="NAME=VARIABLE", help="An input or table of the export, and its variable. Repeat it."),
    ],
    once: Annotated[bool, typer.Option("--once", help="Publish what is there, and fail instead of waiting.")] = False,
) -> None:
    """Publish DeepRec's newest full checkpoint, and then each new checkpoint as one version.

    The graph and the dense weights come from an ONNX export beside the checkpoint, such as model.ckpt-100.onnx.
    """
    from freshrank.checkpoints.deeprec.follower import Follower
    from freshrank.checkpoints.deeprec.saved import NotReadyError

    if not (checkpoints := checkpoints.expanduser()).is_dir():
        raise SettingsError(f"{checkpoints} is not a folder; give DeepRec's checkpoint_dir, on a mounted disk")
    with closing(Follower(checkpoints, to, _parse_tables(table))) as follower:
        said = ""
        while True:
            try:
                for checkpoint, version in follower.catch_up():
                    print(f"published {checkpoint.prefix.name} as version {version}", flush=True)
            except NotReadyError as error:
                if once:
                    raise
                if str(error) != said:
                    print(f"waiting: {(said := str(error))}", file=sys.stderr, flush=True)
            if once:
                return
            time.sleep(_POLL_S)


def _parse_tables(flags: list[str]) -> dict[str, str]:
    tables: dict[str, str] = {}
    for flag in flags:
        table, _, variable = (part.strip() for part in flag.rpartition("="))
        if not table or not variable:
            raise SettingsError(f"--table takes NAME=VARIABLE, not {quote(flag)}")
        variable = variable.removesuffix(":0")  # as TensorFlow prints a variable's name
        if tables.setdefault(table, variable) != variable:
            raise SettingsError(f"--table gives {quote(table)} two variables")
    return tables
