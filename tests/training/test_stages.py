"""Each stage's rule."""

import shutil
from functools import partial

import numpy as np
import torch
from kit import call, make_data, stage1_flags, start, weights
from PIL import Image

import common
import stage1
import stage2
import stage3


def rng():
    return np.random.default_rng(0)


def shows_side(picture):
    return picture.path.endswith(("1.png", "3.png", "5.png", "side.png"))


def drawn(script, ckpt, *flags):
    """The stage's objects, its PS and IS, and an epoch's draw."""
    run = start(int(script.__name__[-1]), "--ckpt", ckpt, *flags)
    measure = partial(common.similarities, run.data, run.trainer.loader.embed, run.recipe)
    similar = common.Similarities(*run.folder.read_similarities(measure))
    kept = common.passes_filter(similar.scores.max(axis=1), run.recipe.threshold, run.recipe.drop_share)
    return run, similar, script.sample(run.data, run.recipe, similar, kept, rng())


def test_stage1_takes_primaries_of_the_same_category(models, data, tmp_path):
    dataset, recipe, *_ = start(1, *stage1_flags(models["dinov2"], data, tmp_path))
    draw = stage1.sample(dataset, recipe, rng())
    assert sorted(q for q in draw.queries if q < 36) == list(range(36))
    assert len(draw.queries) == 45  # a fifth are catalog images
    for q, p, (n,) in zip(*draw, strict=True):
        query, positive, negative = dataset.queries[q], dataset.images[p], dataset.images[n]
        assert positive.path.endswith(f"{query.product}-front.png") and negative.path.endswith("front.png")
        assert negative.product != query.product and int(negative.product[1]) % 2 == int(query.product[1]) % 2


def test_stage2_gives_a_side_crop_the_side_view(trained, tmp_path):
    (data, *_), similar, draw = drawn(stage2, trained / "enc1.pt", "--out", tmp_path, "--drop-share", 0.1)
    assert set(range(30)) - set(draw.queries) == set(similar.scores.max(axis=1).argsort()[:3])
    for q, p, (n,) in zip(*draw, strict=True):
        assert data.images[p].product == data.queries[q].product
        assert shows_side(data.images[p]) == shows_side(data.queries[q])
        assert n in data.primary[similar.neighbors[data.labels[q]]]


def test_stage3_chooses_under_the_current_weights(trained, tmp_path):
    (data, _, trainer, _), _, draw = drawn(stage3, trained / "enc2.pt", "--out", tmp_path)
    choices = []
    for _ in range(2):
        chosen = stage3.nearest_views(data, trainer.step.embed, draw)
        scores = trainer.loader.embed(data.queries) @ trainer.loader.embed(data.images).T
        for q, before, after in zip(draw.queries, np.column_stack(draw[1:]), np.column_stack(chosen[1:]), strict=True):
            assert after.tolist() == [front + int(scores[q, front + 1] > scores[q, front]) for front in before]
        choices.append(chosen.negatives)
        torch.manual_seed(0)
        for parameter in trainer.encoder.trainable().values():
            parameter.data += torch.randn_like(parameter)
    assert (choices[0] != choices[1]).any()


def test_stage3_never_takes_a_shared_image_as_the_negative(trained, data, tmp_path):
    shutil.copy(data / "images/p0-side.png", data / "images/p1-side.png")
    run = start(3, "--ckpt", trained / "enc2.pt", "--data", data, "--out", tmp_path)
    chosen = stage3.nearest_views(
        run.data, run.trainer.loader.embed, common.Draw(np.array([1]), np.array([0]), np.array([[2]]))
    )
    assert (chosen.positives.tolist(), chosen.negatives.tolist()) == ([1], [[2]])


def test_ablation_flags(trained, tmp_path):
    def draw(script, *flags):
        run, _, result = drawn(script, trained / "enc1.pt", "--out", tmp_path, *flags)
        return run.data, result

    assert not (draw(stage2, "--views", "primary")[1].positives % 2).any()
    assert (draw(stage3, "--views", "fixed")[1].positives == draw(stage2)[1].positives).all()
    assert draw(stage2, "--negatives", 4)[1].negatives.shape == (36, 4)
    for rule, parities in (("category", {0}), ("random", {0, 1})):
        data, result = draw(stage3, "--negative-products", rule)
        assert set((data.labels[result.queries] - data.owner[result.negatives[:, 0]]) % 2) == parities
    assert len(set(draw(stage2, "--categories", 1)[0].categories)) == 1


def test_excluded_test_products_have_no_say_in_validation(trained, tmp_path):
    data, *_, folder = start(2, "--ckpt", trained / "enc1.pt", "--out", tmp_path)
    assert "p5" not in {
        picture.product for picture in folder.selection.val + folder.selection.gallery.images + data.queries
    }


def test_a_copy_of_a_training_photo_has_no_say_in_validation(models, data, tmp_path, capsys):
    Image.open(data / "images/p0-0.png").resize((48, 48)).save(data / "images/p0-6.png", "JPEG", quality=90)
    val = start(1, *stage1_flags(models["dinov2"], data, tmp_path)).folder.selection.val
    assert len(val) == 11 and "leaving out 1 validation crops" in capsys.readouterr().err


def test_further_training_on_newer_data(trained, tmp_path):
    call("stage3", "--ckpt", trained / "enc3.pt", "--data", make_data(tmp_path / "new", 8), "--out", tmp_path)
    assert torch.load(tmp_path / "enc3.pt")["products"] == ["p0", "p1", "p2", "p3", "p4", "p6", "p7"]


def test_a_catalog_alone_can_be_trained_on(models, data, tmp_path):
    (data / "queries.csv").unlink()
    call("stage1", *stage1_flags(models["dinov2"], data, tmp_path), "--batch", 512, "--epochs", 1, "--base-rate", 1e-4)
    call("stage2", "--ckpt", tmp_path / "enc1.pt")
    call("stage3", "--ckpt", tmp_path / "enc2.pt")
    assert not torch.equal(
        weights(tmp_path / "enc3.pt")["layernorm.weight"], weights(tmp_path / "enc2.pt")["layernorm.weight"]
    )
