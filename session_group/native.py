"""What Numba kernels need and Numba lacks: raw addresses, atomics, prefetching and memcpy.

A kernel that is handed an address does not keep its memory alive; the caller does.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import intrinsic

_I8, _I16, _I32, _I64, _FLOAT = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()

INT, FLOAT = types.int64, types.float32
FLOATS = types.Array(FLOAT, 2, "C")
VECTOR = types.Array(INT, 1, "C")
MATRIX = types.Array(INT, 2, "C")
BYTES = types.Array(types.uint8, 1, "C")
READ_VECTOR = types.Array(INT, 1, "C", readonly=True)
READ_BYTES = types.Array(types.uint8, 1, "C", readonly=True)


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """Numba's own cache first imports its whole compiler, which compiled code does not need."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)


def kernel(*arguments: Any, release_gil: bool = True) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compiles at import, so that no request or delta ever waits for the compiler.

    A short kernel should keep the GIL, since getting it back can take longer than the work. A kernel should use loops
    and not NumPy's functions, such as `sum`: loading one that does imports much of Numba, and SciPy.
    """

    def compile_now(function: Callable[..., Any]) -> Callable[..., Any]:
        options = {"nogil": release_gil, "error_model": "numpy"}
        compiled: Any = numba.njit(**options)(function)
        try:
            compiled._cache = _KernelCache(function)
            compiled.compile(arguments)
        except (RuntimeError, OSError):  # no folder that the cache can be written to
            compiled = numba.njit(arguments, **options)(function)
        compiled.disable_compile()
        return compiled  # type: ignore[no-any-return]

    return compile_now


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """A part of a kernel."""
    compiled: Callable[..., Any] = numba.njit(forceinline=True, error_model="numpy")(function)
    return compiled


def _operation(result: Any, count: int, emit: Callable[..., Any]) -> Any:
    """An intrinsic of `count` integers, whose code `emit(builder, *arguments)` writes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = emit(builder, *arguments)
        return context.get_dummy_value() if result == types.void else value

    typed = (result(*[INT] * count), generate)
    typers = (lambda _, a: typed, lambda _, a, b: typed, lambda _, a, b, c: typed)
    return intrinsic(typers[count - 1])


def _at(builder: Any, address: Any, kind: Any = _I8) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _load_half(builder: Any, at: Any) -> Any:
    """A finite FP16, widened by hand: LLVM's own conversion needs F16C or a library that Numba does not link."""
    bits = builder.zext(builder.load(_at(builder, at, _I16), align=1), _I32)
    sign = builder.shl(builder.and_(bits, _I32(0x8000)), _I32(16))
    rest = builder.shl(builder.and_(bits, _I32(0x7FFF)), _I32(13))
    return builder.fmul(builder.bitcast(builder.or_(sign, rest), _FLOAT), _FLOAT(2.0**112))  # rebias the exponent


@intrinsic  # type: ignore[untyped-decorator]
def store_float(_: Any, at: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[1], _at(builder, arguments[0], _FLOAT), align=1)
        return context.get_dummy_value()

    return types.void(INT, FLOAT), generate


load_float = _operation(FLOAT, 1, lambda b, at: b.load(_at(b, at, _FLOAT), align=1))
load_half = _operation(FLOAT, 1, _load_half)
load_byte_as_float = _operation(FLOAT, 1, lambda b, at: b.sitofp(b.load(_at(b, at)), _FLOAT))
madvise = _operation(
    types.void, 3, lambda b, at, size, how: _call(b, "madvise", _I32, _at(b, at), size, b.trunc(how, _I32))
)
load_byte = _operation(INT, 1, lambda b, at: b.zext(b.load(_at(b, at)), _I64))
load32 = _operation(INT, 1, lambda b, at: b.sext(b.load(_at(b, at, _I32), align=1), _I64))
load64 = _operation(INT, 1, lambda b, at: b.load(_at(b, at, _I64), align=1))
load_acquire = _operation(INT, 1, lambda b, at: b.load_atomic(_at(b, at, _I64), "acquire", 8))
store8 = _operation(types.void, 2, lambda b, at, value: b.store(b.trunc(value, _I8), _at(b, at)))
store32 = _operation(types.void, 2, lambda b, at, value: b.store(b.trunc(value, _I32), _at(b, at, _I32), align=1))
store64 = _operation(types.void, 2, lambda b, at, value: b.store(value, _at(b, at, _I64), align=1))
store_release = _operation(types.void, 2, lambda b, at, value: b.store_atomic(value, _at(b, at, _I64), "release", 8))
copy = _operation(types.void, 3, lambda b, to, at, size: cgutils.raw_memcpy(b, _at(b, to), _at(b, at), size, 1))
clear = _operation(types.void, 2, lambda b, at, size: cgutils.memset(b, _at(b, at), size, 0))
compare = _operation(INT, 3, lambda b, x, y, size: b.sext(_call(b, "memcmp", _I32, _at(b, x), _at(b, y), size), _I64))
# As ONNX Runtime computes on integers: overflow wraps, and division rounds towards zero.
add = _operation(INT, 2, lambda b, x, y: b.add(x, y))
subtract = _operation(INT, 2, lambda b, x, y: b.sub(x, y))
multiply = _operation(INT, 2, lambda b, x, y: b.mul(x, y))
divide = _operation(INT, 2, lambda b, x, y: b.sdiv(x, y))
prefetch = _operation(
    types.void, 1, lambda b, at: _call(b, "llvm.prefetch.p0", ir.VoidType(), _at(b, at), _I32(0), _I32(2), _I32(1))
)


@inlined
def address(array: Any) -> int:
    return numba.int64(array.ctypes.data)  # type: ignore[no-any-return]


_list_size = types.ExternalFunction("PyList_Size", INT(INT))
_list_item = types.ExternalFunction("PyList_GetItem", INT(INT, INT))
_get_buffer = types.ExternalFunction("PyObject_GetBuffer", types.int32(INT, INT, types.int32))
_release_buffer = types.ExternalFunction("PyBuffer_Release", types.void(INT))
# Room on the stack for a `Py_buffer`, whose layout is part of Python's stable ABI.
_new_buffer = _operation(INT, 1, lambda b, _: b.ptrtoint(cgutils.alloca_once(b, _I64, size=10), _I64))
_BUFFER_START, _BUFFER_BYTES = 0, 16


@inlined
def locate(list_id: int, spans: Any) -> None:
    """Gives each row of `spans` the address and the size of one buffer in the list with that `id`. It needs the GIL."""
    view = _new_buffer(0)
    if _list_size(list_id) != len(spans):
        raise ValueError("there must be a row for each buffer")
    for i in range(len(spans)):
        if _get_buffer(_list_item(list_id, i), view, numba.int32(0)):
            raise TypeError("the data is not one contiguous buffer")
        spans[i, 0], spans[i, 1] = load64(view + _BUFFER_START), load64(view + _BUFFER_BYTES)
        _release_buffer(view)


@inlined
def aligned(size: int) -> int:
    return (size + 63) & -64
