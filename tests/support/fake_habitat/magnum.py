"""The subset of magnum that the habitat-sim worker uses. See habitat_sim.py."""

from types import SimpleNamespace

PixelFormat = SimpleNamespace(RGB8_UNORM=None)
PixelStorage = SimpleNamespace
Vector2i = Vector3 = lambda *values: values
Quaternion = lambda *values: SimpleNamespace(normalized=lambda: values)  # noqa: E731
MutableImageView2D = lambda storage, pixel_format, size, pixels: pixels.reshape(size[1], -1)  # noqa: E731
