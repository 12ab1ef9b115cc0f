"""What the demo found. Its fields are the JSON that `--json` prints."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from freshrank.api.grpc.choice import describe_transport
from freshrank.demo.load import Load
from freshrank.demo.quality import Quality
from freshrank.demo.recommend import Recommendations
from freshrank.demo.replay import FRESH, FROZEN


@dataclass(frozen=True)
class Data:
    source: str
    generated: bool
    credit: str | None
    ratings: int
    trained_on: int
    replayed: int
    requests: int


@dataclass(frozen=True)
class Updates:
    deltas: int
    new_users: int
    new_movies: int


@dataclass(frozen=True)
class Spread:
    p50: float
    p99: float

    @classmethod
    def in_ms(cls, seconds: Sequence[float]) -> Self:
        return cls(*(round(1000 * float(value), 3) for value in np.percentile(seconds, [50, 99])))


@dataclass(frozen=True)
class Lag:
    from_call: Spread
    from_return: Spread


@dataclass(frozen=True)
class Serving:
    http: str
    grpc: str
    admin: str
    curl: str


@dataclass(frozen=True)
class Report:
    data: Data
    auc: dict[str, Quality]
    updates: Updates
    largest_score_difference: float
    publish_to_serve_ms: Lag
    loadgen: Load
    recommendations: Recommendations
    grpc_transport: str
    folder: str | None
    serving: Serving | None


def show(report: Report, console: Console) -> None:
    def heading(text: str) -> None:
        console.print(Text(f"\n{text}", "bold"))

    def say(text: str, style: str = "") -> None:
        console.print(Padding(Text(text, style), (0, 0, 0, 2), expand=False))

    def command(text: str) -> None:
        console.print(Text(f"  {text}", "cyan"), soft_wrap=True)  # on one line, so that it can be pasted

    data, updates, lag, load = report.data, report.updates, report.publish_to_serve_ms, report.loadgen
    heading(f"Ranking quality on {data.replayed:,} {'generated ' * data.generated}ratings, scored through the server")
    table = Table("Model", "AUC overall", "AUC within a request", box=box.SIMPLE_HEAD, show_edge=False)
    for name, label in ((FROZEN, "frozen: never updated"), (FRESH, f"fresh: {updates.deltas:,} deltas")):
        table.add_row(label, _figure(report.auc[name].overall), _figure(report.auc[name].within_request))
    console.print(Padding(table, (0, 0, 0, 1), expand=False))
    say("Overall AUC also rewards learning how generous a user is. Within a request, only the order counts.", "dim")
    say(f"The deltas brought {updates.new_users:,} new users and {updates.new_movies:,} new movies.")
    say(f"Served scores differed from the trainer's own by at most {report.largest_score_difference:.1g}.")

    heading("From publish to the first answer by the new version, timed by a caller")
    for label, spread in (("from before the publish call", lag.from_call), ("from its return", lag.from_return)):
        say(f"{label:29} median {spread.p50:.1f} ms, p99 {spread.p99:.1f} ms")

    heading(f"LoadGen, Server scenario over gRPC, while {load.deltas} more deltas were published")
    say("gRPC transport: native" if report.grpc_transport == "native" else describe_transport("grpcio"))
    latencies = ", ".join(f"{name} {value:.2f} ms" for name, value in load.latency_ms.items())
    verdict = f"{'VALID' if load.valid else 'INVALID'} against a p99 bound of {load.latency_bound_ms:g} ms"
    say(verdict, "green" if load.valid else "yellow")
    for reason in load.reasons:
        say(reason, "yellow")
    say(f"{load.qps:,.0f} requests a second, of {load.mean_candidates:.0f} candidates on average")
    say(latencies)
    say(f"The rate was chosen from a short trial, which reached {load.trial_qps:,.0f}; it is not a peak.", "dim")
    say(load.disclaimer, "dim")

    picks = report.recommendations
    heading(f"The best of {picks.movies:,} movies for user {picks.user_id}, without the {picks.seen:,} already seen")
    say("The server holds each movie's likes and dislikes. The request names only the user and those movies.", "dim")
    table = Table("", "At first", "Score", "After the change", "Score", box=box.SIMPLE_HEAD, show_edge=False)
    for place, pair in enumerate(zip(picks.before, picks.after, strict=True), 1):
        table.add_row(str(place), *(cell for pick in pair for cell in (_title(pick.title), f"{pick.score:.3f}")))
    console.print(Padding(table, (0, 0, 0, 1), expand=False))
    for pick in picks.before[:1]:
        say(
            f"The change gave {_title(pick.title)} {picks.new_dislikes:,} more dislikes. "
            f"It was served {picks.change_served_ms:.1f} ms after the call, with no training."
        )

    console.print()
    console.print(Text(data.credit or f"Data: {data.source}.", "dim"))
    if report.folder:
        heading("The repository and the replayed requests are kept in")
        command(report.folder)
    if serving := report.serving:
        heading(f"Serving until Ctrl-C: HTTP {serving.http}, gRPC {serving.grpc}, admin {serving.admin}")
        command(serving.curl)


def _title(text: str) -> Text:
    """A file's text must not steer the terminal."""
    return Text("".join(filter(str.isprintable, text)))


def _figure(auc: float | None) -> str:
    return "none: no request holds both kinds" if auc is None else f"{auc:.3f}"
