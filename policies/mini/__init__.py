"""navwam-mini: NavWAM with a learned memory."""
