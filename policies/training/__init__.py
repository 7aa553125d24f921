"""The model-independent training loop, the learner interface and the presets."""
