"""The episode loop and the handling of agent failures."""
