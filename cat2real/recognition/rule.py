"""When to answer "unknown": a rule fitted on labelled crops for a target precision."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cat2real.errors import UserError

Case = tuple[float, float, bool]  # an answer's score, its gap to the runner-up, and whether it is right


class Rule(NamedTuple):
    """Accept an answer if score_weight * score + gap_weight * gap >= threshold, and score >= floor."""

    score_weight: float
    gap_weight: float
    threshold: float
    floor: float = -math.inf  # a wide gap alone must not vouch for what resembles no product

    def accepts(self, score: float, gap: float) -> bool:
        return (self.score_weight * score + self.gap_weight * gap >= self.threshold) & (score >= self.floor)


def fewest_crops(precision: float) -> int:
    """With fewer, `fit_rule` cannot support the precision even if every answer is right."""
    return math.ceil(precision / max(1 - precision, 1e-9) - 1e-6)


def fit_rule(
    present: Sequence[Case], missing: Sequence[Case], precision: float, missing_share: float
) -> tuple[Rule, float, float]:
    """The rule that answers the most at `precision`, with its precision and coverage on these crops.

    `present` has the crops as they are. `missing` has them with their true product hidden, which is
    how a product that the catalog lacks looks.
    """
    from sklearn.linear_model import LogisticRegression  # slow to import, and predict does without

    if not any(right for *_, right in present):
        raise UserError("no labelled crop is recognised rightly, so nothing can be calibrated")
    cases = np.array([*present, *missing], dtype=float)
    features, right = cases[:, :2], cases[:, 2] > 0
    is_present = np.arange(len(cases)) < len(present)
    weight = np.where(is_present, 1 - missing_share, missing_share * len(present) / max(1, len(missing)))
    spread = features.std(axis=0) + 1e-12
    direction = 1 / spread
    if weight[~right].sum():
        scaled = (features - features.mean(axis=0)) / spread
        fitted = LogisticRegression().fit(scaled, right, sample_weight=weight).coef_[0].clip(min=0)
        direction *= fitted if fitted.any() else 1  # a higher score or a wider gap never counts against
    confidence = features @ direction
    order = np.argsort(-confidence, kind="stable")
    answered, correct = weight[order].cumsum(), (weight * right)[order].cumsum()
    # The errors seen are a sample: charge their standard deviation too, and one more, so that luck supports nothing.
    supported = correct / (answered + np.sqrt((answered - correct).clip(min=0)) + 1)
    supported[:-1][np.diff(confidence[order]) == 0] = 0  # no threshold falls between equals
    if supported.max() < precision:
        raise UserError(
            f"these {len(present)} crops cannot support a precision of {precision}: the most is "
            f"{supported.max():.3f}. Label more crops, tune the model, or lower --precision"
        )
    last = np.flatnonzero(supported >= precision)[-1]
    threshold, floor = confidence[order[last : last + 2]].mean(), features[order[: last + 1], 0].min() - spread[0] / 2
    rule = Rule(float(direction[0]), float(direction[1]), float(threshold), float(floor))
    return rule, float(correct[last] / answered[last]), float(is_present[order[: last + 1]].sum() / len(present))


def is_outgrown(calibration: dict[str, Any], products: Iterable[str], prototypes: int) -> bool:
    """Whether new products and prototypes amount to over a fifth of the calibrated catalog."""
    added = len(set(products).difference(calibration["products"]))
    return added + abs(prototypes - calibration["prototypes"]) > len(calibration["products"]) / 5
