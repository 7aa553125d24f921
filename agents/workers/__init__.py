"""Adapters that run in an upstream model's environment: Python 3.8+, NumPy, Pillow and torch."""
