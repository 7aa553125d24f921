"""Action search with a world model. Importing it loads no torch."""
