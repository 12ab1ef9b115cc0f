"""How `freshrank sync` reads the replicas' leases, which a store in trouble may have let lapse."""

import time

from freshrank.remote.namespace import Namespace

_GRACE_S = 2  # a replica finds that the store is back, and renews its leases, in little over a second


class Leases:
    """Without the wait, the base could pass a version that replicas have refused, or a namespace in use could go."""

    def __init__(self) -> None:
        self.in_doubt = False  # the store has failed, or has lost values, since they were last read

    def versions(self, namespace: Namespace) -> set[tuple[int, str]]:
        if self.in_doubt:
            namespace.leased()  # raises unless the store is back
            _wait_for_renewals()
            self.in_doubt = False
        return namespace.leased()


def _wait_for_renewals() -> None:
    time.sleep(_GRACE_S)
