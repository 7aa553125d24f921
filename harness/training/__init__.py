"""Workflows that train models: supervised training, DAgger and the ablation."""
