"""What goes beyond the paper: the softmax, the correction, and prototypes beside packshots."""

import itertools
import json
import math
import shutil

import numpy as np
import pytest
import torch
from kit import call, edit_csv, make_data, pattern, stage1_flags, start, weights
from PIL import Image, ImageDraw
from torch.nn.functional import normalize

import common
from cat2real import Recognizer, UserError
from cat2real.data.images import load_image, pad_to_square
from cat2real.data.images.scenes import store_scene
from cat2real.data.loading import load_data
from cat2real.data.pictures import Picture
from cat2real.model import correction
from cat2real.model.checkpoints import load_checkpoint
from cat2real.model.encoder import Encoder
from cat2real.recognition.gallery import Gallery
from cat2real.recognition.index_file import LABELLED, PACKSHOT, SCENE, Entry
from cat2real.recognition.prototypes import among_packshots
from cat2real.training.losses import softmax_losses, with_all_negatives, with_unlisted


def test_softmax_is_over_the_steps_images_of_other_products():
    a, a_side, b, c = (
        common.Input(Picture(f"{p}{d}", product=p, digest=d)) for p, d in zip("aabc", (1, 2, 3, 2), strict=True)
    )
    query_a, query_b = (common.Input(Picture("q", product=p)) for p in "ab")
    data = common.Dataset([item.picture for item in (a, a_side, b, c)], [], {})
    triplets = with_all_negatives([common.Triplet(query_a, a, (b,)), common.Triplet(query_b, b, (a_side, c))], data)
    assert [t.negatives for t in triplets] == [(b,), (a_side, c, a)]  # c has a's side image
    vectors = torch.tensor([[1, 0], [0, 1], [1, 0], [0.6, 0.8], [0, 1], [0.6, 0.8]])
    row = {item: i for i, item in enumerate((query_a, query_b, a, a_side, b, c))}
    expected = [math.log(1 + math.exp(-2)), math.log(1 + math.exp(-2) + 2 * math.exp(-0.4))]
    assert softmax_losses(triplets, row, vectors, 0.5).tolist() == pytest.approx(expected)


def test_an_unlisted_crop_competes_with_the_query_for_the_positive():
    query, positive, other = (common.Input(Picture(name, product="a")) for name in ("crop", "packshot", "other"))
    near, far = Picture("sibling", product="a"), Picture("stranger", product="b")  # each is nearest to that product
    crop, scene = with_unlisted(
        [common.Triplet(q, positive, (other,)) for q in (query, query._replace(stand_in=True))], [near, far]
    )
    assert [item.picture.path for item in crop.negatives] == ["other", "sibling"] and scene.negatives == (other,)
    vectors = torch.tensor([[1, 0], [0.6, 0.8], [0, 1], [0, 1]])
    (loss,) = softmax_losses([crop], common.number_inputs([crop]), vectors, 1)
    assert loss == pytest.approx(math.log(1 + math.exp(0 - 0.6) + math.exp(0.8 - 0.6)))


def test_correction_by_hand():
    means, bank = torch.tensor([[1.0, 0], [0, 1]]), torch.tensor([[0.0, 1]] * 10 + [[0, -1]])
    fix = correction.Correction(means, torch.tensor([[3.0, 0], [0, 4]]), bank, torch.tensor(0.5))
    assert fix(torch.tensor([[2.0, 1]]), catalog=False)[0].tolist() == pytest.approx([0.6, 0.8])
    assert fix(torch.tensor([[1.0, 2]]), catalog=True)[0].tolist() == pytest.approx([0.6 * 0.6, 0.8 * 0.6])


def test_fitting_shrinks_what_varies_within_a_product():
    crops = torch.tensor([[1.0, 1], [-1, 1], [1, 5], [-1, 5]])  # variances within products: 4/3 and 0
    fix = correction.fit_correction(crops, np.array([3, 3, 7, 7]), torch.tensor([[2.0, 0], [4, 0]]), 0.4)
    assert fix.means.tolist() == [[0, 3], [3, 0]]
    assert fix.whitening.norm(dim=1).tolist() == pytest.approx([(4 / 3 + 10 / 3) ** -0.5, (10 / 3) ** -0.5])


def test_bank_takes_a_few_crops_of_many_products():
    labels = np.repeat([0, 1, 2], [500, 10, 10])
    assert np.bincount(labels[correction.draw_bank(labels, 30)]).tolist() == [10, 10, 10]


@pytest.mark.parametrize("seed", range(10))
def test_a_scene_has_the_product_in_the_middle_and_no_white_around_it(seed):
    packshot = Image.new("RGB", (64, 64), "white")
    ImageDraw.Draw(packshot).ellipse((0, 0, 63, 63), (220, 0, 0))
    scene = np.array(store_scene(packshot, np.random.default_rng(seed))).astype(int)
    red, green, _ = scene[len(scene) // 2, scene.shape[1] // 2]
    assert red > green + 50 and scene.min(axis=2).max() < 210


def test_best_preset_end_to_end(models, tmp_path):
    data = make_data(tmp_path / "data", 12, ["train"] * 10 + ["test"] * 2)
    call(
        "stage1",
        *stage1_flags(models["siglip"], data, tmp_path),
        "--preset",
        "best",
        "--base-rate",
        1e-3,
        "--least-queries",
        0,
    )
    call("stage2", "--ckpt", tmp_path / "enc1.pt")
    call("stage3", "--ckpt", tmp_path / "enc2.pt")
    before, after = weights(tmp_path / "enc1.pt"), weights(tmp_path / "enc3.pt")
    moved = {name.rpartition("head.")[2] for name in before if not torch.equal(before[name], after[name])}
    assert moved == {"probe", "attention.in_proj_weight", "attention.in_proj_bias"}
    encoder = load_checkpoint(tmp_path / "enc3.pt")[0]
    assert Encoder(encoder.backbone, encoder.pooling).fingerprint() != encoder.fingerprint()

    call("evaluate", "--ckpt", tmp_path / "enc3.pt", "--json", tmp_path / "e.json")
    assert json.loads((tmp_path / "e.json").read_text())["top1"] == 100
    call("recognize", "index", "--ckpt", tmp_path / "enc3.pt", "--data", data, "--index", tmp_path / "index")
    recognizer = Recognizer(tmp_path / "index")
    assert recognizer.gallery.vectors.norm(dim=1).max() < 0.99  # the catalog's side of the correction
    from_file = recognizer.predict([data / "images/p3-front.png"])[0].matches[0]
    assert recognizer.predict([pattern(6)])[0].matches[0][:3] == ("p3", "product 3", pytest.approx(from_file.score))
    call("stage2", "--ckpt", tmp_path / "enc3.pt", "--out", tmp_path / "further")
    assert "correction" not in torch.load(tmp_path / "further/enc2.pt")

    paper = ["--ckpt", tmp_path / "enc3.pt", "--out", tmp_path / "paper", "--preset", "paper", "--threshold", 0]
    with pytest.raises(
        UserError, match="is for --backbone facebook/dinov3.* --size 384.* passing --backbone .* --size 32"
    ):
        call("stage2", *paper)
    call("stage2", *paper, "--backbone", models["siglip"], "--size", 32)
    saved = torch.load(tmp_path / "paper/enc2.pt")
    expected = dict(loss="triplet", head="whole", train_blocks=None, copies=0, catalog_queries="augmented")
    assert "words" not in saved and saved["settings"].items() >= expected.items()


def test_with_no_crops_best_has_no_words_heads_and_is_corrected_by_scenes(models, tmp_path):
    data = make_data(tmp_path / "data", 25, ["test"])
    call("stage1", *stage1_flags(models["siglip"], data, tmp_path), "--preset", "best", "--epochs", 1, "--batch", 512)
    call("stage3", "--ckpt", tmp_path / "enc1.pt")
    encoder, record = load_checkpoint(tmp_path / "enc3.pt")
    assert not encoder.pooling.state_dict() and record["settings"]["head"] == "attention"
    scenes = [
        pad_to_square(common.augmented(load_image(picture, 32), common.Input(picture, seed), store_scene), 32)
        for picture in load_data(data).catalog.images[::2]
        for seed in (1, 2, 3, 4)
    ]
    torch.testing.assert_close(
        encoder.finish.means[0], encoder.unfinished(torch.from_numpy(np.stack(scenes))).mean(dim=0)
    )


@pytest.mark.parametrize("crops", [0, 9], ids=["scenes", "crops"])
def test_a_file_that_goes_bad_stays_out_of_the_correction(models, tmp_path, capsys, crops):
    data = make_data(tmp_path / "data", 12, ["train"] * crops + ["test"])
    dataset, _, trainer, _ = start(1, *stage1_flags(models["siglip"], data, tmp_path), "--cache-gb", 0)
    bad = [data / "images/p0-front.png", data / "images/p1-0.png"]
    for path in bad:
        path.write_bytes(b"")
    corrected = trainer.corrected_encoder(np.ones(len(dataset.crops), bool))
    assert capsys.readouterr().err.count("p0-front.png: the file is empty") == 1
    assert len(corrected.finish.bank) == (12 * 9 - 1 if crops else 11 * 4)
    good = [i for i in dataset.images if i.path != str(bad[0]) and (crops or i.product != "p0")]
    torch.testing.assert_close(corrected.finish.means[1], trainer.loader.embed(good).mean(dim=0))

    shutil.rmtree(data / "images")
    with pytest.raises(UserError, match="can no longer be read"):
        trainer.corrected_encoder(np.ones(len(dataset.crops), bool))


def test_prototypes_do_not_take_the_crops_of_products_without_photos():
    packshots, store = torch.eye(5)[:4], 2 * torch.eye(5)[4]
    photos = normalize(packshots + store)
    assert photos[3] @ photos[0] > photos[3] @ packshots[3]  # a plain prototype would win
    moved = among_packshots(photos[:3], np.arange(3), packshots, np.arange(4))
    assert (photos @ torch.cat([packshots, moved]).T).argmax(dim=1).tolist() == [4, 5, 6, 3]


def test_index_keeps_prototypes_until_told_otherwise(trained, data, tmp_path, capsys):
    edit_csv(data / "queries.csv", lambda rows: [row for row in rows if row["product_id"] in ("p1", "p4")])
    for i in range(3):
        pattern(70, 5, i).save(data / f"images/p4-{i}.png")  # packaging that the catalog does not show
    flags, scores = ["--ckpt", trained / "enc3.pt", "--data", data, "--index", tmp_path / "index"], []
    for photos in ([], ["--photos", 3], [], ["--photos", 0]):
        call("recognize", "index", *flags, *photos)
        matches = Recognizer(tmp_path / "index").predict([pattern(70)], top=6)[0].matches
        scores.append(next(match.score for match in matches if match.product_id == "p4"))
    assert scores[0] == scores[3] < scores[1] == scores[2]
    assert [line for line in capsys.readouterr().out.splitlines() if "embedded" in line] == [
        f"embedded: {n}" for n in (12, 12, 0, 0)
    ]


def test_a_few_crops_join_the_scenes_and_do_not_shorten_the_epoch(models, tmp_path):
    data = make_data(tmp_path / "data", 12, ["train"])
    call("stage1", *stage1_flags(models["siglip"], data, tmp_path), "--preset", "best", "--epochs", 1, "--batch", 512)
    call("stage3", "--ckpt", tmp_path / "enc1.pt")
    encoder, record = load_checkpoint(tmp_path / "enc3.pt")
    assert record["log"][-1]["step"] == 1024 / 512 and record["settings"]["head"] == "attention"
    assert len(encoder.finish.bank) == 12 + 4 * 12 and encoder.finish.trained is None


def test_the_stores_look_is_removed_and_what_varies_in_it_is_shrunk():
    packshots, (look, light) = torch.eye(7)[:5], torch.eye(7)[5:]
    fix = correction.fit_store_look(torch.stack([3 * look + light, 3 * look - light]), packshots, 5)
    torch.testing.assert_close(fix(packshots + 2 * look, catalog=False), fix(packshots, catalog=True))
    # The light's variance is 2, and the mean one 2/7. So it is shrunk by the root of (2 + 3/7) / (3/7).
    assert (light @ fix.whitening).norm() / (packshots[0] @ fix.whitening).norm() == pytest.approx((3 / 17) ** 0.5)


def test_a_products_own_photos_do_not_shrink_what_sets_it_apart():
    rows = [(f"p{p}", PACKSHOT) for p in range(12)] + [("p0", LABELLED)] * 2 + [("p1", LABELLED)] * 2 + [("p2", SCENE)]
    axes, look = torch.eye(16), 3 * torch.eye(16)[15]
    photos = [axes[p] + look + axes[12 + p] + light * axes[14] for p in (0, 1) for light in (-1, 1)]
    vectors = torch.stack([*axes[:12], *photos, axes[2] + look + (axes[12] + axes[13]) / 2]).numpy()
    entries = [Entry(product, "", "", "", kind, "", "") for product, kind in rows]
    whitening = Gallery(entries, vectors, dict(root="", corrected=False, frozen=True), "cpu").finish.whitening
    plain, own, light = (float((way @ whitening).norm()) for way in (axes[0] - axes[1], axes[12] - axes[13], axes[14]))
    assert own == pytest.approx(plain, rel=1e-4) and light < plain / 3


def test_every_labelled_photo_gets_its_answer_and_other_products_lose_nothing(models, tmp_path):
    data = make_data(tmp_path / "data", 12, ["train"] * 7 + ["test"])
    edit_csv(
        data / "queries.csv", lambda rows: [r for r in rows if r["split"] == "test" or int(r["product_id"][1:]) < 4]
    )
    for p, i in itertools.product(range(4), range(7)):  # each is a packaging that the catalog does not show
        pattern(100 + 7 * p + i).save(data / f"images/p{p}-{i}.png")
    flags = ["--backbone", models["dinov2"], "--size", 32, "--data", data, "--index", tmp_path / "index"]
    call("recognize", "index", *flags, "--photos", 5)
    recognizer, others = Recognizer(tmp_path / "index"), [data / f"images/p{p}-7.png" for p in range(12)]
    for crops in ([pattern(100 + i) for i in range(28)], [pattern(100 + i, 3) for i in range(28)]):
        assert [p.matches[0].product_id for p in recognizer.predict(crops)] == [f"p{i // 7}" for i in range(28)]
    found = recognizer.predict(others)
    assert [prediction.matches[0].product_id for prediction in found[4:]] == [f"p{p}" for p in range(4, 12)]
    best = found[9].matches[0]
    assert recognizer.embed(others[9])[0] @ recognizer.gallery.vectors[best.row].numpy() == pytest.approx(best.score)


def test_a_trained_packshot_moves_towards_its_crops_and_a_new_one_stays():
    crops, packshots = torch.tensor([[0.0, 0.6, 0.8], [0, -0.6, 0.8]]), torch.eye(3)[:2]
    fix = correction.Correction(torch.zeros(2, 3), torch.eye(3), crops, torch.tensor(0.0))
    correction.pull_towards_crops(fix, np.array([7, 7]), packshots[:1], np.array([7]), 0.75)
    assert fix(packshots, catalog=True).flatten().tolist() == pytest.approx([0.7, 0, 0.525, 0, 1, 0])  # 7/8 as long
    assert torch.equal(fix(packshots, catalog=False), packshots)
    rounded = normalize(torch.tensor([[1, 0.1, 0]]))  # as another arithmetic may give it
    assert float(fix(rounded, catalog=True).norm()) == pytest.approx(7 / 8)


@pytest.mark.parametrize("labelled, trained", [(11, 11), (10, 40)], ids=["more", "a quarter"])
def test_where_many_products_have_labels_the_rest_are_no_negatives(models, tmp_path, labelled, trained):
    data = make_data(tmp_path / "data", 40, ["train"] * 11)
    edit_csv(data / "queries.csv", lambda rows: [row for row in rows if int(row["product_id"][1:]) < labelled])
    flags = ["--preset", "best", "--epochs", 1, "--least-queries", 0]
    call("stage1", *stage1_flags(models["siglip"], data, tmp_path), *flags)
    call("stage3", "--ckpt", tmp_path / "enc1.pt")
    encoder, record = load_checkpoint(tmp_path / "enc3.pt")
    assert len(record["products"]) == trained and len(encoder.finish.trained) == 2 * labelled
    assert encoder.finish.pulls.norm(dim=1).tolist() == pytest.approx([0.3] * 2 * labelled)
