"""NavWAM: the canvas, its diffusion process, and the network backbones."""
