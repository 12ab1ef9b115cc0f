"""A route's settings: the `config.yaml` of a folder that has no versions."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from freshrank.config.model import parse_config
from freshrank.config.server import describe_problems
from session_group.delta import nearest
from session_group.errors import SettingsError
from session_group.tensors import quote

MAX_ARMS = 32
_ROUTE_KEY = re.compile(rb"split|shadow", re.IGNORECASE)


def _by_model(value: Any) -> Any:
    """A mapping, or one model's name for all of the traffic. `5%` is read as 5."""
    if isinstance(value, str) and not re.search(r"[:,=]", value):
        return {value.strip(): 100}
    if not isinstance(value, dict):
        raise ValueError("write each model with a number, such as {ctr: 95, ctr_next: 5}")
    for model, number in value.items():
        if number is None or isinstance(number, bool):
            raise ValueError(f"{quote(str(model))} has no number; write a colon, a space and the number")
    return {str(model): n.strip().removesuffix("%").strip() if isinstance(n, str) else n for model, n in value.items()}


_Name = Annotated[str, Field(min_length=1, max_length=255)]
_ByModel = BeforeValidator(_by_model)


class RouteSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    split: Annotated[dict[_Name, Annotated[float, Field(ge=0, le=1e9)]], _ByModel] = Field(max_length=MAX_ARMS)
    split_by: _Name | None = None
    shadow: Annotated[dict[_Name, Annotated[float, Field(ge=0, le=100)]], _ByModel] = Field({}, max_length=MAX_ARMS)

    @property
    def arms(self) -> list[str]:
        """The models that have any weight, heaviest first."""
        return sorted((model for model, weight in self.split.items() if weight), key=lambda m: (-self.split[m], m))

    def share(self, arm: str) -> float:
        return self.split[arm] / sum(self.split.values())


def describes_route(data: bytes) -> bool:
    """Whether a file is meant for a route, even if it is wrong. If not, its folder is a model's that is to come."""
    try:
        return not parse_config(data, "").keys().isdisjoint(RouteSettings.model_fields)
    except SettingsError:
        return bool(_ROUTE_KEY.search(data))


def parse_route(data: bytes, name: str, where: str) -> RouteSettings:
    values = {key: value for key, value in parse_config(data, where).items() if value is not None}
    for key in values:
        if key not in RouteSettings.model_fields:
            raise SettingsError(
                f"{where}: a route has no setting {quote(key)}; {nearest(key, RouteSettings.model_fields)}"
            )
    if "split" not in values:
        raise SettingsError(f"{where} has no setting split; add a line such as `split: {{ctr: 100}}`")
    try:
        settings = RouteSettings(**values)
    except ValidationError as error:
        raise SettingsError(f"{where}: {describe_problems(error)}") from None
    if not settings.arms:
        raise SettingsError(f"{where}: setting split: give at least one model a weight above 0")
    if name in settings.split or name in settings.shadow:
        raise SettingsError(f"{where}: {quote(name)} is the route itself; name models, which have folders of their own")
    return settings
