"""The facts and the picture of `harness.inspect_scene`."""
