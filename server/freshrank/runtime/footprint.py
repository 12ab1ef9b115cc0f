"""Keeps the processor from loading what serving does not use, and from holding what only the start needed."""

import ctypes
import mmap
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from freshrank.runtime.child import ONE_BLAS_THREAD

# Numba imports these if they are installed, for features that no kernel of ours uses.
_OPTIONAL_FOR_NUMBA = ("scipy", "cffi")
_READ_ONLY_COMPILER = re.compile(rb"([0-9a-f]+)-([0-9a-f]+) r-[-x]p .*/libllvmlite")
_CHANGED_PAGES = re.compile(rb"^(Anonymous|Swap): +[1-9]", re.MULTILINE)


@contextmanager
def lean_imports() -> Iterator[None]:
    """For importing the engine. Only a process that does nothing but serve may use it."""
    for name, value in ONE_BLAS_THREAD.items():
        os.environ.setdefault(name, value)
    hidden = [name for name in _OPTIONAL_FOR_NUMBA if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # None makes an import fail
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


def release_compiler_pages() -> None:
    """Numba runs LLVM to load the kernels, and after that nothing does. Its code is larger than all our other code.

    The pages are unmapped and stay in the file cache, which can drop them. They come back if they are touched.
    """
    with suppress(OSError):
        for mapping in re.split(rb"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_bytes()):
            # Pages that the dynamic linker has changed exist nowhere else, so their mapping must stay.
            if (found := _READ_ONLY_COMPILER.match(mapping)) and not _CHANGED_PAGES.search(mapping):
                start, end = int(found[1], 16), int(found[2], 16)
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
