"""One route as callers see it: which model answers a request, and what to report about it."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from freshrank.config.route import RouteSettings
from freshrank.processor.model import Model
from freshrank.processor.routing.inputs import first_value, keep_inputs
from freshrank.processor.routing.split import Split
from freshrank.service.interface import MIN_VERSION_OF, Call, ModelSummary, Statistics
from freshrank.service.route_status import ArmStatus, Role, RouteStatus
from freshrank.service.status import ROUTE_PLATFORM, ModelMetadata, TensorMetadata
from freshrank.telemetry.route_traffic import ArmTraffic, distribution
from freshrank.telemetry.traffic import STAGES
from session_group.errors import FreshrankError, NotFoundError, UnavailableError
from session_group.tensors import Tensor, quote


class Rules(NamedTuple):
    """Replaced whole by an edit, so a request sees the route before it or after it."""

    settings: RouteSettings
    split: Split
    arms: Mapping[str, ArmTraffic]
    shadows: Mapping[str, ArmTraffic]
    changed_at: float


class Route:
    """Any thread may read it. The discovery thread edits it, and the dispatcher's loop counts its requests."""

    def __init__(self, name: str, find_model: Callable[[str], Model | None]) -> None:
        self.name, self._find_model = name, find_model
        self.rules: Rules | None = None
        self.problem = ""  # why the file is not what serves
        self._unkeyed = self._refused = 0

    @property
    def ready(self) -> bool:
        return self.rules is not None and bool(self._ready(self.rules))

    def adopt(self, settings: RouteSettings) -> None:
        """A model that keeps its role keeps its counts."""
        old_arms, old_shadows = (self.rules.arms, self.rules.shadows) if self.rules else ({}, {})
        arms = {model: old_arms.get(model) or ArmTraffic() for model in settings.split}
        shadows = {model: old_shadows.get(model) or ArmTraffic() for model in settings.shadow}
        self.rules = Rules(settings, Split(self.name, settings.split), arms, shadows, time.time())

    def choose(self, call: Call) -> str:
        """The model that is to answer. An arm that is not ready, or lacks the version asked for, gives way."""
        counted = not call.benchmark
        if (rules := self.rules) is None:
            self._refused += counted
            raise self._not_ready()
        key = None
        if (name := rules.settings.split_by) is not None:
            key = first_value(name, call.layout_key, call.data)
            if key is None and call.parameters and name in call.parameters:
                key = call.parameters[name].encode()
            self._unkeyed += key is None and counted
        first = rules.split.choose(key)
        if self._can_answer(first, call):
            return first
        if not (ready := self._ready(rules)):
            self._refused += counted
            raise self._not_ready()
        # If none has the version, the request goes where it would have gone, to wait for it or to be told why not.
        chosen = rules.split.choose(key, [arm for arm in ready if self._can_answer(arm, call)] or ready)
        rules.arms[first].diverted += chosen != first and counted
        return chosen

    @staticmethod
    def min_version(call: Call, model: str) -> int:
        """The oldest version that the caller accepts from this model."""
        own = call.parameters and call.version is None and call.parameters.get(MIN_VERSION_OF + model)
        return max(call.min_version, int(own)) if own else call.min_version

    def traffic(self, model: str, shadow: bool = False) -> ArmTraffic | None:
        """None if an edit has taken the model out."""
        return self.rules and (self.rules.shadows if shadow else self.rules.arms).get(model)

    def has_logged_shadow(self) -> bool:
        if not (self.rules and self.rules.shadows):
            return False
        return any(model and model.log.on for model in map(self._find_model, self.rules.shadows))

    def heaviest_ready(self) -> str:
        return self._answering(None)[0].name

    def is_ready(self, model: str) -> bool:
        return (found := self._find_model(model)) is not None and found.serving

    def metadata(self, version: int | None) -> ModelMetadata:
        """Every input that any model takes, the outputs that all arms give, and the versions that any arm retains."""
        arms = [model.metadata(version) for model in self._answering(version)]
        shadows = map(self._find_model, self.rules.shadows if self.rules else ())
        described = [*arms, *(model.metadata(None) for model in shadows if model and model.serving)]
        needed = {tensor.name for arm in arms for tensor in arm.inputs if not tensor.optional}
        inputs: dict[str, TensorMetadata] = {}
        for tensor in (tensor for one in described for tensor in one.inputs):
            inputs.setdefault(tensor.name, replace(tensor, optional=tensor.name not in needed))
        common = set.intersection(*({tensor.name for tensor in arm.outputs} for arm in arms))
        outputs = tuple(tensor for tensor in arms[0].outputs if tensor.name in common) or arms[0].outputs
        signatures = tuple(name for name in arms[0].signature_names if all(name in arm.signature_names for arm in arms))
        versions = tuple(map(str, self._versions()))
        return ModelMetadata(self.name, versions, ROUTE_PLATFORM, tuple(inputs.values()), outputs, {}, signatures)

    def check_layout(self, version: int | None, layout_key: bytes) -> None:
        """Raises only if every arm would refuse, since the values, which choose the arm, are not read yet."""
        errors = []
        for model in self._answering(version):
            try:
                return model.check_layout(version, layout_key, keep_inputs)
            except FreshrankError as error:
                errors.append(error.without_frames())
        raise errors[0]

    def example(self) -> tuple[Tensor, ...]:
        """Every input that an arm takes, with the heaviest arm's values."""
        arms = reversed(self._answering(None))
        return tuple({tensor.name: tensor for model in arms for tensor in model.example()}.values())

    def status(self) -> RouteStatus:
        rules, arms = self.rules, list[ArmStatus]()
        if rules:
            settings = rules.settings
            for model in sorted(settings.split, key=lambda model: (-settings.split[model], model)):
                arms.append(self._arm(model, "arm", settings.split[model], settings.share(model), rules.arms[model]))
            for model, percent in settings.shadow.items():
                arms.append(self._arm(model, "shadow", percent, percent / 100, rules.shadows[model]))
        ready = self.ready
        models = map(self._find_model, rules.settings.arms if rules else ())
        return RouteStatus(
            self.name,
            "ready" if ready else "loading" if any(model and not model.settled for model in models) else "failed",
            self.problem or ("" if ready else self._why_not_ready()),
            edit_refused=bool(self.problem),
            split_by=rules.settings.split_by if rules else None,
            changed_at=rules.changed_at if rules else None,
            unkeyed=self._unkeyed,
            refused=self._refused,
            arms=tuple(arms),
        )

    def summary(self) -> ModelSummary:
        status, arms = self.status(), list(self.rules.arms.values()) if self.rules else []
        answered, versions = sum(arm.outcomes["ok"] for arm in arms), self._versions()
        statistics = Statistics(
            versions,
            max(versions, default=0),
            answered,
            rows=answered,  # a route declares no batch axis
            executions=0,  # they are the models'
            stage_s=tuple(sum((arm.stages[stage].sum for arm in arms), 0.0) for stage in range(len(STAGES))),
            last_answer=max((arm.last_answer for arm in arms), default=0.0),
            failures={"OTHER": status.refused + sum(sum(arm.causes.values()) for arm in arms)},
        )
        return ModelSummary(self.name, status.state, status.reason, versions, (statistics,) if versions else ())

    def why_model_not_ready(self, name: str) -> str:
        if (model := self._find_model(name)) is None:
            return "there is no such model"
        return "" if model.serving else model.why_not_serving()

    def _can_answer(self, arm: str, call: Call) -> bool:
        if (model := self._find_model(arm)) is None or (newest := model.newest_version) is None:
            return False
        return newest >= call.min_version and (call.version is None or call.version in model.retained)

    def _ready(self, rules: Rules) -> list[str]:
        return list(filter(self.is_ready, rules.settings.arms))

    def _answering(self, version: int | None) -> list[Model]:
        """The arms that could answer, heaviest first. It raises if there is none."""
        if not (ready := list(filter(None, map(self._find_model, self._ready(self.rules) if self.rules else ())))):
            raise self._not_ready()
        if not (models := [model for model in ready if version is None or version in model.retained]):
            retained = ", ".join(map(str, self._versions()))
            raise NotFoundError(f"no arm of route {quote(self.name)} has version {version}; they retain {retained}")
        return models

    def _versions(self) -> tuple[int, ...]:
        models = map(self._find_model, self.rules.settings.arms if self.rules else ())
        return tuple(sorted({version for model in models if model for version in model.retained}))

    def _why_not_ready(self) -> str:
        arms = self.rules.settings.arms if self.rules else []
        return "; ".join(f"model {quote(arm)}: {self.why_model_not_ready(arm)}" for arm in arms[:8]) or self.problem

    def _not_ready(self) -> UnavailableError:
        return UnavailableError(f"route {quote(self.name)} is not ready: {self._why_not_ready()}")

    def _arm(self, name: str, role: Role, weight: float, share: float, traffic: ArmTraffic) -> ArmStatus:
        model, outputs = self._find_model(name), traffic.scores
        for scores in outputs.values():
            scores.count_pending()
        return ArmStatus(
            name,
            role,
            weight,
            share,
            version=model.newest_version if model else None,
            reason=self.why_model_not_ready(name),
            answered=traffic.outcomes["ok"],
            failed={cause: count for cause, count in traffic.causes.items() if count},
            outcomes=dict(traffic.outcomes),
            diverted=traffic.diverted,
            dropped=traffic.dropped,
            latency_s=distribution(traffic.stages[0]),
            scores={output: distribution(scores.histogram) for output, scores in outputs.items()},
            score_difference=distribution(traffic.score_difference) if role == "shadow" else None,
            top_ten_overlap=distribution(traffic.top_ten_overlap) if role == "shadow" else None,
        )
