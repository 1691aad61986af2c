"""One look at the whole catalog before training: it labels the unlabelled crops, and finds the rivals.

A checkpoint remembers which products took part, so the later stages look only at those.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from cat2real.data.catalog import Catalog
from cat2real.data.pictures import Picture
from cat2real.errors import UserError
from cat2real.extensions.guessing import guess_labels
from cat2real.extensions.rivals import hardest
from cat2real.feedback import note
from cat2real.training.feeder import Feeder
from cat2real.training.selection import Selection, sample_of

ALL_VIEWS = 10_000  # images; of a larger catalog, only the primary ones are looked at
ASKED = 4096  # labelled crops that take part
FEWEST = 20  # unlabelled crops; fewer cannot vote
UNTRAINED = 0.65


def surveyed(catalog: Catalog) -> Catalog:
    if len(catalog.images) <= ALL_VIEWS:
        return catalog
    return Catalog([catalog.images[i] for i in catalog.primary], catalog.names, catalog.categories)


class Survey:
    """`reserved` images must still find room in the cache afterwards."""

    def __init__(self, feeder: Feeder, catalog: Catalog, reserved: int) -> None:
        self.feeder, self.catalog, self.reserved = feeder, surveyed(catalog), reserved

    @cached_property
    def images(self) -> Tensor:
        with self.feeder.embedder.keeping_room(self.reserved):
            return self.feeder.embed(self.catalog.images, "looking at the catalog")

    def guess(self, unlabelled: Sequence[Picture], labelled: Sequence[Picture]) -> list[Picture]:
        """The unlabelled crops, with a product where it is confident of one."""
        if len(unlabelled) < FEWEST:
            raise UserError(
                f"--unlabelled needs {FEWEST} crops, and has {len(unlabelled)}: for shelves, give --detector"
            )
        crops = [*unlabelled, *sample_of(labelled, ASKED)]
        vectors = self.feeder.embed(crops, "looking at the crops")
        vectors, images = map(self.top_heavy, (vectors, self.images))
        labels = guess_labels(vectors, self.catalog.labels(crops), images, self.catalog.owner)
        pairs = zip(unlabelled, labels[: len(unlabelled)], strict=True)
        guessed = [crop._replace(product=self.catalog.ids[label]) if label >= 0 else crop for crop, label in pairs]
        named = [crop.product for crop in guessed if crop.product]
        note(f"{len(named)} of {len(guessed)} unlabelled crops are confidently named, as {len(set(named))} products")
        return guessed

    def top_heavy(self, vectors: Tensor) -> Tensor:
        """The further heads may not have trained yet, so they get less of a say than the first."""
        first = self.feeder.embedder.encoder.pooling.parts(vectors[:1])[0].shape[1]
        return normalize(torch.cat([vectors[:, :first], UNTRAINED * vectors[:, first:]], dim=1))

    def rivals(self, crops: Sequence[Picture], count: int, mined: bool) -> list[str]:
        """`count` of the products that have no crops: those that the crops are taken for, or else any."""
        others = np.setdiff1d(np.arange(len(self.catalog.ids)), self.catalog.labels(crops))
        if len(others) > count and mined and crops:
            vectors = self.feeder.embed(sample_of(crops, ASKED), "looking at the crops")
            others = others[hardest(vectors, self.images[self.catalog.primary[others]], count)]
        return [self.catalog.ids[i] for i in np.sort(np.random.default_rng(0).permutation(others)[:count])]


def with_rivals(selection: Selection, rivals: Sequence[str]) -> Selection:
    """The products that have crops; and the rivals, by their primary images."""
    catalog, photographed = selection.catalog, {crop.product for crop in selection.crops}
    if len(photographed.union(rivals)) == len(catalog.ids):
        return selection
    note(f"of {len(catalog.ids) - len(photographed)} products with no crops, {len(rivals)} take part")
    primaries = {catalog.images[catalog.primary[catalog.number[product]]] for product in rivals}
    return selection._replace(catalog=catalog.keep(lambda image: image.product in photographed or image in primaries))
