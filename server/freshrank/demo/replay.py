"""The replay: score a round through the server, train on it, publish the change, and wait until that is served."""

import copy
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from freshrank.checkpoints.publishing.publisher import Publisher
from freshrank.demo.ranker import Ranker
from freshrank.demo.ratings import Ratings
from freshrank.demo.schedule import Round
from freshrank.runtime.launch import Server
from freshrank_client import Client
from session_group.errors import DeltaError, ModelError
from session_group.tensors import Array

FROZEN, FRESH = "frozen", "fresh"
TOLERANCE = {"cpu": 1e-5, "cuda": 1e-3}
SERVE_TIMEOUT_S = 30
PROBE_PAUSE_S = 0.001  # or the probe would take a core from the update that it times


@dataclass
class Record:
    """What the caller saw."""

    scores: dict[str, list[Array]] = field(default_factory=lambda: {FROZEN: [], FRESH: []})
    liked: list[Array] = field(default_factory=list)
    largest_difference: float = 0.0
    from_call_s: list[float] = field(default_factory=list)
    from_return_s: list[float] = field(default_factory=list)


class Replay:
    def __init__(self, server: Server, client: Client, publisher: Publisher, ranker: Ranker) -> None:
        """Both models must be serving `ranker` as it is now."""
        self.record = Record()
        self._server, self._client, self._publisher = server, client, publisher
        self._rankers = {FROZEN: copy.deepcopy(ranker), FRESH: ranker}
        self._versions = dict.fromkeys(self._rankers, publisher.version)
        on_gpu = any(session.device.startswith("cuda") for model in server.status() for session in model.sessions)
        self.tolerance = TOLERANCE["cuda" if on_gpu else "cpu"]

    def run(self, rounds: Sequence[Round]) -> Iterator[Round]:
        """Yields each round when its delta is being served."""
        for one in rounds:
            for request in one.requests:
                self.record.liked.append(request.liked)
                for model, scores in self.record.scores.items():
                    scores.append(self.score(model, request))
            from_call_s, from_return_s = self.update(one)
            self.record.from_call_s.append(from_call_s)
            self.record.from_return_s.append(from_return_s)
            yield one

    def update(self, one: Round) -> tuple[float, float]:
        """Trains and publishes. Returns the seconds until that was served, from the publish call and from its end."""
        change = self._rankers[FRESH].learn(one.ratings)
        called = time.perf_counter()
        self._versions[FRESH] = version = self._publisher.update(change.rows, weights=change.weights)
        returned = time.perf_counter()
        self._await(version, one.requests[0])
        served = time.perf_counter()
        return served - called, served - returned

    def score(self, model: str, request: Ratings) -> Array:
        """The server's scores, which must be the trainer's own and come from the version last published."""
        reply = self._client.predict(model, request.inputs())
        if reply.version != self._versions[model]:
            raise ModelError(f"model {model} answered from version {reply.version}, not {self._versions[model]}")
        scores = reply["score"][:, 0]
        difference = float(np.abs(scores - self._rankers[model].score(request)).max())
        if not difference <= self.tolerance:
            raise ModelError(
                f"version {reply.version} of model {model} gave scores that differ from the trainer's by "
                f"{difference:.2g}, over the limit of {self.tolerance:g}"
            )
        self.record.largest_difference = max(self.record.largest_difference, difference)
        return scores

    def _await(self, version: int, probe: Ratings) -> None:
        """The probe's scores are dropped: the new version has seen its labels."""
        deadline, inputs = time.monotonic() + SERVE_TIMEOUT_S, probe.inputs()
        while self._client.predict(FRESH, inputs).version < version:
            if time.monotonic() > deadline:
                reasons = "".join(f"; {each.reason}" for model in self._server.status() for each in model.refusals)
                raise DeltaError(f"version {version} was not served within {SERVE_TIMEOUT_S} s{reasons}")
            time.sleep(PROBE_PAUSE_S)
