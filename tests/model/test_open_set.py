"""The chances that an answer is right, and that a pack is not in the catalog."""

import math

import numpy as np
import pytest

from cat2real.model.open_set import Weights, chances, evidence


def test_the_evidence_by_hand():
    boxes = [(0, 0, 10, 10), (10, 0, 20, 10), (20, 0, 25, 10)]
    vectors = np.array([[1, 0], [0.6, 0.8], [0, 1], [1, 0]])
    products, scores, gaps = np.array([7, 7, 2, 7]), np.array([0.5, 0.8, 0.4, 1]), np.array([0.1, 0, 0.2, 0.5])
    seen = evidence(products, scores, gaps, vectors, [*(("photo", box) for box in boxes), None])
    assert seen[0] == pytest.approx([math.log(0.5), math.log(0.25), 0, 0.4, 1])  # the second crop is a better 7
    assert seen[1:, 2].tolist() == pytest.approx([0, math.log(2), 0])  # the third box is half as large
    assert seen[1:, 3].tolist() == pytest.approx([0, 0, 0.25])


def test_the_chances_by_hand():
    found = chances(np.ones((1, 1)), [], Weights(mistaken=[math.log(0.5)], unlisted=[math.log(6)]), usual_share=0.2)
    assert (found.right[0], found.unlisted[0]) == pytest.approx((1 / 3, 1.5 / 3))  # the odds are 1 : 0.5 : 6 x 1/4


@pytest.mark.parametrize("share", [0.05, 0.3, 0.65, 0.9])
def test_each_photos_share_is_found_from_its_own_boxes(share):
    rng = np.random.default_rng(0)
    is_unlisted = np.concatenate([rng.random(3000) < share, np.zeros(3000, bool)])
    seen = rng.normal(np.where(is_unlisted, 1, -1))[:, None]  # so the log odds are twice this
    weights = Weights(mistaken=[0, -30], unlisted=[2, 0])
    found = chances(np.hstack([seen, np.ones((6000, 1))]), [np.arange(3000), np.arange(3000, 6000)], weights)
    assert found.share[0] == pytest.approx(share, abs=0.03) and found.share[-1] < 0.04


@pytest.mark.parametrize("seed", range(5))
def test_a_better_score_or_a_wider_gap_never_counts_against(seed):
    scores, gaps = np.random.default_rng(seed).uniform(0, [[1], [0.2]], (2, 200))

    def right(scores, gaps):
        return chances(evidence(np.arange(200), scores, gaps, np.eye(200), [None] * 200), []).right

    assert (right(scores * 1.1, gaps * 1.1) >= right(scores, gaps) - 1e-9).all()
    assert (right(scores, gaps + 0.05) >= right(scores, gaps)).all()
