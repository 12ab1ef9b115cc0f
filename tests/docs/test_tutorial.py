"""Runs the code blocks of docs/tutorial.md, in order, and checks what the page says of them."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from freshrank import ConflictError

PAGE = (Path(__file__).resolve().parents[2] / "docs" / "tutorial.md").read_text()


@pytest.mark.full
def test_a_pytorch_ranker_is_served_updated_benchmarked_and_rolled_back(start, tmp_path, monkeypatch):
    torch = pytest.importorskip("torch", reason="PyTorch is absent; install the torch-test extra")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("FRESHRANK_DEVICE", "cpu")
    names, printed, address = {"__name__": __name__}, "", ""
    with ExitStack() as stack:
        for language, block in re.findall(r"```(python|sh)\n(.*?)```", PAGE, re.DOTALL):
            code = block.replace("localhost:8001", address)
            if "publisher.resume()" in code:
                with pytest.raises(ConflictError):
                    names["publisher"].publish()
            if language == "python":
                exec(code, names)
            elif code.startswith("freshrank serve"):
                address = stack.enter_context(start(*shlex.split(code)[2:], "--drain-delay-s=0")).grpc
            else:
                done = subprocess.run(["bash", "-ec", code], capture_output=True, text=True, check=False)
                # A busy machine may miss the latency bound, and an invalid run exits with 1.
                assert done.returncode == 0 or "INVALID" in done.stdout, done.stderr
                printed += done.stdout
        with names["client"] as client, names["publisher"]:
            last = client.predict("ctr", names["request"], min_version=14)

    untrained, trained, broken, restored = (names[name] for name in ("untrained", "trained", "broken", "restored"))
    assert [reply.version for reply in (untrained, trained, broken, restored, last)] == [1, 11, 12, 13, 14]
    np.testing.assert_allclose(trained["score"], [0, 1, 0, 1], atol=0.1)
    assert np.ptp(broken["score"]) < 1e-6
    np.testing.assert_allclose(restored["score"], trained["score"], atol=1e-6)
    with torch.no_grad():
        wanted = names["model"](torch.tensor([7] * 4), torch.tensor(names["request"]["item_id"]))
    np.testing.assert_allclose(last["score"], wanted, atol=1e-5)
    assert all(word in printed for word in ("user.weight", "item.weight", "VALID", "delta"))
