"""Images as design tools and phones save them."""

import struct
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from kit import pattern
from PIL import Image, ImageCms, ImageOps, PngImagePlugin, TiffImagePlugin

from cat2real.data import images
from cat2real.data.images import decoding, load_image, pad_to_square
from cat2real.data.pictures import BadImage, Picture
from cat2real.streams import in_threads


def pixels(path, box=None, size=32, trim="plain"):
    return pad_to_square(load_image(Picture(str(path), box), size, trim), size).astype(int)


def assert_like(actual, expected, tolerance=0):
    assert np.abs(actual - np.asarray(expected)).mean() <= tolerance


@pytest.mark.parametrize("format", ["PNG", "WEBP", "AVIF", "TIFF", "GIF", "HEIF"])
@pytest.mark.parametrize("under", [(0, 0, 0), (0, 255, 0)])
def test_transparent_is_white(tmp_path, format, under):
    image, expected = pattern(0).convert("RGBA"), pattern(0)
    image.paste((*under, 0), (0, 0, 16, 16))
    expected.paste("white", (0, 0, 16, 16))
    options = {} if format == "TIFF" else dict(quality=100, lossless=True, exact=True)
    image.save(tmp_path / "a", format, **options)
    assert_like(pixels(tmp_path / "a"), expected, 4 if format in ("AVIF", "HEIF") else 0)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation, undo", [(2, 0), (3, 3), (4, 1), (5, 5), (6, 2), (7, 6), (8, 4)])
def test_exif_rotation_comes_before_the_box(tmp_path, format, orientation, undo):
    upright, exif = Image.new("RGB", (96, 48), "grey"), Image.Exif()
    upright.paste(pattern(0), (64, 0))
    exif[274] = orientation
    upright.transpose(undo).save(tmp_path / "a", format, exif=exif)
    assert_like(pixels(tmp_path / "a", (64, 0, 96, 32)), pattern(0), 6)


@pytest.mark.parametrize(
    "kind", ["CMYK JPEG", "CMYK TIFF", "P PNG", "P GIF", "LAB TIFF", "RGB WEBP", "RGB AVIF", "RGB HEIF", "RGB BMP"]
)
def test_modes_and_formats_under_a_wrong_extension(tmp_path, kind):
    mode, format = kind.split()
    pattern(0).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / "a.JPG", format)
    assert_like(pixels(tmp_path / "a.JPG"), pattern(0), 6)


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_grey_of_8_and_16_bits(tmp_path, format):
    grey = pattern(0).convert("L")
    for image in (grey, Image.fromarray(np.array(grey).astype(np.uint16) * 257)):
        image.save(tmp_path / "a", format)
        assert_like(pixels(tmp_path / "a"), grey.convert("RGB"))


def test_a_colour_profile_is_applied_though_its_name_says_srgb(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"tmp!").replace(b"bXYZ", b"rXYZ").replace(b"tmp!", b"bXYZ")
    pattern(0).save(tmp_path / "a.png", icc_profile=swapped)
    assert_like(pixels(tmp_path / "a.png"), np.array(pattern(0))[..., ::-1], 1)


def test_a_tall_bottle_is_padded(tmp_path):
    Image.new("RGB", (100, 400), (200, 0, 0)).save(tmp_path / "a.png")
    expected = np.full((32, 32, 3), 255)
    expected[:, 12:20] = 200, 0, 0
    assert_like(pixels(tmp_path / "a.png"), expected)


@pytest.mark.parametrize("format, tolerance", [("PNG", 0), ("JPEG", 4)])
def test_a_wide_margin_is_trimmed_without_losing_detail(tmp_path, format, tolerance):
    product, page = pattern(0, noise=40).convert("L").convert("RGB"), Image.new("RGB", (1600, 1200), "white")
    page.paste(product, (320, 640))
    page.save(tmp_path / "a", format, quality=98)
    assert_like(pixels(tmp_path / "a"), product, tolerance)


def test_a_blank_image_and_a_white_pack_survive_trimming(tmp_path):
    page = Image.new("RGB", (64, 64), "white")
    page.save(tmp_path / "blank.png")
    assert (pixels(tmp_path / "blank.png") == 255).all()
    page.paste((246, 246, 246), (24, 0, 40, 64))
    page.paste("red", (30, 30, 34, 34))
    page.save(tmp_path / "pack.png")
    assert load_image(Picture(str(tmp_path / "pack.png")), 64).size == (16, 64)


def test_a_box_slightly_over_the_edge_is_clipped(tmp_path):
    pattern(0).save(tmp_path / "a.png")
    assert_like(pixels(tmp_path / "a.png", (-3, -1.5, 35, 33)), pattern(0))


def test_a_shelf_photo_is_decoded_once(tmp_path, monkeypatch):
    pattern(0).save(tmp_path / "a.png")
    decoded = []
    monkeypatch.setattr(images, "decode", lambda path, decode=images.decode: decoded.append(path) or decode(path))
    crops = list(in_threads(lambda x: pixels(tmp_path / "a.png", (x, 0, 32, 32)), range(20), 4))
    assert len(crops) == 20 and len(decoded) == 1


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "HEIF"])
def test_truncated_files(tmp_path, format):
    pattern(0, noise=40).resize((300, 300)).save(tmp_path / "a", format)
    whole = (tmp_path / "a").read_bytes()
    (tmp_path / "a").write_bytes(whole[: len(whole) * 2 // 3])
    with pytest.raises(BadImage, match="damaged"):
        pixels(tmp_path / "a")


@pytest.mark.parametrize("side, message", [(16_000, "more than 250 megapixels"), (14_200, "damaged")])
def test_the_pixel_limit_is_read_from_the_header(tmp_path, side, message):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0)  # and no pixels follow
    (tmp_path / "a.png").write_bytes(
        b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"
    )
    with pytest.raises(BadImage, match=message):
        pixels(tmp_path / "a.png")


def test_eps_is_not_opened(tmp_path):
    pattern(0).save(tmp_path / "a.jpg", "EPS")
    with pytest.raises(BadImage, match="not one of JPEG"):
        pixels(tmp_path / "a.jpg")


@pytest.mark.parametrize("level", [(250,) * 3, (248,) * 3, (240, 238, 230), (200,) * 3, (128,) * 3, (0,) * 3])
def test_a_margin_of_any_plain_grey_is_trimmed(level):
    assert_like(np.array(load_image(ImageOps.expand(pattern(0), (90, 20, 30, 60), level), 32), int), pattern(0))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("level", [253, 248, 235])
def test_a_grainy_margin_is_trimmed(tmp_path, level, seed):
    page = np.array(ImageOps.expand(pattern(seed).resize((100, 200)), (150, 100), (level,) * 3), float)
    grain = np.random.default_rng(seed).normal(0, 2.5, page.shape)
    Image.fromarray((page + grain).clip(0, 255).astype(np.uint8)).save(tmp_path / "a.jpg", quality=92)
    assert load_image(tmp_path / "a.jpg", 400).size == pytest.approx((200, 400), abs=10)


@pytest.mark.parametrize("margin, pack", [(248, 255), (248, 240), (255, 246)])
def test_a_white_pack_keeps_its_edge(margin, pack):
    page = Image.new("RGB", (64, 64), (margin,) * 3)
    page.paste((pack,) * 3, (24, 8, 40, 56))
    page.paste("red", (30, 30, 34, 34))
    assert load_image(page, 48).size == (16, 48)


def test_a_coloured_pack_is_no_margin():
    assert load_image(ImageOps.expand(pattern(0), (0, 16), "red"), 64).size == (32, 64)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("missing", [1, 2, 12])
def test_a_jpeg_without_its_end_marker_is_whole(tmp_path, missing, progressive):
    pattern(0, noise=40).resize((304, 304)).save(tmp_path / "a", "JPEG", progressive=progressive, quality=95)
    expected = pixels(tmp_path / "a")
    (tmp_path / "a").write_bytes((tmp_path / "a").read_bytes()[:-missing])
    if missing <= 2:
        assert_like(pixels(tmp_path / "a"), expected)
    else:
        with pytest.raises(BadImage, match="damaged"):
            pixels(tmp_path / "a")


def test_a_rotated_jpeg_whose_resolution_is_text(tmp_path):
    entries = struct.pack(">HHIHH", 274, 3, 1, 6, 0) + struct.pack(">HHI4s", 282, 2, 3, b"72")
    pattern(0).transpose(Image.Transpose.ROTATE_90).save(
        tmp_path / "a.jpg", exif=b"Exif\0\0MM\0*\0\0\0\x08\0\2" + entries + bytes(4)
    )
    assert_like(pixels(tmp_path / "a.jpg"), pattern(0), 6)


def test_a_png_with_megabytes_of_xmp(tmp_path):
    notes = PngImagePlugin.PngInfo()
    notes.add_itxt("XML:com.adobe.xmp", "<rdf:li/>" * 250_000, zip=True)
    pattern(0).save(tmp_path / "a.png", pnginfo=notes)
    assert_like(pixels(tmp_path / "a.png"), pattern(0))


def test_a_cmyk_tiff_with_transparency_is_named(tmp_path):
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags.update({256: 1, 257: 1, 258: (8,) * 5, 259: 1, 262: 5, 273: 0, 277: 5, 278: 1, 279: 5, 338: (2,)})
    (tmp_path / "a.tif").write_bytes(b"II*\0\x08\0\0\0" + tags.tobytes(8) + bytes(5))
    with pytest.raises(BadImage, match="a CMYK TIFF with transparency"):
        pixels(tmp_path / "a.tif")


@pytest.mark.parametrize(
    "kind, white", [("f4", 1), ("f4", 255), ("f4", 65535), ("i4", 255), ("i4", 65535), ("i4", 2**31 - 1)]
)
def test_float_and_32_bit_grey(tmp_path, kind, white):
    grey = pattern(0).convert("L")
    Image.fromarray((np.array(grey) * (white / 255)).astype(kind)).save(tmp_path / "a.tif")
    assert_like(pixels(tmp_path / "a.tif"), grey.convert("RGB"))


@pytest.mark.parametrize("name, orientation", [("a.jpg", 1), ("a.jpg", 6), ("a.png", 1)])
def test_a_huge_photo_is_held_smaller_and_its_boxes_still_fit(tmp_path, monkeypatch, name, orientation):
    monkeypatch.setattr(decoding, "MOST_HELD", 40_000)
    photo, exif = Image.new("RGB", (800, 600), "blue"), Image.Exif()
    photo.paste("red", (400, 80, 720, 240))
    exif[274] = orientation
    (photo.rotate(90, expand=True) if orientation == 6 else photo).save(tmp_path / name, exif=exif, quality=95)
    held = decoding.decode(str(tmp_path / name))
    assert held.size == (200, 150) and decoding.full_size(held) == (800, 600)
    crop = load_image(Picture(str(tmp_path / name), (400, 80, 720, 240)), 32)
    assert crop.size == (32, 16) and np.mean(crop, axis=(0, 1)) == pytest.approx([255, 0, 0], abs=12)


def test_threads_stay_within_the_allowance():
    allowance, held = decoding.Allowance(10), []

    def take(amount):
        with allowance.of(amount):
            held.append((amount, allowance.taken))
            time.sleep(0.002)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(take, [4, 3, 25, 6] * 10))
    assert len(held) == 40 and all(taken <= max(10, amount) for amount, taken in held)
