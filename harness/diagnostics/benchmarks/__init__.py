"""The benchmarks of harness.bench."""
