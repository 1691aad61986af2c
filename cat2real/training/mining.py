"""--rivals, or hard-negative mining: of the products with no crops, train only on those that crops are taken for.

The others would cost a pass in every epoch and teach nothing, since no crop comes near them. A checkpoint remembers
which products took part, so only the first stage looks at the whole catalog.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from cat2real.data.catalogs import Catalog
from cat2real.data.pictures import Picture
from cat2real.feedback import note
from cat2real.training.loader import Loader
from cat2real.training.selection import Selection, sample_of

ALL_VIEWS = 10_000  # images; of a larger catalog, only the primary ones are looked at
ASKED = 4096  # labelled crops that take part
DEPTH = 20  # of each crop's list of nearest products


def searched_part(catalog: Catalog) -> Catalog:
    if len(catalog.images) <= ALL_VIEWS:
        return catalog
    return Catalog([catalog.images[i] for i in catalog.primary], catalog.names, catalog.categories)


class EmbeddedCatalog:
    """It is embedded once, if the mining or the pseudo-labels ask. `reserved` images must still fit the cache then."""

    def __init__(self, loader: Loader, catalog: Catalog, reserved: int) -> None:
        self.loader, self.catalog, self.reserved = loader, searched_part(catalog), reserved

    @cached_property
    def vectors(self) -> Tensor:
        with self.loader.embedder.keeping_room(self.reserved):
            return self.loader.embed(self.catalog.images, "looking at the catalog")


def negative_products(embedded: EmbeddedCatalog, crops: Sequence[Picture], count: int, mined: bool) -> list[str]:
    """`count` of the products that have no crops: the hard negatives if they are to be `mined`, or else any."""
    catalog = embedded.catalog
    others = np.setdiff1d(np.arange(len(catalog.ids)), catalog.labels(crops))
    if len(others) > count and mined and crops:
        vectors = embedded.loader.embed(sample_of(crops, ASKED), "looking at the crops")
        others = others[hardest(vectors, embedded.vectors[catalog.primary[others]], count)]
    return [catalog.ids[i] for i in np.sort(np.random.default_rng(0).permutation(others)[:count])]


def hardest(crops: Tensor, packshots: Tensor, count: int) -> np.ndarray:
    """The places of `count` packshots: those that stand highest, and most often, in the crops' lists."""
    crops, packshots = normalize(crops - crops.mean(dim=0)), normalize(packshots - packshots.mean(dim=0))
    points = torch.zeros(len(packshots))
    for part in crops.split(512):
        nearest = (part @ packshots.T).topk(min(DEPTH, len(packshots))).indices
        points.index_add_(0, nearest.flatten(), (1 / torch.arange(1, nearest.shape[1] + 1)).repeat(len(part)))
    return np.sort(points.argsort(descending=True, stable=True)[:count].numpy())


def with_negatives(selection: Selection, negatives: Sequence[str]) -> Selection:
    """The products that have crops; and the negative products, by their primary images."""
    catalog, photographed = selection.catalog, {crop.product for crop in selection.crops}
    if len(photographed.union(negatives)) == len(catalog.ids):
        return selection
    others = len(catalog.ids) - len(photographed)
    note(f"of {others} products with no crops, {len(set(negatives) - photographed)} take part")
    primaries = {catalog.images[catalog.primary[catalog.number[product]]] for product in negatives}
    return selection._replace(catalog=catalog.keep(lambda image: image.product in photographed or image in primaries))
