"""The navigation task: episodes, protocols and the environment."""
