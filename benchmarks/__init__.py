"""Each module is one benchmark, run as `python -m benchmarks.NAME`. Every figure is a ratio measured in one run."""
