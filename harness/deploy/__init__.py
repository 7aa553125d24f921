"""Robot deployment: bundle export, rehearsal in simulation, and trials."""
