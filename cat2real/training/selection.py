"""What a stage trains on and validates on, within bounds that keep it in the cache however large the catalog is."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torchvision.ops import box_iou

from cat2real.data.catalogs import Catalog
from cat2real.data.loading import Data
from cat2real.data.pictures import Picture
from cat2real.errors import UserError
from cat2real.feedback import note
from cat2real.model.checkpoints import Model
from cat2real.model.correction import are_enough, in_turns
from cat2real.model.encoder import fingerprint

VALIDATION_IMAGES = 1500  # of the catalog, besides those of the validation products
MOST_UNUSABLE = 0.05
STAND_INS = 512  # products whose packshots are made into scenes


class Selection(NamedTuple):
    catalog: Catalog
    crops: list[Picture]
    skipped: list[Picture]  # training crops that have a problem
    val: list[Picture]
    gallery: Catalog  # what the validation crops are searched against
    unlisted: Sequence[Picture] = ()  # crops that the catalog lacks, each under the product that it is nearest to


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
    """A found box is the same as a labelled one if the two overlap by half."""
    known = defaultdict(list)
    for crop in labelled:
        known[crop.digest].append(crop.box)

    def is_labelled(crop: Picture) -> bool:
        boxes = known.get(crop.digest, [])
        if not (crop.box and boxes and all(boxes)):
            return crop.box in boxes
        return bool(box_iou(torch.tensor([crop.box]).float(), torch.tensor(boxes).float()).max() >= 0.5)

    return [crop for crop in crops if not is_labelled(crop)]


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


def within_budget(selection: Selection, most: int | None) -> Selection:
    """At most so many crops and catalog images of their products; a few crops of every product come first."""
    catalog, labels = selection.catalog, selection.catalog.labels(selection.crops)
    order = in_turns(labels)
    costs = np.ones(len(order), int)
    firsts = np.unique(labels[order], return_index=True)[1]
    costs[firsts] += catalog.counts[labels[order[firsts]]]
    if most is None or costs.sum() <= most:
        return selection
    kept = np.sort(order[costs.cumsum() <= most])
    note(f"training on {len(kept)} of the {len(order)} crops, which fit the cache; --most-images auto takes all")
    return selection._replace(crops=[selection.crops[i] for i in kept])


def some_stand_ins(labels: np.ndarray, products: int) -> np.ndarray:
    """The products whose packshots are made into scenes, given the crops' labels. All seeds share their scenes.

    Where there are enough crops, the other products are only negatives: their scenes would undo most of that gain.
    """
    chosen = np.unique(labels) if are_enough(labels) else np.arange(products)
    return np.sort(np.random.default_rng(0).permutation(chosen)[:STAND_INS])


def share_for(crops: int, share: float, least_queries: int) -> float:
    """Of catalog queries. A few labels must not make an epoch shorter than it is with none."""
    return max(share, 1 - crops / least_queries) if share and crops and least_queries else share
