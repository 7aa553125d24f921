"""The Navigation World Model (Bar et al., arXiv 2412.03572), written from its description."""
