"""Runs the join kernel for feature sets in a remote store, whose rows and records it has to be given."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from session_group.errors import MissingRowsError
from session_group.execution import join_kernel as kernel
from session_group.features.remote_sets import RemoteFeatureVersion
from session_group.features.sets import UNKNOWN_COUNT, FeatureSets
from session_group.tables.remote.batch_rows import BatchRows
from session_group.tables.remote.source import RemoteSource
from session_group.tensors import Array


@dataclass
class JoinRows:
    """What one request has read of remote sets, by their numbers. It keeps the request on these versions of them."""

    sets: FeatureSets
    rows: dict[int, BatchRows] = field(default_factory=dict)

    @property
    def source(self) -> RemoteSource:
        return next(rows.source for rows in self.rows.values() if rows.missing)

    def fetch(self, deadline: float = math.inf) -> None:
        for rows in self.rows.values():
            if rows.missing:
                rows.fetch(deadline)

    def join(self, data: Array, arguments: Sequence[Array], out: Array, work: Array) -> int:
        """As the kernel. It never waits: if anything is missing it raises MissingRowsError, to be followed by `fetch`.

        The kernel stops at each step that it has not been given yet, with that step's keys at the end of `work`.
        """
        sent, steps, *rest = arguments
        steps, descriptors, versions = steps.copy(), self.sets.descriptors.copy(), list(self.sets.by_key.values())
        unknown, given = np.zeros(len(versions), np.int64), []
        descriptors[:, UNKNOWN_COUNT] = unknown.ctypes.data + 8 * np.arange(len(versions))
        while (size := kernel.join(data, sent, steps, *rest, descriptors, out, work)) == kernel.NOT_GIVEN:
            step, unknown[:] = steps[work[0]], 0
            version = versions[number := step.item(kernel.SET)]
            assert isinstance(version, RemoteFeatureVersion)
            rows = self.rows.get(number) or self.rows.setdefault(number, BatchRows(version.remote))
            found = rows.read(1, work[len(work) - step[kernel.COUNT] :]).view(np.int64).reshape(-1)
            given.append(np.concatenate([found, rows.addresses(0, found)]))
            step[kernel.GIVEN] = given[-1].ctypes.data
        if any(rows.missing for rows in self.rows.values()):
            raise MissingRowsError(self)
        for one, count in zip(versions, unknown.tolist(), strict=True):
            one.unknown += count
        return size  # type: ignore[no-any-return]
