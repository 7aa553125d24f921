"""People and furniture that are added to a scene for one episode."""
