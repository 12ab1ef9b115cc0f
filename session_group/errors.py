"""One exception tree. Each transport has one table from `kind` to its own status."""

import copy
from typing import Any, ClassVar, Self


class FreshrankError(Exception):
    """The base of every error that Freshrank raises on purpose. Its text names the cause."""

    kind: ClassVar[str] = "internal"

    def without_frames(self) -> Self:
        """A copy with no traceback or cause, whose frames would keep a request's data or a version alive."""
        return copy.copy(self)


class InvalidRequestError(FreshrankError):
    """The request is wrong, and sending it again will not help."""

    kind = "invalid"


class UnknownIdError(InvalidRequestError):
    """An id or key has no row in the version that answered."""


class NotOnDeviceError(InvalidRequestError):
    """A GPU's kernels cannot run this batch, though the CPU's may."""


class NotFoundError(FreshrankError):
    """No such model, or no such version among those retained."""

    kind = "not_found"


class TooLargeError(FreshrankError):
    """The request is over a stated limit."""

    kind = "too_large"


class UnavailableError(FreshrankError):
    """The model is not ready or its queue is full; the same request may succeed later."""

    kind = "unavailable"

    def __init__(self, text: str, retry_after_s: float | None = None) -> None:
        """An overloaded model gives `retry_after_s`: how long it needs before it could take the request."""
        super().__init__(text)
        self.retry_after_s = retry_after_s


class RemoteError(UnavailableError):
    """A remote store is slow, is gone, or does not hold the values of the version that is read."""


class MissingRowsError(Exception):
    """A pass over a batch needs values from a remote store first. `rows` has a `source` and can `fetch` them."""

    def __init__(self, rows: Any) -> None:
        self.rows = rows


class DeadlineError(FreshrankError):
    """The request's deadline passed, or its caller left, while it waited. It was not run."""

    kind = "deadline"


class SettingsError(FreshrankError):
    """A setting is unknown, malformed or does not fit the model or the machine."""


class DeviceError(FreshrankError):
    """A device that was asked for is missing or failed."""


class ModelError(FreshrankError):
    """An export cannot be read, planned or run."""


class DeltaError(FreshrankError):
    """A change is malformed or fails a guard, and is refused whole."""


class CapacityError(FreshrankError):
    """There is not enough memory or disk space. The text gives the needed and the free bytes."""


class ReplanError(FreshrankError):
    """A sound delta changes something that the plan relies on, so its version must be loaded whole."""
