"""On-policy training in the vector environment."""
