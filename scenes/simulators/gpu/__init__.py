"""The GPU simulator: a batch ray caster in NVIDIA Warp, which needs no graphics driver."""
