"""Houses made of the user's furniture models and photos, with baked light and scan faults."""
