"""NavWAM training: batches, losses, initialization and the learner."""
