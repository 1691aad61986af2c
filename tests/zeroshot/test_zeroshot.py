import json
import shutil

import numpy as np
import pytest
import torch
import transformers as tf
from kit import SMALL, TEXT, VISION, WORDS, call, edit_csv, pattern, read_csv, tokenizer, write_csv
from PIL import Image

from cat2real import UserError
from cat2real.zeroshot import methods
from cat2real.zeroshot.folds import Fold
from cat2real.zeroshot.language import TEMPLATES


@pytest.fixture
def run(data, models, tmp_path):
    def run(method, *flags, backbones=("siglip",), data=data):
        names = [models.get(name, name) for name in backbones]
        call(
            "zeroshot",
            method,
            "--data",
            data,
            "--backbone",
            *names,
            "--size",
            32,
            *flags,
            "--json",
            tmp_path / "z.json",
        )
        return json.loads((tmp_path / "z.json").read_text())

    return run


def fold(name, vectors, labels):
    return Fold(name, [None] * len(labels), torch.tensor(vectors, dtype=torch.float), np.array(labels), False)


def test_44_templates():
    assert len(set(TEMPLATES)) == 44 and all("{}" in template for template in TEMPLATES)


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_probabilities_are_the_models_own(run, models, data, tmp_path, family):
    (tmp_path / "t.txt").write_text("a photo of {}\n")
    run("text", "--templates", tmp_path / "t.txt", "--out", tmp_path / "p.csv", backbones=[family])
    ids = tokenizer()(
        [f"a photo of product {p}" for p in range(6)], padding="max_length", max_length=48, return_tensors="pt"
    ).input_ids
    rows = read_csv(tmp_path / "p.csv")
    pixels = (np.stack([Image.open(row["image"]) for row in rows]) / 255 - [0.4, 0.5, 0.6]) / [0.2, 0.3, 0.4]
    output = tf.AutoModel.from_pretrained(models[family])(ids, torch.tensor(pixels).float().permute(0, 3, 1, 2))
    expected = output.logits_per_image.softmax(dim=1).max(dim=1)
    assert [row["product_id"] for row in rows] == [f"p{p}" for p in expected.indices]
    assert [float(row["probability"]) for row in rows] == pytest.approx(expected.values.tolist(), abs=1e-3)


def test_selection_skips_a_misleading_template():
    prompts = torch.tensor([[[0, 1.0], [1, 0]], [[1, 0], [0, 1]]])
    assert methods.select_templates(prompts, fold("train", [[1, 0], [0, 1]], [0, 1])) == [1]


def test_text_rows_and_umap(run, tmp_path):
    rows = run("text", "--umap", tmp_path / "u.png")["rows"]
    assert [row["method"] for row in rows[:2]] == ["one prompt", "44 prompts"] and "selected on train" in rows[2][
        "method"
    ]
    assert Image.open(tmp_path / "u.png").size == (1100, 560)


def test_text_needs_names_and_a_text_encoder(run, data):
    with pytest.raises(UserError, match="no text encoder"):
        run("text", backbones=["dinov2"])
    for name in ("catalog.csv", "queries.csv"):
        edit_csv(data / name, lambda rows: [row | {"product_id": row["product_id"][1:], "name": ""} for row in rows])
    with pytest.raises(UserError, match="names are needed"):
        run("text")


@pytest.mark.parametrize("architecture", ["blip", "blip-2"])
def test_captions_are_written_once_and_can_be_edited(run, tmp_path, architecture):
    torch.manual_seed(0)
    images, folder = tf.BlipImageProcessor(size={"height": 32, "width": 32}), tmp_path / "captioner"
    if architecture == "blip":
        model = tf.BlipForConditionalGeneration(
            tf.BlipConfig(text_config=TEXT | {"sep_token_id": 3}, vision_config=VISION)
        )
        processor = tf.BlipProcessor(images, tokenizer())
    else:
        opt = dict(
            SMALL,
            model_type="opt",
            vocab_size=len(WORDS) + 1,
            ffn_dim=32,
            word_embed_proj_dim=32,
            pad_token_id=0,
            eos_token_id=3,
        )
        qformer = dict(SMALL, intermediate_size=32, vocab_size=8)
        config = tf.Blip2Config(
            vision_config=VISION,
            qformer_config=qformer,
            text_config=opt,
            num_query_tokens=2,
            image_token_index=len(WORDS),
        )
        model, processor = (
            tf.Blip2ForConditionalGeneration(config),
            tf.Blip2Processor(images, tokenizer(), num_query_tokens=2),
        )
    model.generation_config.suppress_tokens = [0, 1, 2, 3, 4, len(WORDS)]  # so that it says something
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    table = tmp_path / "captions.csv"
    run("captions", "--captioner", folder, "--captions", table)
    assert len(read_csv(table)) == 36 and all(set(row["caption"].split()) & set(WORDS) for row in read_csv(table))

    (tmp_path / "t.txt").write_text("{}")
    write_csv(table, [["product_id", "caption"], *([f"p{p}", f"product {p}"] for p in range(6))])
    assert (
        run("captions", "--captions", table)["per_category"]
        == run("text", "--templates", tmp_path / "t.txt")["per_category"]
    )
    edit_csv(table, lambda rows: rows[1:])
    with pytest.raises(UserError, match="no caption for p0"):
        run("captions", "--captions", table)


def test_knn_votes_and_prototypes_average():
    train = fold("train", [[1, 0], [0.8, 0.6], [0.6, 0.8], [-1, 0]], [0, 1, 1, 0])
    test = fold("test", [[1, 0.1]] * 3, [0, 0, 0])
    assert [result.runs[0][1][0].tolist() for result in methods.knn([(train, test)], [1, 3])] == [[0, 1], [1, 0]]
    assert methods.nearest_class(test.vectors, train.vectors[:3], train.labels[:3])[0].tolist() == [0, 1]
    assert methods.nearest_class(test.vectors, train.vectors, train.labels)[0].tolist() == [1, 0]


def test_pca_sees_only_the_reference():
    train, test = fold("train", [[1, 0], [-1, 0]], [0, 1]), fold("test", [[2, 50], [2, -50]], [0, 1])
    (_, test_after), (_, train_after) = methods.two_folds(train, test, 1)
    assert test_after.vectors.abs().flatten().tolist() == pytest.approx([2, 2]) and not train_after.vectors.any()


def test_two_folds_and_leaving_out(run, data, tmp_path):
    pattern(2).save(data / "images/p0-8.png")  # looks like p1
    result = run("knn", "--k", 1, "--pca", 12, backbones=["siglip", "dinov2"])
    assert result["top1"] == pytest.approx(1100 / 12)
    both = result["top1"], result["test_to_train"]
    assert (result["mean"], result["std"]) == pytest.approx((sum(both) / 2, abs(both[0] - both[1]) / 2**0.5))
    (tmp_path / "hidden.txt").write_text("images\\p0-8.png\n")
    cleaned = run("knn", "--k", 1, "--leave-out", tmp_path / "hidden.txt")
    assert (cleaned["top1"], cleaned["queries"]) == (100, 11)


def test_shots(run, capsys):
    one, many = run("prototypes", "--shots", 1, 50, "--seeds", 3)["rows"]
    assert one["runs"] == 6 and one["top1"] < many["top1"] == run("prototypes")["top1"]
    assert "6 of 6 classes have fewer than 50 train photos" in capsys.readouterr().err


def test_a_trained_on_fold_is_never_the_test(run, trained, data):
    assert run("prototypes", backbones=[trained / "enc3.pt", "clip"])["test_to_train"] is None
    edit_csv(
        data / "queries.csv",
        lambda rows: [row | {"split": "test" if row["split"] == "train" else "train"} for row in rows],
    )
    with pytest.raises(UserError, match="cannot be a test"):
        run("prototypes", backbones=[trained / "enc3.pt"])


def test_class_folders_need_no_catalog(run, data, tmp_path):
    for row in read_csv(data / "queries.csv"):
        (folder := tmp_path / "mimex" / row["split"] / f"product_{row['product_id'][1]}").mkdir(
            parents=True, exist_ok=True
        )
        shutil.copy(data / row["image"], folder)
    for method in ("prototypes", "text"):
        assert run(method, data=tmp_path / "mimex")["top1"] == run(method)["top1"]
