"""A file of the log, from its first rows until it appears in the store."""

import uuid
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from freshrank.checkpoints.storage.local import TEMPORARY_PREFIX
from freshrank.checkpoints.storage.scratch import scratch_folder
from freshrank.checkpoints.storage.store import Store


class OpenFile:
    """It grows on disk under a hidden name. In memory it would cost a further copy, and fresh pages for all of it."""

    def __init__(self, store: Store, hour: datetime, schema: Any) -> None:
        self.rows = self.size = 0  # `size` is that of the tables, in bytes
        self._store, self._hour, self._token = store, hour, uuid.uuid4().hex
        leaves = dict(map(_leaf, schema))
        with ExitStack() as stack:
            self._path = (store.scratch() or stack.enter_context(scratch_folder())) / (TEMPORARY_PREFIX + self._token)
            stack.callback(self._path.unlink, missing_ok=True)
            # Packing the bits of ids makes them about as small as a compressor does, for far less. Floats barely
            # shrink. Dictionaries and statistics for the tensors would cost more than all the rest.
            self._writer = parquet.ParquetWriter(
                stack.enter_context(pa.OSFile(str(self._path), "wb")),
                schema,
                column_encoding={at: "DELTA_BINARY_PACKED" for at, kind in leaves.items() if pa.types.is_integer(kind)},
                compression={at: "snappy" if pa.types.is_string(kind) else "none" for at, kind in leaves.items()},
                use_dictionary=["model", "route"],
                write_statistics=["time", "version"],
            )
            stack.enter_context(self._writer)
            self._stack = stack.pop_all()

    def add(self, table: Any) -> None:
        self._writer.write_table(table)
        self.rows, self.size = self.rows + table.num_rows, self.size + table.get_total_buffer_size()

    def publish(self) -> None:
        """Names sort by time. Their random part sets replicas apart."""
        self._writer.close()
        name = f"{self._hour:%Y-%m-%dT%H}/{datetime.now(UTC):%Y%m%dT%H%M%S.%f}-{self._token}.parquet"
        self._store.put_file(name, self._path)

    def close(self) -> None:
        """Deletes whatever is left under the hidden name. It may follow any failure."""
        with suppress(OSError, pa.ArrowException):
            self._stack.close()


def _leaf(field: Any) -> tuple[str, Any]:
    """Parquet's name for a column's innermost values, and their type."""
    path, kind = field.name, field.type
    while pa.types.is_list(kind):
        path, kind = f"{path}.list.element", kind.value_type
    return path, kind
