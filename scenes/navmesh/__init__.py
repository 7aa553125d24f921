"""Navigation meshes: Habitat's file format, its queries, and a builder."""
