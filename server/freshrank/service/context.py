"""What the processor knows about a call while it runs."""

from collections.abc import Callable
from typing import Any, TypeAlias

from msgspec import Struct

from freshrank.service.interface import Call, ReplyParameters

# Takes the names of a model's inputs, a layout's key and its data, and leaves every other input out of the last two.
KeepInputs: TypeAlias = Callable[[frozenset[str], bytes, bytes], tuple[bytes, bytes]]


class Context(Struct):
    """The `context` of every `Request` that the dispatcher makes. It never leaves the processor."""

    call: Call  # as it arrived, so `call.model` is the name that the caller used
    handle: Any  # the transport's own, given back with the outcome
    model: str  # the model that runs it
    route: str = ""  # the route that chose that model, if any
    shadow: bool = False  # a route's copy of a call, whose answer goes to nobody
    keep_inputs: KeepInputs | None = None  # under a route, where a call may have inputs that the model lacks
    reply_parameters: ReplyParameters = ()
    reply_id: str = ""  # an id that the server made for a call that had none
