"""Scene files: binary glTF, textures and the HM3D directory layout."""
