"""What the processor says about its routes. Counts are of the route's own requests, since it was first served."""

from typing import Literal, TypeAlias

from msgspec import Struct

Role: TypeAlias = Literal["arm", "shadow"]


class Distribution(Struct, frozen=True):
    bounds: tuple[float, ...]  # each bucket's upper end; a last bucket holds what is above them all
    counts: tuple[int, ...]
    sum: float


class ArmStatus(Struct, frozen=True):
    """One model of a route: an arm, which answers callers, or a shadow, which gets copies."""

    model: str
    role: Role
    weight: float  # as written; for a shadow, its percentage
    share: float  # of the route's requests, from 0 to 1
    version: int | None  # the newest; None while the model is not ready
    reason: str  # why it is not ready
    answered: int
    failed: dict[str, int]  # by cause
    outcomes: dict[str, int]  # all requests, by how they ended
    diverted: int  # an arm's requests that went to another arm
    dropped: int  # a shadow's copies that were not run
    latency_s: Distribution
    scores: dict[str, Distribution]  # by output
    score_difference: Distribution | None  # for a shadow: each request's mean distance from the caller's scores
    top_ten_overlap: Distribution | None  # and the share of the caller's best ten that were among its own


class RouteStatus(Struct, frozen=True):
    name: str
    state: Literal["loading", "ready", "failed"]
    reason: str  # why the file is not what serves, or else why the route is not ready
    edit_refused: bool  # the file is not what serves
    split_by: str | None
    changed_at: float | None  # when the settings that serve took effect, in seconds since the Unix epoch
    unkeyed: int  # requests with no value for `split_by`, which were split at random
    refused: int  # requests that found no arm ready
    arms: tuple[ArmStatus, ...]  # heaviest first, and then the shadows
