"""The implementations of `base.Simulator`."""
