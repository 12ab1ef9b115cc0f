"""What the processor knows about a call while it runs."""

from typing import Any

from msgspec import Struct

from freshrank.service.interface import Call, ReplyParameters


class Context(Struct):
    """The `context` of every `Request` that the dispatcher makes. It never leaves the processor."""

    call: Call  # as it arrived, so `call.model` is the name that the caller used
    handle: Any  # the transport's own, given back with the outcome
    model: str  # the model that runs it
    route: str = ""  # the route that chose that model, if any
    shadow: bool = False  # a route's copy of a call, whose answer goes to nobody
    reply_parameters: ReplyParameters = ()
    reply_id: str = ""  # an id that the server made for a call that had none
