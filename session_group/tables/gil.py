"""Lets a kernel release the GIL only for long work. Getting it back from another thread costs more than short work.

The kernel is compiled with `release_gil=False`, and passes what `release_if` gave it to `restore` before it returns.
"""

from numba import types

from session_group.native import INT, inlined

SHORT_COPY_BYTES = 2**18  # are copied in about the time that it takes to hand the GIL over
_save_thread = types.ExternalFunction("PyEval_SaveThread", INT())
_restore_thread = types.ExternalFunction("PyEval_RestoreThread", types.void(INT))


@inlined
def release_if(is_long: bool) -> int:
    return _save_thread() if is_long else 0


@inlined
def restore(thread: int) -> None:
    if thread:
        _restore_thread(thread)
