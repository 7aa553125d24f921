"""Score agents against recorded trajectories, without simulation."""
