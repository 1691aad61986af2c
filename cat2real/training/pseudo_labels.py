"""--unlabelled: pseudo-labels for store crops that have none, from the model's own confident answers.

One crop against the packshots is often wrong. Many crops together are not: those of one product lie close
to each other, so they can vote; and once some are named, they show what sets a store apart from a studio.
Nothing assumes that the photos show every product, each about as often, or only products of the catalog.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from cat2real.data.pictures import Picture
from cat2real.errors import UserError
from cat2real.feedback import note
from cat2real.model.correction import fit_correction
from cat2real.training.mining import ASKED, EmbeddedCatalog
from cat2real.training.selection import sample_of

ROUNDS, VOTES = 4, 5  # of naming; and in each, of passing opinions between neighbours
NEIGHBOURS, TRUST = 5, 0.9  # crops that a crop listens to, and the share of its opinion that is theirs
CROWDING, TEMPERATURE = 0.5, 0.05
PULL = 0.3  # of a packshot towards the crops that it has won
KEPT = 0.7  # of each product's crops, the surest
FLOOR = 0.6  # times the median confidence: a product with only stray crops keeps none
CANDIDATES = 2000  # products; of a larger catalog, those that are most often among a crop's first three
FEWEST = 20  # unlabelled crops; fewer cannot vote
UNTRAINED = 0.65  # the further heads may not have trained yet, so they count this much beside the first


def with_pseudo_labels(
    unlabelled: Sequence[Picture], labelled: Sequence[Picture], embedded: EmbeddedCatalog
) -> list[Picture]:
    """The unlabelled crops, with a product where it is confident of one."""
    if len(unlabelled) < FEWEST:
        raise UserError(f"--unlabelled needs {FEWEST} crops, and has {len(unlabelled)}: for shelves, give --detector")
    crops, loader, catalog = [*unlabelled, *sample_of(labelled, ASKED)], embedded.loader, embedded.catalog
    vectors = loader.embed(crops, "looking at the crops")
    first = loader.encoder.pooling.parts(vectors[:1])[0].shape[1]
    weights = torch.where(torch.arange(vectors.shape[1]) < first, 1, UNTRAINED)
    vectors, images = normalize(vectors * weights), normalize(embedded.vectors * weights)
    labels = pseudo_labels(vectors, catalog.labels(crops), images, catalog.owner)
    pairs = zip(unlabelled, labels[: len(unlabelled)], strict=True)
    found = [crop._replace(product=catalog.ids[label]) if label >= 0 else crop for crop, label in pairs]
    named = [crop.product for crop in found if crop.product]
    note(f"{len(named)} of {len(found)} unlabelled crops are confidently named, as {len(set(named))} products")
    return found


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
