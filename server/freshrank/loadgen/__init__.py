"""The embedded benchmark. `benchmark.run_benchmark` takes a `spec.Spec` and gives a `result.Result`.

The caller's process prepares the requests and judges the runs. LoadGen itself runs in a child, the driver, since it
cannot be cancelled and does not survive an error in a callback.
"""
