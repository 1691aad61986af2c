"""Copies of a photo are found, and other photos of the same product are not."""

import io
from random import Random

import pytest
from kit import pattern
from PIL import Image

from cat2real.data.catalogs import demo_store
from cat2real.data.images.copies import DECODED_AT, copies_among, perceptual_hash
from cat2real.data.images.decoding import decode
from cat2real.data.pictures import Picture


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return Picture("", phash=perceptual_hash(decode(file.getvalue(), DECODED_AT)))


@pytest.mark.parametrize("seed", range(20))
def test_resized_and_resaved_copies(seed):
    rng, pack = Random(seed), demo_store.draw_pack(seed % 8, seed % 4, side=False)
    neighbours = [demo_store.Product("", "", "", pack, pack, False)]
    photo, *others = (demo_store.draw_crop(pack, neighbours, rng).resize((300, 400)) for _ in range(20))
    scale = rng.uniform(0.3, 2)
    copy = saved(
        photo.resize((int(300 * scale), int(400 * scale)), Image.Resampling.LANCZOS),
        rng.choice(["JPEG", "WEBP"]),
        quality=rng.randint(50, 95),
    )
    assert copies_among([copy, *map(saved, others)], [saved(photo)]) == [copy]


def test_flavours_of_one_brand_and_dark_photos_are_no_copies():
    first, *others = (saved(demo_store.draw_pack(0, flavour, side=False)) for flavour in range(4))
    dark, darker = (saved(pattern(seed).point(lambda level: level // 60)) for seed in (0, 1))
    assert not copies_among([*others, dark], [first, darker])
