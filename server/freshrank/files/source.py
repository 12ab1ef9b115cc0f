"""Opens a user's data file, and tells its format from its content, whatever its name."""

import gzip
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Literal, TypeAlias, cast

Format: TypeAlias = Literal["text", "parquet", "zip", "other"]

_FORMATS: dict[Format, tuple[bytes, ...]] = {
    "parquet": (b"PAR1",),
    "zip": (b"PK\x03\x04", b"PK\x05\x06"),
    "other": (b"\x93NUMPY", b"\x80\x04\x95", b"\x80\x05\x95", b"\xd0\xcf\x11\xe0", b"ARROW1"),  # pickles and .xls too
}


@contextmanager
def open_source(path: Path) -> Iterator[tuple[Format, IO[bytes]]]:
    """Gives the format and the open file, unpacked if it is gzipped. A failure to read it becomes a ValueError."""
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            start = file.peek(8)
            kind: Format = next((kind for kind, marks in _FORMATS.items() if start.startswith(marks)), "text")
            yield kind, cast(IO[bytes], file)
    except IsADirectoryError:
        raise ValueError("it is a folder; name a file in it") from None
    except OSError as error:
        raise ValueError(error.strerror or str(error)) from None
    except (EOFError, RecursionError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(str(error)) from None
