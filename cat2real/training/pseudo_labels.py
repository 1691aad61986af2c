"""--unlabelled: pseudo-labels for store crops that have none, from the model's own confident answers.

Most packs on a real shelf may not be in the catalog. So the crops that are probably unlisted are set aside first, and
serve as negatives. Of the rest, one crop against the packshots is often wrong, but many together are not: those of one
product lie close to each other, so they can vote; and once some are named, they show what sets a store apart from a
studio. Nothing assumes that the photos show every product, or each about as often.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from cat2real.data.pictures import Picture
from cat2real.errors import UserError
from cat2real.feedback import note
from cat2real.model.context import place_of, rows_by_photo
from cat2real.model.correction import fit_correction, fit_store_look
from cat2real.model.open_set import chances, evidence, unlikeness
from cat2real.model.search import search
from cat2real.training.mining import ASKED, EmbeddedCatalog
from cat2real.training.selection import sample_of, some_stand_ins

ROUNDS, VOTES = 4, 5  # of naming; and in each, of passing opinions between neighbours
NEIGHBOURS, TRUST = 5, 0.9  # crops that a crop listens to, and the share of its opinion that is theirs
CROWDING, TEMPERATURE = 0.5, 0.05
PULL = 0.3  # of a packshot towards the crops that it has won
KEPT = 0.7  # of each product's crops, the surest
FLOOR = 0.6  # times the median confidence: a product with only stray crops keeps none
CANDIDATES = 2000  # products; of a larger catalog, those that are most often among a crop's first three
DOUBTFUL, UNLISTED = 0.2, 0.6  # chances of being unlisted, from which a crop gets no label, and is a negative
GOOD_SCORE = 0.6  # a frozen model gives at least so much to the best twentieth of a store's crops
ENOUGH = 2  # labelled crops, with which a product takes no pseudo-labels
SCENE_PRODUCTS = 256
FEWEST = 20  # unlabelled crops; fewer cannot vote
UNTRAINED = 0.65  # the further heads may not have trained yet, so they count this much beside the first


class Sorted(NamedTuple):
    crops: list[Picture]  # all the unlabelled ones, with a product where it is confident of one
    negatives: list[Picture]  # those that the catalog probably lacks, each under the product that it is nearest to
    unlisted: list[float]  # the chance of that, for each unlabelled crop and then for some labelled ones


def sort_out(
    unlabelled: Sequence[Picture], labelled: Sequence[Picture], embedded: EmbeddedCatalog, earlier: list[float] | None
) -> Sorted:
    """An `earlier` stage's chances stay: a model that has been trained on its own answers would accept ever more."""
    if len(unlabelled) < FEWEST:
        raise UserError(f"--unlabelled needs {FEWEST} crops, and has {len(unlabelled)}: for shelves, give --detector")
    crops, catalog = [*unlabelled, *sample_of(labelled, ASKED)], embedded.catalog
    known, (by_first_head, (vectors, images)) = catalog.labels(crops), without_store_look(crops, embedded)
    nearest, unlisted = chance_of_unlisted(crops, known, *by_first_head, catalog.owner)
    unlisted = np.array(earlier) if earlier else unlisted

    labels, asked = known.copy(), np.flatnonzero(unlisted < DOUBTFUL)
    if len(asked):
        labels[asked] = pseudo_labels(vectors[asked], known[asked], images, catalog.owner)
    # A product that has labels gains little from more, and what is taken for it is often its unlisted sibling.
    counts = Counter(crop.product for crop in labelled)
    ids = [catalog.ids[label] if label >= 0 and counts[catalog.ids[label]] < ENOUGH else "" for label in labels]
    if sum(map(bool, ids)) < len(labelled):  # beside so many true labels, their mistakes cost more than they teach
        ids = [""] * len(ids)
    found = [crop._replace(product=product) for crop, product in zip(unlabelled, ids, strict=False)]
    negatives = [crops[i]._replace(product=catalog.ids[nearest[i]]) for i in np.flatnonzero(unlisted > UNLISTED)]
    named = [crop.product for crop in found if crop.product]
    note(
        f"{len(named)} of {len(found)} unlabelled crops are confidently named, as {len(set(named))} products; "
        f"{len(negatives)} are taken to be of products that the catalog lacks"
    )
    return Sorted(found, negatives, unlisted.tolist())


def without_store_look(crops: Sequence[Picture], embedded: EmbeddedCatalog) -> list[tuple[Tensor, Tensor]]:
    """The vectors of the crops and of the catalog, corrected by scenes as an index of a frozen model corrects them.

    They come twice. The first head's scores are like a frozen model's, and all heads together rank better.
    """
    loader, catalog = embedded.loader, embedded.catalog
    products = some_stand_ins(np.empty(0), len(catalog.ids))[:SCENE_PRODUCTS]
    rows, seeds = catalog.primary[products].repeat(2), np.tile([1, 2], len(products))
    scenes = loader.embed_scenes([catalog.images[i] for i in rows], seeds)
    vectors = loader.embed(crops, "looking at the crops")
    first = loader.encoder.pooling.parts(vectors[:1])[0].shape[1]
    both = []
    for further in (0, UNTRAINED):
        weights = torch.where(torch.arange(vectors.shape[1]) < first, 1, further)
        width = vectors.shape[1] if further else first
        own, images, made = (normalize((part * weights)[:, :width]) for part in (vectors, embedded.vectors, scenes))
        look = fit_store_look(made - images[rows], images, len(catalog.ids))
        both.append((look(own, catalog=False), look(images, catalog=True)))
    return both


def chance_of_unlisted(
    crops: Sequence[Picture], known: np.ndarray, vectors: Tensor, images: Tensor, owner: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each crop's nearest product, and the chance that it shows none of the catalog.

    A crop is compared with its product's best crop in all the photos, and that is a labelled one if there is any.
    """
    ranking, places, is_known = search(vectors, images, owner, 2), list(map(place_of, crops)), known >= 0
    nearest, scores = np.where(is_known, known, ranking.products[:, 0]), ranking.scores[:, 0]
    scale = max(1, GOOD_SCORE / max(0.1, np.quantile(scores, 0.95)))  # a head that has not trained yet scores low
    seen = evidence(nearest, scale * scores, scale * (scores - ranking.scores[:, -1]), vectors.numpy(), places)
    seen[:, 3] = unlikeness(nearest, scores + is_known, vectors.numpy())
    loose = np.flatnonzero([place is None for place in places])
    unlisted = chances(seen, [loose, *(rows for rows, _ in rows_by_photo(places))]).unlisted
    return nearest, np.where(is_known, 0, unlisted)


def pseudo_labels(crops: Tensor, known: np.ndarray, images: Tensor, owner: np.ndarray) -> np.ndarray:
    """Each crop's product, or -1 if it is in doubt. `known` has the labels that there are, and -1 for the rest."""
    queries, catalog = normalize(crops - crops.mean(dim=0)), normalize(images - images.mean(dim=0))
    products = candidates(queries, catalog, owner, known)
    searched = np.flatnonzero(np.isin(owner, products))
    images, catalog, place = (
        images[searched],
        catalog[searched],
        torch.tensor(np.searchsorted(products, owner[searched])),
    )
    given = torch.from_numpy(np.where(known < 0, -1, np.searchsorted(products, known)))

    for _ in range(ROUNDS):
        confidence, labels = vote(own_opinions(queries, catalog, place, given), queries).max(dim=1)
        labels = torch.where(given < 0, labels, given)
        sure = surest(confidence, labels) | (given >= 0)
        correction = fit_correction(crops[sure], labels[sure].numpy(), images[torch.isin(place, labels[sure])], 0)
        queries = correction(crops, catalog=False)
        won = normalize(queries.new_zeros(len(products), queries.shape[1]).index_add_(0, labels[sure], queries[sure]))
        catalog = correction(images, catalog=True) + PULL * won[place]
    sure &= confidence >= FLOOR * confidence.median()
    return np.where(known < 0, np.where(sure, products[labels.numpy()], -1), known)


def candidates(queries: Tensor, catalog: Tensor, owner: np.ndarray, known: np.ndarray) -> np.ndarray:
    nearest = torch.cat([(part @ catalog.T).topk(min(3, len(catalog))).indices for part in queries.split(512)])
    mentions = np.bincount(owner[nearest.flatten().numpy()], minlength=owner.max() + 1)
    return np.union1d(np.argsort(-mentions, kind="stable")[:CANDIDATES], known[known >= 0])


def own_opinions(queries: Tensor, catalog: Tensor, place: Tensor, given: Tensor) -> Tensor:
    """[crops, products]: chances. A packshot that is near to many crops of any kind is marked down."""
    scores = queries @ catalog.T
    scores -= CROWDING * scores.topk(min(10, len(scores)), dim=0).values.mean(dim=0)
    best = scores.new_full((len(queries), int(place.max()) + 1), -torch.inf)
    chances = (best.scatter_reduce_(1, place.expand_as(scores), scores, "amax") / TEMPERATURE).softmax(dim=1)
    chances[given >= 0] = one_hot(given[given >= 0], chances.shape[1]).float()
    return chances


def vote(own: Tensor, queries: Tensor) -> Tensor:
    """Label propagation: each crop's chances are averaged with those of its nearest crops, again and again."""
    found = [(part @ queries.T).topk(min(NEIGHBOURS + 1, len(queries))) for part in queries.split(512)]
    weights, others = (
        torch.cat([part.values for part in found]).clamp(min=0) ** 3,
        torch.cat([p.indices for p in found]),
    )

    def heard(opinions: Tensor) -> Tensor:
        total = torch.zeros_like(opinions)
        for weight, other in zip(weights.T, others.T, strict=True):
            total.addcmul_(weight[:, None], opinions[other]).index_add_(0, other, weight[:, None] * opinions)
        return normalize(total, p=1)

    opinions = own
    for _ in range(VOTES):
        opinions = TRUST * heard(opinions) + (1 - TRUST) * own
    return opinions


def surest(confidence: Tensor, labels: Tensor) -> Tensor:
    """By product, or the easy products would take all the places."""
    sure = torch.zeros(len(labels), dtype=torch.bool)
    for product in labels.unique():
        (rows,) = (labels == product).nonzero(as_tuple=True)
        sure[rows[confidence[rows].topk(math.ceil(KEPT * len(rows))).indices]] = True
    return sure
