"""`freshrank serve`. Its flags are made from `ServerSettings`, so each setting has one, with the same help."""

import inspect
import os
import socket
from pathlib import Path
from typing import Annotated, Any

import typer

from freshrank.config.server import ServerSettings
from freshrank.runtime.interpreter import pause_collection

_METAVARS = {"port": "PORT", "s": "SECONDS", "bytes": "BYTES", "dir": "FOLDER", "gateways": "N", "connections": "N"}
_METAVARS |= {"flight": "BYTES", "cert": "FILE", "key": "FILE", "ca": "FILE"}


def serve(
    path: Annotated[
        str, typer.Argument(help="An .onnx file, one model's folder, a repository of them, or an s3:// URL.")
    ],
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A model setting, over config.yaml. May be repeated."),
    ] = None,
    deeprec_config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.json",
            envvar="FRESHRANK_DEEPREC_CONFIG",
            help="A DeepRec Processor configuration to take model settings from. --set goes over it.",
        ),
    ] = None,
    launcher_fd: Annotated[int | None, typer.Option(hidden=True)] = None,
    **flags: Any,
) -> None:
    """Serve models over HTTP and gRPC, and follow their new versions.

    Each server flag is also an environment variable: --http-port is FRESHRANK_HTTP_PORT.
    """
    settings = ServerSettings.from_flags(**flags)
    if deeprec_config is not None:
        from freshrank.config.deeprec import translate
        from freshrank.runtime.logs import configure_logging

        configure_logging(settings.log_format, settings.log_level)
        overrides = [*translate(deeprec_config, settings), *(overrides or ())]
    launcher = None
    if launcher_fd is not None:
        launcher = socket.socket(fileno=launcher_fd)
        launcher.set_inheritable(False)

    # gRPC would write a line of its own form for each failed handshake, without bound.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    pause_collection()
    from freshrank.runtime.footprint import lean_imports, release_compiler_pages

    with lean_imports():
        from freshrank import serve as lifecycle
    release_compiler_pages()
    lifecycle.serve(path, settings, overrides or (), launcher)


def _flag(name: str) -> inspect.Parameter:
    """Values stay text, so that one parser reads them and the environment alike."""
    field, word, flag = ServerSettings.model_fields[name], name.rpartition("_")[2], name.replace("_", "-")
    is_switch = field.annotation is bool
    option = typer.Option(
        f"--{flag}/--no-{flag}" if is_switch else f"--{flag}",
        metavar=None if is_switch else _METAVARS.get(word, word.upper()),
        help=field.description,
        show_default=False if is_switch or field.default in (None, []) else str(field.default),
    )
    kind: Any = bool if is_switch else list[str] if field.default == [] else str
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )


_own = [one for one in inspect.signature(serve).parameters.values() if one.kind is not one.VAR_KEYWORD]
serve.__signature__ = inspect.Signature([*_own, *map(_flag, ServerSettings.model_fields)])  # type: ignore[attr-defined]
