"""What can go wrong with a repository."""

from session_group.errors import FreshrankError


class StoreError(FreshrankError):
    """The store did not do what was asked. The same call may succeed later."""


class MissingError(StoreError):
    """A file or folder is not in the store."""


class CheckpointError(FreshrankError):
    """What the store holds is damaged, incomplete or from another history."""


class ConflictError(FreshrankError):
    """Somebody else has written to the model's folder first."""
