"""Benchmarks and checks of the product itself."""
