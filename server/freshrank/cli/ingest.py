"""`freshrank ingest`."""

import json
import signal
from contextlib import closing, suppress
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class End(StrEnum):
    earliest = "earliest"
    latest = "latest"


def ingest(
    model_folder: Annotated[str, typer.Argument(metavar="MODEL_FOLDER", help="One model's folder, or its s3:// URL.")],
    brokers: Annotated[str, typer.Option(metavar="HOST:PORT", help="Kafka's brokers, with commas between them.")],
    topic: Annotated[str, typer.Option(metavar="NAME", help="The topic with this model's updates.")],
    properties: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The Kafka client's properties, such as for TLS and SASL.")
    ] = None,
    interval_ms: Annotated[
        int, typer.Option(min=0, max=3_600_000, help="The time from one version to the next, while updates arrive.")
    ] = 100,
    max_bytes: Annotated[
        int, typer.Option(min=1, max=2**29, help="Publish sooner, once the waiting messages have this size.")
    ] = 32 * 2**20,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Log and count bad messages, and go on.")] = False,
    until_end: Annotated[bool, typer.Option("--until-end", help="Exit once the topic has been read.")] = False,
    reset_to: Annotated[
        End | None, typer.Option(help="Store this end of the topic as the place to go on from, and exit.")
    ] = None,
    keep_versions: Annotated[
        int, typer.Option(min=0, help="How many versions compaction keeps restorable. 0 turns it off.")
    ] = 32,
    untied: Annotated[
        list[str] | None, typer.Option(metavar="TABLE", help="It only happens to equal another. May be repeated.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the counts, and the log, as JSON.")] = False,
) -> None:
    """Publish the updates in a Kafka topic as versions, each exactly once."""
    signals: list[int] = []

    def stop(number: int, _: object) -> None:
        signals.append(number)
        signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once, which is safe too

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)

    from freshrank.ingest.client import read_properties
    from freshrank.ingest.ingester import Ingester, Options
    from freshrank.ingest.topic import StoppedError, Topic
    from freshrank.runtime.logs import configure_logging

    def stopping() -> bool:
        return bool(signals)

    configure_logging("json" if as_json else "text")
    options = Options(interval_ms / 1000, max_bytes, skip_bad, keep_versions or None, untied or ())
    with (
        closing(Topic(brokers, topic, read_properties(properties) if properties else {}, stopping)) as source,
        closing(Ingester(model_folder, source, options, stopping)) as ingester,
        suppress(StoppedError),
    ):
        if reset_to:
            ingester.reset(latest=reset_to is End.latest)
        else:
            ingester.run(until_end)
    counts = asdict(ingester.counts)
    print(json.dumps(counts) if as_json else ", ".join(f"{name}: {count:,}" for name, count in counts.items()))
