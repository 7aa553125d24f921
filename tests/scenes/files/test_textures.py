import io

import numpy as np
import pytest
from PIL import Image

from scenes.files.textures import check_texture, decode_mip_levels, read_level_sizes


def encode_image(image, image_format, **options):
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def create_palette_image():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, 200, 100, 50])
    return image


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("image", "image_format", "options", "expected"),
    [
        (Image.new("I;16", (8, 8), 0x64FF), "PNG", {}, [100, 100, 100]),
        (Image.new("RGB", (8, 8), (200, 100, 50)), "JPEG", {"progressive": True}, [200, 100, 50]),
        (Image.new("L", (8, 8), 100), "JPEG", {}, [100, 100, 100]),
        (Image.new("LA", (8, 8), (100, 0)), "PNG", {}, [100, 100, 100]),
        (Image.new("1", (8, 8), 1), "PNG", {}, [255, 255, 255]),
        (create_palette_image(), "PNG", {"transparency": b"\x00\x80"}, [200, 100, 50]),
        (Image.new("CMYK", (8, 8), (55, 155, 205, 0)), "JPEG", {}, [200, 100, 50]),
        (Image.new("CMYK", (8, 8), (0, 255, 0, 155)), "JPEG", {}, [100, 0, 100]),
        (Image.new("RGBA", (8, 8), (200, 100, 50, 9)), "WEBP", {"lossless": True}, [200, 100, 50]),
    ],
)
def test_image_modes_decode_to_opaque_rgb(image, image_format, options, expected):
    data = encode_image(image, image_format, **options)
    check_texture(data)
    for level in decode_mip_levels(data):
        assert np.abs(level - np.array([*expected, 255])).max() <= 1


@pytest.mark.parametrize("size", [(64, 16), (100, 75), (1, 5)])
def test_levels_have_the_declared_sizes_and_are_box_filtered(size):
    noise = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)
    data = encode_image(Image.fromarray(noise), "PNG")
    levels = decode_mip_levels(data)
    assert [level.shape[1::-1] for level in levels] == read_level_sizes(data)
    assert np.array_equal(levels[0][..., :3], noise)
    if size == (64, 16):
        expected = Image.fromarray(noise).resize((32, 8), Image.Resampling.BOX)
        assert np.array_equal(levels[1][..., :3], expected)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_truncated_image_fails_the_check(image_format):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    data = encode_image(Image.fromarray(noise), image_format)
    with pytest.raises(ValueError, match="cannot be decoded"):
        check_texture(data[: len(data) * 3 // 4])
