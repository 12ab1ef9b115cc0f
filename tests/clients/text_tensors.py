"""Tensors with each element as text, so that no JSON library rounds one. FP16 goes as its bits."""

import json

import numpy as np

DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BYTES": np.dtype(object),
}


def to_text(array):
    datatype = next(name for name, dtype in DTYPES.items() if dtype == array.dtype)
    values = (array.view(np.uint16) if datatype == "FP16" else array).ravel().tolist()
    texts = [value.decode() if isinstance(value, bytes) else json.dumps(value) for value in values]
    return {"datatype": datatype, "shape": array.shape, "data": texts}


def from_text(tensor):
    dtype = DTYPES[tensor["datatype"]]
    parse = {"O": str.encode, "f": float}.get(dtype.kind, json.loads)
    if dtype == np.float16:
        return np.array([int(text) for text in tensor["data"]], np.uint16).view(dtype).reshape(tensor["shape"])
    return np.array([parse(text) for text in tensor["data"]], dtype).reshape(tensor["shape"])
