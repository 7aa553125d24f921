"""Utilities that every package may use. The `rpc_` modules need only Python 3.8 and NumPy."""
