"""Time akg-compare beside its peers: run `python -m benchmarks --help`."""
