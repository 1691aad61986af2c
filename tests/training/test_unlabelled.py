"""Learning from crops with no labels, and from products with no crops."""

import json
import shutil

import numpy as np
import pytest
import torch
from kit import call, edit_csv, make_data, pattern, shelf_of, stage1_flags, start
from torch.nn.functional import normalize

import stage1
from cat2real import UserError
from cat2real.data.pictures import Picture
from cat2real.model.checkpoints import read_record
from cat2real.model.embedding import Embedder
from cat2real.training import selection
from cat2real.training.mining import hardest
from cat2real.training.pseudo_labels import pseudo_labels


def store(seed, products=40, each=15):
    """Crops share a look that packshots lack, and vary most in a few directions."""
    torch.manual_seed(seed)
    packshots, labels = normalize(torch.randn(products, 64)), np.arange(products).repeat(each)
    noise = 0.12 * torch.randn(len(labels), 64) + torch.randn(len(labels), 3) @ (0.05 * torch.randn(3, 64))
    return (
        normalize(packshots[labels] + 0.15 * torch.randn(products, 64)[labels] + noise + torch.randn(64) / 3),
        labels,
        packshots,
    )


@pytest.mark.parametrize("seed", range(4))
def test_guesses_are_far_better_than_single_answers(seed):
    crops, labels, packshots = store(seed)
    guessed = pseudo_labels(crops, np.full(len(labels), -1), packshots, np.arange(40))
    named = guessed >= 0
    assert np.mean((crops @ packshots.T).argmax(dim=1).numpy() == labels) < 0.8
    assert named.mean() > 0.5 and np.mean(guessed[named] == labels[named]) > 0.95


@pytest.mark.parametrize("seed", range(4))
def test_strangers_and_absent_products_do_not_spoil_the_rest(seed):
    crops, labels, packshots = store(seed)
    catalog = torch.cat([packshots[:25], normalize(torch.randn(100, 64))])  # 15 are missing, and 100 are never seen
    guessed = pseudo_labels(crops, np.full(len(labels), -1), catalog, np.arange(125))
    named = (guessed >= 0) & (labels < 25)
    assert np.mean(guessed[named] == labels[named]) > 0.85 and named.sum() > 0.5 * 25 * 15


def test_given_labels_stay():
    crops, labels, packshots = store(0)
    known = np.where(np.arange(len(labels)) == 3, 39, -1)
    assert pseudo_labels(crops, known, packshots, np.arange(40))[3] == 39


def unlabelled_store(tmp_path):
    data = make_data(tmp_path / "data", 12, ["test"] * 2)
    (tmp_path / "crops").mkdir()
    for i in range(13 * 14):  # the thirteenth product is not in the catalog
        pattern(2 * (i % 13), 12, 10**6 + i).save(tmp_path / f"crops/{i}.png")
    return data


def test_the_stages_learn_from_unlabelled_crops(models, tmp_path, capsys):
    flags = [*stage1_flags(models["siglip"], unlabelled_store(tmp_path), tmp_path), "--preset", "best", "--epochs", 1]
    flags += ["--least-queries", 0, "--base-rate", 1e-3, "--unlabelled", tmp_path / "crops"]
    call("stage1", *flags)
    guessed = [
        (int(path.rpartition("/")[2][:-4]) % 13, p)
        for path, _, p in read_record(tmp_path / "enc1.pt")["unlabelled"]
        if p
    ]
    assert len(guessed) > 100 and all(product == f"p{true}" for true, product in guessed if true < 12)
    call("stage1", *flags)
    call("stage2", "--ckpt", tmp_path / "enc1.pt")
    call("stage3", "--ckpt", tmp_path / "enc2.pt")
    messages = capsys.readouterr().err
    assert "already this run's result" in messages and messages.count("of 182 unlabelled crops are confidently") == 4
    call("evaluate", "--ckpt", tmp_path / "enc3.pt", "--json", tmp_path / "e.json")
    assert json.loads((tmp_path / "e.json").read_text())["top1"] > 95 and "words" in read_record(tmp_path / "enc3.pt")


def test_a_product_that_has_labels_takes_no_pseudo_labels(models, tmp_path):
    data = unlabelled_store(tmp_path)
    edit_csv(data / "queries.csv", lambda rows: [row | {"split": "train"} for row in rows[:8]])  # p0 to p3
    run = start(1, *stage1_flags(models["siglip"], data, tmp_path), "--unlabelled", tmp_path / "crops")
    named = {product for *_, product in run.folder.record["unlabelled"]}
    assert "p5" in named and named.isdisjoint(["p0", "p1", "p2", "p3"])


def test_a_found_box_that_has_a_label_is_not_unlabelled():
    found = [Picture("a", box, digest=1) for box in ((1, 0, 11, 10), (6, 0, 16, 10))] + [
        Picture("b", (0, 0, 10, 10), digest=2)
    ]
    assert selection.without_labelled(found, [Picture("a", (0, 0, 10, 10), "p", digest=1)]) == found[1:]


def test_shelves_need_a_detector(models, data, detector, tmp_path):
    (tmp_path / "shelves").mkdir()
    for i in range(4):
        shelf_of(range(i, i + 9))[0].save(tmp_path / f"shelves/{i}.png")
    flags = [*stage1_flags(models["dinov2"], data, tmp_path), "--unlabelled", tmp_path / "shelves"]
    with pytest.raises(UserError, match="has 4: for shelves, give --detector"):
        start(1, *flags)
    torch.save(torch.load(detector) | {"confidence": 0.01}, tmp_path / "eager.pt")
    found = start(1, *flags, "--detector", tmp_path / "eager.pt").folder.record["unlabelled"]
    assert found and all(box and "shelves" in path for path, box, _ in found)


def test_the_hardest_packshots_are_those_that_crops_come_near():
    assert hardest(torch.eye(30)[[4, 4, 17, 9]], torch.eye(30), 3).tolist() == [4, 9, 17]


def large_store(tmp_path, products):
    """Only p0 to p3 have crops. p20 has nearly the packshot of p1."""
    data = make_data(tmp_path / f"data{products}", products, ["train"] * 4)
    edit_csv(data / "queries.csv", lambda rows: rows[:16])
    pattern(2, 3).save(data / "images/p20-front.png")
    return data


def test_training_takes_the_hardest_rivals_and_later_stages_keep_them(models, tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "STAND_INS", 4)
    flags = [*stage1_flags(models["siglip"], large_store(tmp_path, 40), tmp_path), "--preset", "best", "--rivals", 5]
    data, recipe, *_ = start(1, *flags)
    assert len(data.ids) == 9 and "p20" in data.ids and len(data.images) == 4 * 2 + 5
    queries = stage1.sample(data, recipe, np.random.default_rng(0)).queries
    assert len(queries) == 1024 and len(set(queries)) == 16 + 4
    call("stage1", *flags, "--least-queries", 0)
    assert start(2, "--ckpt", tmp_path / "enc1.pt").data.ids == data.ids


def test_a_catalog_beyond_the_cache_costs_one_pass(models, tmp_path, monkeypatch):
    computed, compute, counts = [], Embedder.compute, []
    monkeypatch.setattr(Embedder, "compute", lambda self, items: computed.extend(items) or compute(self, items))
    monkeypatch.setattr("cat2real.training.setup.FIRST_LOOK", 8)
    for products in (60, 120):
        monkeypatch.setenv("CAT2REAL_CACHE", str(tmp_path / f"cache{products}"))
        flags = ["--preset", "best", "--rivals", 5, "--least-queries", 0, "--cache-gb", 90 * 16 * 32 * 4 / 1e9]
        call(
            "stage1", *stage1_flags(models["siglip"], large_store(tmp_path, products), tmp_path), *flags, "--overwrite"
        )
        for stage in (2, 3):
            call(f"stage{stage}", "--ckpt", tmp_path / f"enc{stage - 1}.pt", *flags[-2:], "--overwrite")
        counts.append(len(computed))
        computed.clear()
    assert counts[1] - counts[0] == pytest.approx(2 * 60, abs=10)  # each further image, once


def test_the_budget_takes_a_few_crops_of_every_product(models, tmp_path):
    data = make_data(tmp_path / "data", 8, ["train"] * 20)
    shutil.copy(data / "queries.csv", tmp_path)
    run = start(1, *stage1_flags(models["siglip"], data, tmp_path / "out"), "--most-images", 100)
    assert sorted(np.bincount(run.data.labels[: len(run.data.crops)])) == [10] * 7 + [14]
