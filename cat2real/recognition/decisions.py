"""From a crop's matches to an answer, and from a photo's answers to its facings."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from cat2real.recognition.gallery import Gallery, Match
from cat2real.recognition.rule import Rule
from cat2real.recognition.siblings import undecided_sizes

STATUSES = ("ok", "guess", "unknown", "ambiguous", "error")
LOOK_AT = 8  # products at least, so that there is a runner-up beyond those that share a packshot


class Prediction(NamedTuple):
    status: str  # one of STATUSES
    matches: list[Match]  # distinct products, the nearest first; none for an error
    gap: float = 0.0  # from the first product's score to the second's
    note: str = ""  # the error's reason, or the products that cannot be told apart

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


def lead(gallery: Gallery, best: Match, matches: list[Match], besides: Collection[str] = ()) -> float:
    """How far `best` is ahead of the first match that is not the same image. It is negative if that one is ahead."""
    others = [m for m in matches if m.product_id not in (best.product_id, *besides) and not gallery.are_twins(best, m)]
    if others:
        return best.score - others[0].score
    return best.score if len(matches) < LOOK_AT else 0.0


def decide(
    gallery: Gallery, matches: list[Match], in_catalog: list[Match], rule: Rule | None, holds: bool, top: int
) -> Prediction:
    """`matches` are within the store's assortment, and `in_catalog` of all products.

    The rule was fitted on the whole catalog, so it judges by that: fewer products must not make an answer look surer.
    A rule that no longer `holds` still rejects, and vouches for nothing.
    """
    best = matches[0]
    twins = [match for match in matches if gallery.are_twins(best, match)]
    sizes = undecided_sizes(gallery, matches[:LOOK_AT])
    reason, alike = ("same packshot", twins) if len(twins) > 1 else ("one of these sizes", [best, *sizes])
    note = f"{reason}: " + "; ".join(f"{m.product_id} {m.name}".strip() for m in alike) if len(alike) > 1 else ""
    gap = lead(gallery, best, in_catalog, {match.product_id for match in sizes})
    if rule and not (gap >= 0 and rule.accepts(best.score, gap)):
        status = "unknown"
    else:
        status = "ambiguous" if note else "ok" if rule and holds else "guess"
    return Prediction(status, matches[:top], 0.0 if note else lead(gallery, best, matches), note)


def label_of(prediction: Prediction) -> tuple[str, str]:
    """Under what a box is counted. One that is not named is never counted under a product."""
    return (prediction.matches[0].product_id, "") if prediction.is_named else ("", prediction.status)


def count_facings(
    labels: Iterable[tuple[str, str]], names: Mapping[str, str], assortment: Collection[str] | None = None
) -> list[Count]:
    """The most facings first; then, with 0, the assortment's products that were not seen; then the unnamed boxes."""
    seen = Counter(labels)
    counts = [Count(product, names.get(product, ""), count) for (product, _), count in seen.most_common() if product]
    counts += [Count(p, names[p], 0) for p in sorted(assortment or ()) if p in names and (p, "") not in seen]
    counts += [Count("", status, seen["", status]) for status in STATUSES if ("", status) in seen]
    return counts or [Count("", "unknown", 0)]
