"""Each stage's rule, and the loop around it."""

import json
import re
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from kit import FAMILIES, ROOT, call, command, edit_csv, make_data, read_csv, shell, stage1_flags, weights

import stage1
import stage2
import stage3
import training
from cli import UserError
from common import Draw
from encoder import load_backbone
from fast import fast_step
from runs import Run
from settings import resolve, stage_parser
from similarities import read_similarities
from steps import make_triplets, plain_step


def start(stage, *flags):
    return Run(stage, stage_parser(stage, "").parse_args([str(flag) for flag in flags]))


def rng():
    return np.random.default_rng(0)


def shows_side(picture):
    return picture.path.endswith(("1.png", "3.png", "5.png", "side.png"))


def without_val(data):
    edit_csv(data / "queries.csv", lambda rows: [row for row in rows if row["split"] != "val"])


def test_stage1_takes_primaries_of_the_same_category(models, data, tmp_path):
    run = start(1, *stage1_flags(models["dinov2"], data, tmp_path))
    draw = stage1.sample(run, rng())
    assert sorted(q for q in draw.queries if q < 36) == list(range(36))
    assert len(draw.queries) == 45  # a fifth are catalog images
    for q, p, (n,) in zip(*draw, strict=True):
        query, positive, negative = run.queries[q], run.catalog.images[p], run.catalog.images[n]
        assert positive.path.endswith(f"{query.product}-front.png") and negative.path.endswith("front.png")
        assert negative.product != query.product and int(negative.product[1]) % 2 == int(query.product[1]) % 2


def test_stage2_gives_a_side_crop_the_side_view(trained, tmp_path):
    run = start(2, "--ckpt", trained / "enc1.pt", "--out", tmp_path, "--drop-share", 0.1)
    similar = read_similarities(run)
    run.filter_crops(similar.scores.max(axis=1))
    draw = stage2.sample(run, similar, rng())
    assert set(range(30)) - set(draw.queries) == set(similar.scores.max(axis=1).argsort()[:3])
    for q, p, (n,) in zip(*draw, strict=True):
        assert run.catalog.images[p].product == run.queries[q].product
        assert shows_side(run.catalog.images[p]) == shows_side(run.queries[q])
        assert n in run.catalog.primary[similar.neighbors[run.labels[q]]]


def test_stage3_chooses_under_the_current_weights(trained, tmp_path):
    run = start(3, "--ckpt", trained / "enc2.pt", "--out", tmp_path)
    draw, choices = stage3.sample(run, read_similarities(run), rng()), []
    for _ in range(2):
        chosen = stage3.nearest_views(run, draw)
        scores = run.embedder.embed(run.queries) @ run.embedder.embed(run.catalog.images).T
        for q, before, after in zip(draw.queries, np.column_stack(draw[1:]), np.column_stack(chosen[1:]), strict=True):
            assert after.tolist() == [front + int(scores[q, front + 1] > scores[q, front]) for front in before]
        choices.append(chosen.negatives)
        torch.manual_seed(0)
        for parameter in run.encoder.trainable().values():
            parameter.data += torch.randn_like(parameter)
    assert (choices[0] != choices[1]).any()


def test_stage3_never_takes_a_shared_image_as_the_negative(trained, data, tmp_path):
    shutil.copy(data / "images/p0-side.png", data / "images/p1-side.png")
    run = start(3, "--ckpt", trained / "enc2.pt", "--data", data, "--out", tmp_path)
    chosen = stage3.nearest_views(run, Draw(np.array([1]), np.array([0]), np.array([[2]])))
    assert (chosen.positives.tolist(), chosen.negatives.tolist()) == ([1], [[2]])


def test_ablation_flags(trained, tmp_path):
    def draw(script, *flags):
        run = start(2, "--ckpt", trained / "enc1.pt", "--out", tmp_path, *flags)
        return run, script.sample(run, read_similarities(run), rng())

    assert not (draw(stage2, "--views", "primary")[1].positives % 2).any()
    assert (draw(stage3, "--views", "fixed")[1].positives == draw(stage2)[1].positives).all()
    assert draw(stage2, "--negatives", 4)[1].negatives.shape == (38, 4)
    for rule, parities in (("category", {0}), ("random", {0, 1})):
        run, drawn = draw(stage3, "--negative-products", rule)
        assert set((run.labels[drawn.queries] - run.catalog.owner[drawn.negatives[:, 0]]) % 2) == parities
    assert (
        len(
            set(
                map(
                    draw(stage2, "--categories", 1)[0].catalog.categories.get,
                    draw(stage2, "--categories", 1)[0].catalog.ids,
                )
            )
        )
        == 1
    )


def test_paper_preset():
    s = resolve(stage_parser(1, "").parse_args(["--preset", "paper", "--epochs", "7"]), {})
    assert (s.size, s.step_size, s.base_rate, s.layer_decay, s.clip) == (384, 128, 1e-5, 0.75, 1)
    assert (s.neighbors, s.threshold, s.epochs, s.train_blocks) == (50, 0.85, 7, None)


@pytest.mark.parametrize("family", FAMILIES)
def test_rate_of_every_parameter_and_frozen_weights_unchanged(models, data, tmp_path, family):
    without_val(data)
    flags = [*stage1_flags(models[family], data, tmp_path), "--accumulate", 2, "--epochs", 1, "--margin", 2]
    run = start(1, *flags)
    rates = {id(group["params"][0]): group["peak"] for group in training.make_optimizer(run).param_groups}
    call("stage1", *flags)
    after = start(2, "--ckpt", tmp_path / "enc1.pt").encoder.model.state_dict()
    for name, before in run.encoder.model.named_parameters():
        block = re.search(r"layers?\.(\d)", name)
        lower = "embeddings" in name or "pre_layrnorm" in name
        expected = [0, 0, 0.75, 1][int(block[1])] if block else 0 if lower else 1
        assert rates.get(id(before), 0) == pytest.approx(expected * 0.01 * 16 / 256), name
        if not expected or name.endswith("weight"):
            assert torch.equal(before, after[name]) == (not expected), name


@pytest.mark.parametrize(
    "extra",
    [
        ["--margin", 0.05],
        ["--negatives", 3, "--margin", 0.01],
        ["--train-blocks", 0],
        ["--head", "attention+middle", "--margin", 0.01],
        ["--loss", "softmax", "--temperature", 0.5],
    ],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_fast_step_has_the_plain_steps_gradient(models, data, tmp_path, family, extra):
    run = start(1, *stage1_flags(models[family], data, tmp_path), *extra)
    draw = stage1.sample(run, rng())
    triplets = make_triplets(run, draw._replace(negatives=(draw.negatives + np.arange(run.settings.negatives)) % 12), 0)
    results = []
    for step in (plain_step, fast_step):
        run.encoder.zero_grad()
        run.embedder.embed_for_step(run.catalog.images[:6] + run.crops[:18])  # as stage 3 does
        totals = step(run.embedder, triplets, run.settings)
        results.append([totals, *(p.grad for p in run.encoder.trainable().values())])
    assert 0 < totals[2] < totals[0] or "softmax" in extra  # some triplets are active, and some are not
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("family, head", [*((family, "whole") for family in FAMILIES), ("siglip", "attention+middle")])
def test_mixed_precision_trains_float32_weights(models, data, tmp_path, monkeypatch, family, head):
    """The casts of the CUDA path, on the CPU."""
    without_val(data)
    monkeypatch.setattr("fast.NOTES_BYTES", 0)
    monkeypatch.setattr("encoder.Encoder.mixed_precision", lambda _: torch.autocast("cpu", torch.bfloat16))
    call("stage1", *stage1_flags(models[family], data, tmp_path), "--epochs", 1, "--cache-gb", 0, "--head", head)
    call("stage3", "--ckpt", tmp_path / "enc1.pt", "--cache-gb", 0)
    before, after = weights(tmp_path / "enc1.pt"), weights(tmp_path / "enc3.pt")
    assert all(w.dtype == torch.float32 and w.isfinite().all() for w in after.values())
    assert any(not torch.equal(before[name], after[name]) for name in before)


def test_accumulation_equals_one_large_batch(models, data, tmp_path):
    without_val(data)
    for name, flags in (("a", ["--batch", 16]), ("b", ["--batch", 4, "--accumulate", 4, "--plain", "--cache-gb", 0])):
        call("stage1", *stage1_flags(models["dinov2"], data, tmp_path / name), *flags)
    torch.testing.assert_close(weights(tmp_path / "a/enc1.pt"), weights(tmp_path / "b/enc1.pt"), atol=2e-4, rtol=0)


def test_files_that_the_stages_leave(trained):
    ps, own = np.load(trained / "ps1.npz"), np.load(trained / "is1.npz")
    assert ps["product_ids"].tolist() == ["p0", "p1", "p2", "p3", "p4"]
    assert ps["neighbors"].shape == ps["scores"].shape == (5, 3)
    assert own["catalog_rows"][6].tolist() == [2, 3] and own["query_rows"][6] == 10 and own["scores"].shape == (30, 2)
    (dropped,) = read_csv(trained / "dropped2.csv")
    assert float(dropped["score"]) == pytest.approx(own["scores"].max(axis=1).min(), abs=1e-4)
    last = json.loads((trained / "log3.jsonl").read_text().splitlines()[-1])
    assert last.keys() >= {"loss", "active", "positive_distance", "negative_distance", "val_top1"}
    assert "p5" not in torch.load(trained / "enc3.pt", weights_only=True)["products"]
    assert not list(trained.glob("resume*"))


def test_excluded_test_products_have_no_say_in_validation(trained, tmp_path):
    run = start(2, "--ckpt", trained / "enc1.pt", "--out", tmp_path)
    assert "p5" not in {picture.product for picture in run.val + run.gallery.images + run.queries}


def test_stale_similarities_are_recomputed(trained, tmp_path, capsys):
    for source, name in (("enc1.pt", "enc1.pt"), ("ps2.npz", "ps1.npz"), ("is2.npz", "is1.npz")):
        shutil.copy(trained / source, tmp_path / name)
    call("stage2", "--ckpt", tmp_path / "enc1.pt")
    assert "recomputing" in capsys.readouterr().err
    torch.testing.assert_close(weights(tmp_path / "enc2.pt"), weights(trained / "enc2.pt"))


def test_another_runs_result_is_not_overwritten(models, data, tmp_path, capsys):
    flags = stage1_flags(models["dinov2"], data, tmp_path)
    call("stage1", *flags)
    before = (tmp_path / "enc1.pt").read_bytes(), (tmp_path / "ps1.npz").read_bytes()
    call("stage1", *flags)
    assert "already" in capsys.readouterr().err
    with pytest.raises(UserError, match="different run, with --seed 0"):
        call("stage1", *flags, "--seed", 1)
    assert ((tmp_path / "enc1.pt").read_bytes(), (tmp_path / "ps1.npz").read_bytes()) == before
    call("stage1", *flags, "--seed", 1, "--overwrite")
    assert (tmp_path / "enc1.pt").read_bytes() != before[0]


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


def test_best_weights_are_handed_on(models, data, tmp_path, monkeypatch):
    snapshots, validate = [], training.validate

    def spoil_the_last(run, state):
        if state.step == 12:
            run.val = [crop._replace(product="p0") for crop in run.val]
        snapshots.append(training.snapshot(run)["layernorm.weight"])
        return validate(run, state)

    monkeypatch.setattr(training, "validate", spoil_the_last)
    call("stage1", *stage1_flags(models["dinov2"], data, tmp_path))
    assert [torch.equal(w, weights(tmp_path / "enc1.pt")["layernorm.weight"]) for w in snapshots] == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize("value, cause", [(0, "collapsed"), (float("nan"), "not finite")])
def test_broken_embeddings_stop_the_run(models, data, tmp_path, value, cause):
    without_val(data)
    model = load_backbone(str(models["dinov2"])).model
    model.layernorm.weight.fill_(value)
    model.save_pretrained(tmp_path / "broken")
    with pytest.raises(UserError, match=cause):
        call("stage1", *stage1_flags(tmp_path / "broken", data, tmp_path), "--base-rate", 0)
    assert not (tmp_path / "enc1.pt").exists()


def test_a_file_that_goes_bad_during_the_run_is_skipped(models, data, tmp_path, capsys):
    run = start(1, *stage1_flags(models["dinov2"], data, tmp_path), "--cache-gb", 0)
    (data / "images/p0-0.png").write_bytes(b"")
    training.train(run, lambda rng: stage1.sample(run, rng))
    assert "p0-0.png: the file is empty" in capsys.readouterr().err and (tmp_path / "enc1.pt").exists()


def test_a_killed_run_resumes_to_the_same_weights(trained, data, tmp_path, capsys):
    without_val(data)
    flags = ["--ckpt", trained / "enc2.pt", "--data", data, "--batch", 1, "--epochs", 2, "--cache-gb", 0, "--out"]
    call("stage3", *flags, tmp_path / "whole")
    with subprocess.Popen(
        command("stage3", *flags, tmp_path / "cut", "--save-every", 0), stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None and not (tmp_path / "cut/resume3.pt").exists():
            time.sleep(0.005)
        process.kill()
    assert not (tmp_path / "cut/enc3.pt").exists()
    with pytest.raises(UserError, match="different run"):
        call("stage3", *flags, tmp_path / "cut", "--seed", 5)
    call("stage3", *flags, tmp_path / "cut")
    assert "resuming at step" in capsys.readouterr().err
    torch.testing.assert_close(weights(tmp_path / "cut/enc3.pt"), weights(tmp_path / "whole/enc3.pt"), atol=0, rtol=0)
    assert (tmp_path / "cut/log3.jsonl").read_text() == (tmp_path / "whole/log3.jsonl").read_text()


def test_two_processes_train_to_the_same_weights(models, data, tmp_path, monkeypatch):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        2,
    ]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    steps = []  # with two triplets in a step, each process has one

    def spy(run, optimizer, state, totals, schedule, update=training.update):
        steps.append((totals[0].item(), totals[2].item()))
        update(run, optimizer, state, totals, schedule)

    monkeypatch.setattr(training, "update", spy)
    for stage in (1, 2, 3):
        one, two = (
            [*stage1_flags(models["siglip"], data, out), "--batch", 2, "--epochs", 1]
            if stage == 1
            else ["--ckpt", out / f"enc{stage - 1}.pt"]
            for out in (tmp_path / "one", tmp_path / "two")
        )
        call(f"stage{stage}", *one)
        result = shell(*torchrun, ROOT / f"stage{stage}.py", *two)
        assert result.returncode == 0 and len(result.stdout.splitlines()) == 1, result.stderr
    assert (2, 1) in steps and any(count == 1 for count, _ in steps)  # a rank with nothing active; one with nothing
    torch.testing.assert_close(weights(tmp_path / "one/enc3.pt"), weights(tmp_path / "two/enc3.pt"), atol=1e-4, rtol=0)
    np.testing.assert_allclose(*(np.load(tmp_path / out / "is2.npz")["scores"] for out in ("one", "two")), atol=1e-4)
