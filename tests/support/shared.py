"""The real exports in ../shared/cases, for the tests that run when those are there."""

import json
from pathlib import Path

import numpy as np
import pytest

CASES = Path(__file__).resolve().parents[3] / "shared" / "cases"
NAMES = sorted(path.parent.name for path in CASES.glob("*/model.onnx"))
needs_cases = pytest.mark.skipif(not NAMES, reason="../shared/cases is not there")


class Case:
    def __init__(self, name):
        folder = CASES / name
        self.path = folder / "model.onnx"
        self.about = json.loads((folder / "about.json").read_text())
        self.expected = dict(np.load(folder / "expected.npz"))
        self.inputs = dict(np.load(folder / "inputs.npz"))
        if (strings := folder / "inputs.json").exists():
            self.inputs |= {key: np.array(value, object) for key, value in json.loads(strings.read_text()).items()}
        columns = [f"{key}[:, {chosen}]" for key, chosen in self.about.get("user_columns", {}).items()]
        self.shared = (*self.about["user_inputs"], *columns)

    def rows(self, start, stop, one_user=False):
        """Some rows as a request; with `one_user`, the user's inputs have one row."""
        ragged, request = self.about.get("ragged", {}), {}
        for name, array in self.inputs.items():
            end = start + 1 if one_user and name in self.about["user_inputs"] else stop
            if name in ragged:
                bounds = [*self.inputs[ragged[name]], len(array)]
                request[name] = array[bounds[start] : bounds[end]]
            else:
                request[name] = array[start:end] - array[start] if name in ragged.values() else array[start:end]
        return request
