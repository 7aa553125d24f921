"""Online training of navwam-mini: its replay buffer, losses and learner."""
