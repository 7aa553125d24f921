"""The scout, a modular baseline: a perception network, a hand-written planner and a denoiser."""
