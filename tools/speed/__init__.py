"""The modules of `tools/benchmark_speed.py`."""
