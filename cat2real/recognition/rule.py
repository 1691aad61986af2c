"""When to answer "ok": a rule fitted on labelled crops for a target precision."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cat2real.errors import UserError

PRECISION, MISSING_SHARE = 0.95, 0.2  # the default; and the least share of unlisted packs that is assumed
SHARES = 0.35, 0.5, 0.65, 0.8, 0.95  # for a photo with up to so many, there is a stricter rule
CAUTION = 1.64  # standard errors, which chance exceeds one time in twenty
STRANGERS = 30  # so many crops of products that are really missing count as much as all the simulated ones


class Case(NamedTuple):
    """An answer for a labelled crop."""

    score: float
    gap: float  # to the runner-up
    is_right: bool
    group: int  # crops of one product fail together


class Rule(NamedTuple):
    """Accept an answer if score_weight * score + gap_weight * gap >= threshold, and score >= floor."""

    score_weight: float
    gap_weight: float
    threshold: float
    floor: float = -math.inf  # a wide gap alone must not vouch for what resembles no product

    def accepts(self, score: float, gap: float) -> bool:
        return (self.score_weight * score + self.gap_weight * gap >= self.threshold) & (score >= self.floor)


class Promise(NamedTuple):
    """The rule for the calibrated `share` of unlisted packs, and those for larger shares. None accepts nothing."""

    rule: Rule
    share: float
    stricter: Sequence[tuple[float, Rule | None]] = ()

    def accepts(self, score: float, gap: float, share: float) -> bool:
        """`share` is that of the crop's own photo."""
        rules: list[Rule | None] = [self.rule]
        if share > self.share + 0.05 and self.stricter:
            rules.append(next((rule for most, rule in self.stricter if share <= most + 0.05), None))
        return all(rule and rule.accepts(score, gap) for rule in rules)


def fewest_crops(precision: float) -> int:
    """With fewer, `fit_rule` cannot support the precision even if every answer is right."""
    return math.ceil(precision / max(1 - precision, 1e-9) - 1e-6)


def fit_rule(
    present: Sequence[Case], hidden: Sequence[Case], strangers: Sequence[Case], precision: float, missing_share: float
) -> tuple[Rule, float, float]:
    """The rule that answers the most at `precision`, with its precision and coverage on these crops.

    `present` has the crops as they are. `hidden` has them with their true product hidden, which is
    roughly how a product that the catalog lacks looks. `strangers` do show such products, and are harder to reject.
    """
    from sklearn.linear_model import LogisticRegression  # slow to import, and predict does without

    if not any(case.is_right for case in present):
        raise UserError("no labelled crop is recognised rightly, so nothing can be calibrated")
    cases = np.array([*present, *hidden, *strangers], dtype=float)
    features, right = cases[:, :2], cases[:, 2] > 0
    is_present = np.arange(len(cases)) < len(present)
    weight = weights_of(len(present), len(hidden), len(strangers), missing_share)
    spread = features.std(axis=0) + 1e-12
    direction = 1 / spread
    if weight[~right].sum():
        scaled = (features - features.mean(axis=0)) / spread
        fitted = LogisticRegression().fit(scaled, right, sample_weight=weight).coef_[0].clip(min=0)
        direction *= fitted if fitted.any() else 1  # a higher score or a wider gap never counts against
    confidence = features @ direction
    order = np.argsort(-confidence, kind="stable")
    answered, correct = weight[order].cumsum(), (weight * right)[order].cumsum()
    # The errors seen are a sample, so charge for their spread too. A missing product that looks like an indexed one
    # passes with all its crops, and the sample may hold none such: allow for one.
    one_more = weight[len(present) + len(hidden) :].sum() / max(1, len({case.group for case in strangers}))
    doubt = np.hypot(standard_errors((weight * ~right)[order], cases[order, 3]), one_more)
    supported = correct / (answered + CAUTION * doubt)
    supported = np.minimum(supported, answered / (answered + 1))  # a few right answers can be luck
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


def weights_of(present: int, hidden: int, strangers: int, missing_share: float) -> np.ndarray:
    """How many times each case counts, given how many there are of each kind."""
    real, counts = strangers / (strangers + STRANGERS), [present, hidden, strangers]
    shares = np.array([1 - missing_share, missing_share * (1 - real), missing_share * real])
    return np.repeat(shares * present / np.maximum(counts, 1), counts)


def standard_errors(errors: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Of the running sum of `errors`, if it is the groups that are drawn at random."""
    sums, growth = defaultdict[float, float](float), []
    for error, group in zip(errors, groups, strict=True):
        growth.append((sums[group] + error) ** 2 - sums[group] ** 2)
        sums[group] += error
    return np.sqrt(np.cumsum(growth))


def is_outgrown(calibration: dict[str, Any], now: dict[str, Any]) -> bool:
    """Whether new products and prototypes amount to over a fifth of the calibrated catalog.

    Or whether the store's look, which moves every score, now rests on half as many images more or less.
    """
    added = len(set(now["products"]).difference(calibration["products"]))
    has_grown = added + abs(now["prototypes"] - calibration["prototypes"]) > len(calibration["products"]) / 5
    return has_grown or abs(now["look"] - calibration["look"]) > calibration["look"] / 2
