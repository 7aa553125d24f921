"""Flags that several commands share, and their error handling."""
