"""Benchmarks. Run all with `make bench`, or some with `python -m benchmarks NAME...`."""
