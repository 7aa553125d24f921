"""Workflows that score agents, in closed loop and offline."""
