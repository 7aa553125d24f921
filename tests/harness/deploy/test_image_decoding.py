import io

import numpy as np
import pytest
from PIL import Image

from harness.deploy.onboard.image_decoding import decode_colour, decode_depth, decode_photo
from harness.deploy.ros_bridge_client import to_namespace
from scenes.common.errors import UserError

RGB, YUV = (200, 100, 50), (124, 86, 182)


def create_image_message(pixels, encoding, padding=5, **fields):
    rows = np.pad(pixels.reshape(len(pixels), -1).view(np.uint8), ((0, 0), (0, padding)))
    shape = {"height": pixels.shape[0], "width": pixels.shape[1], "step": rows.shape[1]}
    return to_namespace({**shape, "encoding": encoding, "data": rows.tobytes(), **fields})


@pytest.mark.parametrize(
    ("encoding", "cell"),
    [
        ("rgb8", [[[200, 100, 50]]]),
        ("bgr8", [[[50, 100, 200]]]),
        ("rgba8", [[[200, 100, 50, 9]]]),
        ("BGRA8", [[[50, 100, 200, 9]]]),
        ("8UC3", [[[50, 100, 200]]]),
        ("8UC4", [[[50, 100, 200, 9]]]),
        ("uyvy", [[[86, 124], [182, 124]]]),
        ("yuyv", [[[124, 86], [124, 182]]]),
        ("bayer_bggr8", [[[50], [100]], [[100], [200]]]),
        ("bayer_grbg8", [[[100], [200]], [[50], [100]]]),
        ("yuv422", [[[86, 124], [182, 124]]]),
        ("yuv422_yuy2", [[[124, 86], [124, 182]]]),
        ("bayer_rggb8", [[[200], [100]], [[100], [50]]]),
        ("bayer_gbrg8", [[[100], [50]], [[200], [100]]]),
    ],
)
def test_colour_encodings_decode_with_padded_rows(encoding, cell):
    image = decode_colour(create_image_message(np.tile(np.uint8(cell), (4, 4, 1)), encoding))
    assert np.allclose(image, [200, 100, 50], atol=2)


def test_depth_decodes_from_millimetres_or_metres():
    for dtype, encoding, value in ((">u2", "16UC1", 1500), ("<f4", "32FC1", 1.5)):
        depth = create_image_message(
            np.full((4, 6), value, dtype), encoding, is_bigendian=dtype[0] == ">"
        )
        assert np.array_equal(decode_depth(depth, 2), np.full((2, 3), 1.5))


def test_undecodable_image_error_names_the_cause():
    pixels = np.zeros((4, 4, 3), np.uint8)
    with pytest.raises(UserError, match="encoding is '16UC1'"):
        decode_colour(create_image_message(pixels, "16UC1"))
    with pytest.raises(UserError, match="has 3 bytes"):
        decode_colour(create_image_message(pixels, "rgb8", data=b"abc"))


def test_exif_orientation_is_applied():
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 30)).save(file, "JPEG", exif=exif)
    assert decode_photo(file.getvalue()).shape == (40, 30, 3)


def create_compressed_message(pixels, codec, image_format):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, codec)
    return to_namespace({"format": image_format, "data": file.getvalue()})


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize(
    ("encoding", "cell", "expected"),
    [
        ("rgb16", [[[200, 100, 50]]], RGB),
        ("bgr16", [[[50, 100, 200]]], RGB),
        ("rgba16", [[[200, 100, 50, 9]]], RGB),
        ("bgra16", [[[50, 100, 200, 9]]], RGB),
        ("mono16", [[[100]]], 100),
        ("bayer_grbg16", [[[100], [200]], [[50], [100]]], RGB),
    ],
)
def test_16_bit_encodings_keep_the_high_byte(encoding, cell, expected, byte_order):
    pixels = (np.tile(cell, (4, 4, 1)) * 256 + 7).astype(f"{byte_order}u2")
    image = decode_colour(create_image_message(pixels, encoding, is_bigendian=byte_order == ">"))
    assert image.dtype == np.uint8 and (image == expected).all()


@pytest.mark.parametrize("padding", [0, 4, None])
@pytest.mark.parametrize(("encoding", "subsampling"), [("nv12", 2), ("nv21", 2), ("nv24", 1)])
def test_semi_planar_encodings_decode(encoding, subsampling, padding):
    yuv = np.full((6, 8, 3), 128, np.uint8)
    yuv[2:4, 4:] = YUV
    chroma = yuv[::subsampling, ::subsampling, [2, 1] if encoding == "nv21" else [1, 2]]
    planes = [(yuv[..., 0], 1), (chroma.reshape(len(chroma), -1), 2 // subsampling)]
    data = b"".join(
        np.pad(plane, ((0, 0), (0, (padding or 0) * factor))).tobytes() for plane, factor in planes
    )
    step = len(data) // 6 if padding is None else 8 + padding
    fields = {"height": 6, "width": 8, "step": step, "encoding": encoding, "data": data}
    expected = np.full((6, 8, 3), 128)
    expected[2:4, 4:] = RGB
    assert np.allclose(decode_colour(to_namespace(fields)), expected, atol=2)


@pytest.mark.parametrize(
    ("codec", "image_format", "cell", "expected"),
    [
        ("JPEG", "jpeg", np.uint8([[RGB]]), RGB),
        ("JPEG", "rgb8; jpeg compressed bgr8", np.uint8([[RGB]]), RGB),
        ("PNG", "bgr8; png compressed rgb8", np.uint8([[RGB[::-1]]]), RGB),
        ("TIFF", "bgr8; tiff compressed bgr8", np.uint8([[RGB]]), RGB),
        ("PNG", "mono16; png compressed ", np.uint16([[0x8000]]), 128),
        ("PNG", "bayer_bggr8; png compressed ", np.uint8([[50, 100], [100, 200]]), RGB),
    ],
)
def test_compressed_formats_decode(codec, image_format, cell, expected):
    pixels = np.tile(cell, (8, 8, 1)[: cell.ndim])
    image = decode_colour(create_compressed_message(pixels, codec, image_format))
    assert np.allclose(image, expected, atol=2)


@pytest.mark.parametrize(
    ("image_format", "message"),
    [
        ("16UC1; compressedDepth png", "is depth"),
        ("16UC1; png compressed ", "is depth"),
        ("h264", "video codec"),
        ("hevc", "video codec"),
    ],
)
def test_depth_and_video_formats_are_named(image_format, message):
    with pytest.raises(UserError, match=message):
        decode_colour(create_compressed_message(np.zeros((4, 4), np.uint16), "PNG", image_format))


def test_random_raw_message_decodes_to_its_size_or_raises_user_error():
    random, decoded_count = np.random.default_rng(0), 0
    encodings = [
        "rgb8",
        "bgra16",
        "mono16",
        "8UC1",
        "yuyv",
        "nv12",
        "nv21",
        "nv24",
        "bayer_rggb16",
        "unknown",
    ]
    for _ in range(3000):
        height, width, step = map(int, random.integers(0, (6, 6, 24)))
        encoding, data = str(random.choice(encodings)), random.bytes(random.integers(200))
        fields = {"height": height, "width": width, "step": step, "is_bigendian": step % 2}
        try:
            image = decode_colour(to_namespace({**fields, "encoding": encoding, "data": data}))
        except UserError:
            continue
        divisor = 2 if "bayer" in encoding else 1
        assert image.shape == (height // divisor, width // divisor, 3) and image.size
        decoded_count += 1
    assert 500 < decoded_count < 2500


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("codec", ["JPEG", "PNG", "TIFF"])
def test_corrupt_compressed_message_decodes_or_raises_user_error(codec):
    random, error_count = np.random.default_rng(0), 0
    pixels = random.integers(256, size=(8, 8, 3), dtype=np.uint8)
    message = create_compressed_message(pixels, codec, codec.lower())
    original = np.frombuffer(message.data, np.uint8)
    for _ in range(100):
        message.data = original[: random.integers(1, 2 * len(original))].copy()
        message.data[random.integers(len(message.data))] ^= 1
        try:
            assert decode_colour(message).shape[2] == 3
        except UserError:
            error_count += 1
    assert error_count > 20
