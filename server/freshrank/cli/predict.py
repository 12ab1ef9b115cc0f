"""`freshrank predict`: sends the requests in a file to a running server, and prints the answers."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from freshrank.cli import options
from session_group.errors import FreshrankError, SettingsError


def predict(
    model: Annotated[str, typer.Argument(help="The model's name.")],
    file: Annotated[Path, typer.Argument(help="JSON, JSON Lines, CSV, Parquet or NPZ; - is standard input.")],
    target: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="The gRPC address, or several with commas.")
    ] = "127.0.0.1:8001",
    output: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Print only this output. May be repeated.")
    ] = None,
    version: Annotated[int | None, typer.Option(min=0, help="The version to ask; by default the newest.")] = None,
    min_version: Annotated[int | None, typer.Option(min=0, help="Take no answer from an older version.")] = None,
    batch_rows: Annotated[int, typer.Option(min=1, help="How many rows of a table make one request.")] = 4096,
    top_k: Annotated[int | None, typer.Option(min=1, help="Print only the best rows of each request.")] = None,
    candidates: Annotated[
        str | None, typer.Option(metavar="KEY", help="Rank every stored item for each row, which is then a user.")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Leave this item out of --candidates. May be repeated.")
    ] = None,
    where: Annotated[
        str | None, typer.Option(metavar="JSON", help='A filter on stored columns, such as {"in_stock": 1}.')
    ] = None,
    weights: Annotated[
        str | None, typer.Option(metavar="JSON", help='Rank by a blend of outputs, such as {"click": 1, "buy": 5}.')
    ] = None,
    timeout_s: Annotated[float, typer.Option(metavar="SECONDS", help="How long each request may take.")] = 30,
    token_file: options.TokenFile = None,
    tls: options.Tls = False,
    tls_ca: options.TlsCa = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each request, not CSV.")] = False,
) -> None:
    """Send the requests or rows in a file to a server, and print the answers in the same order."""
    from freshrank.cli.predict_files import CsvPrinter, print_json, read_for, read_users
    from freshrank.config.access import callers_token
    from freshrank_client import Client, ClientError, Tls

    if (exclude or where) and not candidates:
        raise SettingsError(f"--{'where' if where else 'exclude'} needs --candidates")
    if (candidates or weights) and not top_k:
        raise SettingsError(f"--{'candidates' if candidates else 'weights'} needs --top-k")
    given = {"top_k": top_k, "candidates": candidates, "candidates_filter": where, "top_k_weights": weights}
    parameters = {name: value for name, value in given.items() if value}
    token = callers_token(token_file)
    security = Tls(tls_ca, tls_cert, tls_key) if tls_ca or tls_cert or tls_key else tls
    show, place = print_json if as_json else CsvPrinter().print, f"{target}: "
    try:
        with Client(target, timeout_s=timeout_s, connections=1, token=token, tls=security) as client:
            metadata = client.metadata(model, version=version)
            requests = (
                read_users(metadata, file, candidates, exclude or ())
                if candidates
                else read_for(metadata, file, batch_rows)
            )
            for number, inputs in enumerate(requests, 1):
                place = f"request {number} of {len(requests)}: "
                answer = client.predict(
                    model, inputs, outputs=output or (), version=version, min_version=min_version, parameters=parameters
                )
                show(number, answer)
    except ClientError as error:
        raise FreshrankError(str(error) if target in str(error) else f"{place}{error}") from None
    sys.stdout.flush()  # here, a reader that has gone is no traceback
