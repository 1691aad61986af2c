"""What a stage trains on, and what it validates on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cat2real.data.catalog import Catalog
from cat2real.data.loading import Data
from cat2real.data.pictures import Picture
from cat2real.errors import UserError
from cat2real.feedback import note
from cat2real.model.checkpoints import Model
from cat2real.model.encoder import fingerprint

VALIDATION_IMAGES = 1500  # of the catalog, besides those of the validation products
MOST_UNUSABLE = 0.05


class Selection(NamedTuple):
    catalog: Catalog
    crops: list[Picture]
    skipped: list[Picture]  # training crops that have a problem
    val: list[Picture]
    gallery: Catalog  # what the validation crops are searched against


def select(data: Data, excluded: set[str], model: Model, unlabelled: Sequence[Picture] = ()) -> Selection:
    train = [crop for crop in data.crops["train"] if crop.product not in excluded]
    skipped = [crop for crop in train if crop.problem]
    check_losses("training crops", len(skipped), len(train))
    check_losses("catalog images", len(data.lost), len(data.lost) + len(data.catalog.images))
    catalog = data.catalog.keep(lambda image: image.product not in excluded)
    if len(catalog.ids) < 2:
        raise UserError("training needs at least two products with a usable catalog image")

    trained_on = [*data.crops["train"], *data.catalog.images, *unlabelled]
    if leaked := model.familiar(data.crops["test"], trained_on):
        note(f"leakage: {len(leaked)} test crops are also training or catalog photos, such as {leaked[0].path}")
    # An excluded product that will be tested has no say in the choice of weights either.
    barred = excluded & {crop.product for crop in data.crops["test"]}
    val = [crop for crop in data.crops["val"] if not crop.problem and crop.product not in barred]
    if copied := set(model.familiar(val, trained_on)):
        note(
            f"leakage: leaving out {len(copied)} validation crops that are also training or catalog photos, "
            f"such as {min(crop.path for crop in copied)}"
        )
        val = [crop for crop in val if crop not in copied]
    crops = [crop for crop in train if not crop.problem]
    return Selection(catalog, crops, skipped, val, gallery_for(val, data.catalog, barred))


def without_labelled(crops: Sequence[Picture], labelled: Sequence[Picture]) -> list[Picture]:
    known = {(crop.digest, crop.box) for crop in labelled}
    return [crop for crop in crops if (crop.digest, crop.box) not in known]


def sample_of(pictures: Sequence[Picture], most: int) -> list[Picture]:
    """A seeded sample, in the order in which they stand."""
    return [pictures[i] for i in np.sort(np.random.default_rng(0).permutation(len(pictures))[:most])]


def check_losses(kind: str, unusable: int, total: int) -> None:
    if unusable > MOST_UNUSABLE * total:
        raise UserError(f"{unusable} of {total} {kind} cannot be used, which is over 5%: fix the rows listed above")
    if unusable:
        note(f"skipping {unusable} of {total} {kind}")


def gallery_for(val: list[Picture], catalog: Catalog, barred: set[str]) -> Catalog:
    """The validation products, and of a large catalog a seeded sample of the others."""
    drawn = np.random.default_rng(0).random(len(catalog.ids)) < VALIDATION_IMAGES / len(catalog.images)
    searched = {product for product, yes in zip(catalog.ids, drawn, strict=True) if yes} - barred
    searched |= {crop.product for crop in val}
    return catalog.keep(lambda image: image.product in searched)


def other_categories(catalog: Catalog, count: int | None, seed: int) -> set[str]:
    """Table 2: the products outside the first `count` categories of a seeded order, so that subsets nest."""
    if count is None:
        return set()
    names = sorted(set(catalog.categories.values()))
    if count > len(names):
        raise UserError(f"--categories {count}: the catalog has {len(names)} categories")
    chosen = set(np.random.default_rng(seed).permutation(names)[:count])
    return {product for product in catalog.ids if catalog.categories.get(product) not in chosen}


def describe(*lists: Sequence[Picture]) -> str:
    """A fingerprint of content, boxes and labels, in order; not of where the files lie."""
    return fingerprint([], [[(p.digest, p.box, p.product, p.row) for p in pictures] for pictures in lists])
