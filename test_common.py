"""The method's equations, against values worked out by hand. It needs nothing but common.py."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import common
from common import CannotTrain, Dataset, Input, Picture


def dataset_of(*images, crops="", categories=None):
    """Each image is (product, digest), and each crop a product."""
    return Dataset(
        [Picture("", p, digest) for p, digest in images], [Picture("", p, 0) for p in crops], categories or {}
    )


def test_a_products_images_lie_side_by_side():
    data = dataset_of(("b", 1), ("a", 2), ("b", 3), crops="aab")
    assert data.ids == ["b", "a"] and [image.digest for image in data.images] == [1, 3, 2]
    assert data.primary.tolist() == [0, 2] and data.labels.tolist() == [1, 1, 0, 0, 1]


def test_an_epoch_has_the_kept_crops_and_a_packshot_of_each_product_without_any():
    data = dataset_of(("a", 1), ("b", 2), ("c", 3), crops="aab")
    queries = common.epoch_queries(data, np.array([True, True, False]), 0.2, np.random.default_rng(0))
    assert sorted(queries) == [0, 1, 4, 5]


def test_eq1_scores_each_product_by_its_best_image():
    images = torch.tensor([[1, 0], [0.6, 0.8], [0.8, 0.6], [-1, 0]])
    ranking = common.rank_products(torch.tensor([[0.0, 1.0], [1.0, 0.0]]), images, np.array([0, 0, 1, 2]))
    assert ranking.products.tolist() == [[0, 1, 2], [0, 1, 2]]
    assert ranking.images.tolist() == [[1, 2, 3], [0, 2, 3]]
    np.testing.assert_allclose(ranking.scores, [[0.8, 0.6, 0], [1, 0.8, -1]])


@pytest.mark.parametrize("seed", range(8))
def test_eq1_equals_brute_force(seed):
    rng = np.random.default_rng(seed)
    size = [1, 7, 300, 4000][seed % 4]
    owner = np.sort(rng.integers(0, 1 + size // 6, size))
    images, queries = rng.normal(size=(size, 8)), rng.normal(size=(130, 8))
    ranking = common.rank_products(torch.tensor(queries).float(), torch.tensor(images).float(), owner)
    for query, found in zip(queries, ranking.products, strict=True):
        assert found.tolist() == list(dict.fromkeys(owner[np.argsort(-images @ query)].tolist()))[:5]


def test_eq2_squares_the_distances():
    query = torch.tensor([[1.0, 0.0]] * 3)
    positive = torch.tensor([[0.6, 0.8], [0.8, 0.6], [1.0, 0.0]])  # squared distances 0.8, 0.4, 0
    negative = torch.tensor([[0.8, 0.6], [0.8, -0.6], [0.0, 1.0]])  # 0.4, 0.4, 2
    assert common.triplet_loss(query, positive, negative, 0.2).tolist() == pytest.approx([0.6, 0.2, 0])


def test_eq3_frequencies():
    assert common.rank_probabilities(4).tolist() == pytest.approx([0.4, 0.3, 0.2, 0.1])
    drawn = common.similar_product(np.array([[4, 1, 3, 2]]), None, np.zeros(40_000, int), np.random.default_rng(0))
    assert (np.bincount(drawn) / 40_000).tolist() == pytest.approx([0, 0.3, 0.1, 0.2, 0.4], abs=0.01)


def test_eq4_decays_from_the_top():
    head, *blocks = (nn.Linear(1, 1, bias=False) for _ in range(5))
    blocks[0].requires_grad_(False)
    rates = common.learning_rates([head], blocks, base=1e-5, batch=128, decay=0.75)
    assert blocks[0].weight not in rates
    assert [rates[m.weight] for m in (head, *blocks[:0:-1])] == pytest.approx([5e-6, 5e-6, 3.75e-6, 2.8125e-6])


def test_warmup_then_cosine():
    factors = [common.warmup_cosine(step, 8, 0.25) for step in range(8)]
    assert factors == pytest.approx([0.5, 1, 1, 0.9330, 0.75, 0.5, 0.25, 0.0670], abs=1e-4)
    assert common.warmup_cosine(0, 1, 0.1) == 1


def test_n_shrinks_with_the_catalog():
    assert [common.neighbor_count(n, None) for n in (2, 20, 81, 45_243)] == [1, 3, 8, 50]
    assert common.neighbor_count(30, 50) == 29


def test_ps_never_lists_the_product_itself():
    primaries = torch.tensor([[1, 0], [1, 0], [0.6, 0.8], [0, 1]])
    neighbors, scores = common.product_similarity(primaries, 2)
    assert neighbors[:2].tolist() == [[1, 2], [0, 2]]
    assert neighbors[2:, 0].tolist() == [3, 2]
    np.testing.assert_allclose(scores, [[1, 0.6], [1, 0.6], [0.8, 0.6], [0.8, 0]])


def test_is_holds_own_images_only():
    data, images = dataset_of(("a", 1), ("b", 2), ("b", 3)), torch.tensor([[1, 0], [0.6, 0.8], [0, 1]])
    scores = common.image_similarity(torch.tensor([[0.8, 0.6]] * 2), np.array([0, 1]), images, data)
    np.testing.assert_allclose(scores, [[0.8, -np.inf], [0.96, 0.6]], rtol=1e-6)


def test_filter():
    best = np.array([0.9, 0.2, 0.85, 0.7])
    assert common.passes_filter(best, 0.85, 0).tolist() == [True, False, True, False]
    assert common.passes_filter(best, None, 0.25).tolist() == [True, False, True, True]
    assert common.passes_filter(best, None, 0).all()
    with pytest.raises(CannotTrain, match=r"drop 3 of 4 .* 0%: 0.20.* 100%: 0.90"):
        common.passes_filter(best, 0.88, 0)


def test_same_category_is_uniform_and_falls_back_to_the_catalog():
    data = dataset_of(*zip("abcde", range(1, 6), strict=True), categories=dict(a="x", b="x", c="x", d="y"))
    for product, expected in ((1, [0.5, 0, 0.5, 0, 0]), (3, [0.25, 0.25, 0.25, 0, 0.25]), (4, [0.25] * 4 + [0])):
        drawn = common.same_category(data, np.full(8000, product), np.random.default_rng(0))
        assert (np.bincount(drawn, minlength=5) / 8000).tolist() == pytest.approx(expected, abs=0.02)


def test_a_shared_packshot_is_never_a_negative():
    data = dataset_of(("a", 7), ("b", 7), ("c", 8), categories=dict(a="x", b="x", c="y"))
    drawn = common.draw_negatives(common.same_category, data, np.array([0, 1] * 50), np.random.default_rng(0))
    assert set(drawn.flat) == {2}


@pytest.mark.parametrize("seed", range(1, 11))
def test_augmentation_neither_mirrors_nor_changes_hue(seed):
    image = Image.new("RGB", (64, 64), (200, 0, 0))
    image.paste((0, 0, 200), (32, 0, 64, 64))
    item = Input(Picture("x", "a", 1), seed)
    result = common.augmented(image, item)
    row = np.array(result)[result.height // 2]
    assert row[result.width // 4].argmax() == 0 and row[3 * result.width // 4].argmax() == 2
    assert result == common.augmented(image, item) != image == common.augmented(image, item._replace(seed=0))
