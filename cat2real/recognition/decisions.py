"""From a crop's matches to an answer, and from a photo's answers to its facings."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from cat2real.data.pictures import Picture
from cat2real.model.context import Place
from cat2real.model.open_set import evidence
from cat2real.recognition.gallery import Gallery, Match
from cat2real.recognition.siblings import undecided_sizes

STATUSES = ("ok", "guess", "unknown", "ambiguous", "error")
USUAL_LENGTH = 0.75  # of a tuned model's catalog vectors
LOOK_AT = 8  # products at least, so that there is a runner-up beyond those that share a packshot


class Prediction(NamedTuple):
    status: str  # one of STATUSES
    matches: list[Match]  # distinct products, the nearest first; none for an error
    gap: float = 0.0  # from the first product's score to the second's
    note: str = ""  # the error's reason, or the products that cannot be told apart
    chance: float = 0.0  # that the catalog's nearest product is right
    label: Picture | None = None  # the crop of the review page whose label has decided the answer

    @property
    def is_named(self) -> bool:
        return self.status in ("ok", "guess")

    @property
    def certainty(self) -> float:
        """For putting the doubtful answers first."""
        return self.gap + (self.status == "ok") if self.matches else -1.0


class Count(NamedTuple):
    product_id: str  # "" for the boxes that have no name
    name: str  # for those, their status
    facings: int
    sure: int = 0  # of the facings, those whose status is ok


def lead(gallery: Gallery, best: Match, matches: list[Match], besides: Collection[str] = ()) -> float:
    """How far `best` is ahead of the first match that is not the same image. It is negative if that one is ahead."""
    others = [m for m in matches if m.product_id not in (best.product_id, *besides) and not gallery.are_twins(best, m)]
    if others:
        return best.score - others[0].score
    return best.score if len(matches) < LOOK_AT else 0.0


def alike(gallery: Gallery, matches: list[Match]) -> tuple[str, list[Match]]:
    """The first match and those that cannot be told from it, with the reason."""
    twins = [match for match in matches if gallery.are_twins(matches[0], match)]
    if len(twins) > 1:
        return "same packshot", twins
    return "one of these sizes", [matches[0], *undecided_sizes(gallery, matches[:LOOK_AT])]


def evidence_of(gallery: Gallery, found: list[list[Match]], queries: Tensor, places: Sequence[Place]) -> np.ndarray:
    """For `chances`, from each crop's matches in the whole catalog."""
    scale = max(1, USUAL_LENGTH / gallery.length)  # or a high --crowding would have everything rejected
    if correction := gallery.for_judging:
        queries = correction(queries, False)
    scores, gaps = np.empty(len(found)), np.empty(len(found))
    for i, matches in enumerate(found):
        same = {match.product_id for match in alike(gallery, matches)[1]}
        own = [match.score for match in matches]
        if correction:
            own = (correction(gallery.vectors[[match.row for match in matches]], False) @ queries[i]).tolist()
        others = (score for match, score in zip(matches, own, strict=True) if match.product_id not in same)
        scores[i], gaps[i] = own[0], own[0] - max(others, default=0)
    products = gallery.owner[[matches[0].row for matches in found]]
    return evidence(products, scale * scores, scale * gaps, queries.numpy(), places)


def decide(
    gallery: Gallery,
    matches: list[Match],
    in_catalog: list[Match],
    chance: float,
    vouches: Callable[[float, float], bool],
    top: int,
) -> Prediction:
    """`matches` are within the store's assortment, and `in_catalog` of all products.

    The answer is judged by the whole catalog, since fewer products must not make it look surer. `chance` is that of
    the catalog's nearest product being right, and `vouches` says whether a score and its gap deserve an ok.
    """
    best, (reason, same) = matches[0], alike(gallery, matches)
    note = f"{reason}: " + "; ".join(f"{m.product_id} {m.name}".strip() for m in same) if len(same) > 1 else ""
    if note and (sharing := gallery.sharing[gallery.entries[best.row].content]) > len(same):
        note += f"; and {sharing - len(same)} more of the {sharing} products that have it"
    gap = lead(gallery, best, in_catalog, {match.product_id for match in same})
    is_nearest = gap >= 0 or any(match.product_id == best.product_id for match in alike(gallery, in_catalog)[1])
    if chance < 0.5 or not is_nearest:
        status = "unknown"
    else:
        status = "ambiguous" if note else "ok" if gap >= 0 and vouches(best.score, gap) else "guess"
    return Prediction(status, matches[:top], 0.0 if note else lead(gallery, best, matches), note, float(chance))


def label_of(prediction: Prediction) -> tuple[str, str]:
    """Under what product a box is counted, and its status. One that is not named is never counted under a product."""
    return prediction.matches[0].product_id if prediction.is_named else "", prediction.status


def count_facings(
    labels: Iterable[tuple[str, str]], names: Mapping[str, str], assortment: Collection[str] | None = None
) -> list[Count]:
    """The most facings first; then, with 0, the assortment's products that were not seen; then the unnamed boxes."""
    seen = Counter(labels)
    facings = Counter(product for product, _ in seen.elements() if product)
    counts = [Count(product, names.get(product, ""), n, seen[product, "ok"]) for product, n in facings.most_common()]
    counts += [Count(p, names[p], 0) for p in sorted(assortment or ()) if p in names and p not in facings]
    counts += [
        Count("", status, seen["", status])
        for status in dict.fromkeys([*STATUSES, *(s for _, s in seen)])
        if ("", status) in seen
    ]
    return counts or [Count("", "unknown", 0)]
