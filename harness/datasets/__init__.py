"""Workflows that create datasets: generation, bag import and export."""
