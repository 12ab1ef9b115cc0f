"""ONNX Runtime on the original graph, on one thread. Arguments: the model, a file of requests, seconds to run."""

import signal
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime


def main(model: str, requests_file: str, seconds: str) -> None:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    Path("loaded").touch()

    stacked = dict(np.load(requests_file))
    requests = [dict(zip(stacked, arrays, strict=True)) for arrays in zip(*stacked.values(), strict=True)]
    scores = [session.run(None, request)[0] for request in requests]
    count, started, ends = 0, time.process_time(), time.monotonic() + float(seconds)
    while time.monotonic() < ends:
        session.run(None, requests[count % len(requests)])
        count += 1
    np.savez("result.npz", cpu_s=(time.process_time() - started) / count, scores=scores)
    Path("done").touch()
    signal.pause()  # the parent reads this process's memory, then ends it


if __name__ == "__main__":
    main(*sys.argv[1:])
