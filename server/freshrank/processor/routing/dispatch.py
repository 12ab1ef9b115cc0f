"""The dispatcher's part in a request to a route: choose its model, count it under its arm, and offer it to shadows."""

from collections.abc import Callable

from freshrank.prediction_log.model_log import give_id
from freshrank.processor.routing.inputs import keep_inputs
from freshrank.processor.routing.route import Route
from freshrank.processor.routing.shadows import Shadows
from freshrank.service.context import Context
from freshrank.service.interface import Deliver
from session_group.request import Request, Sink

_UNDER_LOAD = ("unavailable", "deadline")


class Routing:
    """Belongs to the dispatcher's loop. The last three arguments are those of `Shadows`."""

    def __init__(
        self,
        find_route: Callable[[str], Route | None],
        sink: Callable[[Deliver], Sink],
        start: Callable[[Request], bool],
        is_busy: Callable[[], bool],
    ) -> None:
        self._find_route, self._shadows = find_route, Shadows(sink, start, is_busy)

    def choose(self, route: Route, context: Context) -> None:
        call = context.call
        context.model = model = route.choose(call)
        context.route, context.keep_inputs = route.name, keep_inputs
        context.reply_parameters += (("served_by", model),)
        call.min_version = route.min_version(call, model)
        if route.has_logged_shadow():
            give_id(context)  # now, so that the reply has the id of the shadow's row

    def answered(self, batch: list[Request], now: float) -> None:
        """The requests are from one batch of one model, but may have come by several routes, or by none."""
        by_route: dict[str, list[Request]] = {}
        for request in batch:
            if name := request.context.route:
                by_route.setdefault(name, []).append(request)
        for name, requests in by_route.items():
            first: Context = requests[0].context
            if (route := self._find_route(name)) is None:
                continue
            if traffic := route.traffic(first.model, first.shadow):
                traffic.answered(requests, now)
            if not first.shadow:
                self._shadows.offer(route, requests)

    def failed(self, request: Request, kind: str, cause: str) -> None:
        context: Context = request.context
        if (route := self._find_route(context.route)) is None:
            return
        if traffic := route.traffic(context.model, context.shadow):
            if context.shadow and kind in _UNDER_LOAD:
                traffic.dropped += 1
            else:
                traffic.failed(kind, cause)
        if not context.shadow and kind in _UNDER_LOAD:
            self._shadows.offer(route, [request])
