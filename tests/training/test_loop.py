"""The loop of common.py, with what the real runs pass to it."""

import re
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from kit import (
    FAMILIES,
    call,
    edit_csv,
    encoder_of,
    make_data,
    pattern,
    stage1_flags,
    start,
    torchrun,
    weights,
    without_val,
)
from safetensors.torch import load_file

import common
import stage1
from cat2real import UserError
from cat2real.model.backbones import load_backbone
from cat2real.model.checkpoints import load_checkpoint
from cat2real.training import trainer as trainer_module
from cat2real.training.estimate import Costs, Workload, forecast, seconds_for
from cat2real.training.step import Totals
from cat2real.training.validation import Validation


@pytest.mark.parametrize("worthwhile", [0, 2], ids=["plain", "fast"])
def test_whole_updates_equal_plain_transformers_and_adamw(models, data, tmp_path, monkeypatch, worthwhile):
    """Two products, so the triplets are known without our sampling."""
    edit_csv(
        data / "catalog.csv", lambda rows: [row for row in rows if row["image"][7:] in ("p0-front.png", "p1-front.png")]
    )
    crops = [(p, pattern(2 * p + i % 2, 12, 1000 * p + i)) for p in (0, 1) for i in range(6)]
    edit_csv(data / "queries.csv", lambda rows: [r for r in rows if r["product_id"] < "p2" and r["split"] == "train"])
    monkeypatch.setattr("cat2real.training.step.WORTHWHILE", worthwhile)
    plain = ["--augment", 0, "--augment-crops", 0, "--catalog-share", 0, "--batch", 6, "--accumulate", 2]
    call("stage1", *stage1_flags(models["dinov2"], data, tmp_path), *plain, "--clip", 0.01, "--margin", 0.5)

    model = transformers.AutoModel.from_pretrained(models["dinov2"])
    top, parts = 0.01 * 12 / 256, {model.layernorm: 1, model.encoder.layer[3]: 1, model.encoder.layer[2]: 0.75}
    groups = [
        dict(params=[p], lr=top * share, weight_decay=0.05 * (p.ndim == 2))
        for m, share in parts.items()
        for p in m.parameters()
    ]
    optimizer = torch.optim.AdamW(groups)
    pixels = np.stack([pattern(0), pattern(2), *(image for _, image in crops)])
    x = torch.tensor((pixels / 255 - [0.4, 0.5, 0.6]) / [0.2, 0.3, 0.4]).float().permute(0, 3, 1, 2)
    for _ in range(2):  # at the full rate, and then at half of it
        vectors = torch.nn.functional.normalize(model(x).pooler_output)
        distances = torch.cdist(vectors[2:], vectors[:2]).square()
        model.zero_grad()
        torch.stack(
            [(row[p] - row[1 - p] + 0.5).relu() for row, (p, _) in zip(distances, crops, strict=True)]
        ).mean().backward()
        assert torch.nn.utils.clip_grad_norm_([group["params"][0] for group in groups], 0.01) > 0.01
        optimizer.step()
        for group in optimizer.param_groups:
            group["lr"] /= 2
    model.save_pretrained(tmp_path / "plain")
    torch.testing.assert_close(
        weights(tmp_path / "enc1.pt"), load_file(tmp_path / "plain/model.safetensors"), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_rate_of_every_parameter_and_frozen_weights_unchanged(models, data, tmp_path, family):
    without_val(data)
    flags = [*stage1_flags(models[family], data, tmp_path), "--accumulate", 2, "--epochs", 1, "--margin", 2]
    run = start(1, *flags)
    rates = {id(group["params"][0]): group["lr"] for group in run.trainer.optimizer.param_groups}
    call("stage1", *flags)
    after = load_checkpoint(tmp_path / "enc1.pt").encoder.backbone.model.state_dict()
    for name, before in run.trainer.encoder.backbone.model.named_parameters():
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
    dataset, recipe, trainer, _ = start(1, *stage1_flags(models[family], data, tmp_path), *extra)
    draw, step = stage1.sample(dataset, recipe, np.random.default_rng(0)), trainer.step
    draw = draw._replace(negatives=(draw.negatives + np.arange(recipe.negatives)) % 12)
    triplets, results = common.make_triplets(dataset, draw, recipe, 1, 0), []
    for last_active in (1, 0):
        trainer.encoder.zero_grad()
        step.last = Totals(triplets=1, active=last_active)
        step.embed(dataset.images[:6] + dataset.crops[:18])  # as stage 3 does
        step.backward(triplets, step.loader.encode, common.triplet_losses, recipe)
        results.append([vars(step.last), *(p.grad for p in trainer.encoder.trainable().values())])
    assert 0 < step.last.active < step.last.triplets or "softmax" in extra  # some triplets are active, and some are not
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize(
    "family, recipe",
    [
        *((family, "") for family in FAMILIES),
        ("siglip", "--head attention+middle"),
        ("siglip", "--head attention+words --patches 13 --loss softmax"),
    ],
)
def test_mixed_precision_trains_float32_weights(models, tmp_path, monkeypatch, family, recipe):
    """The casts of the CUDA path, on the CPU."""
    data = make_data(tmp_path / "data", *((12, ["train"] * 9) if "words" in recipe else (6, ["train"] * 6)))
    monkeypatch.setattr("cat2real.model.encoder.mixed_precision", lambda *_: torch.autocast("cpu", torch.bfloat16))
    flags = ["--cache-gb", 0, "--arithmetic", "bf16", "--epochs", 1]
    call("stage1", *stage1_flags(models[family], data, tmp_path), *flags, *recipe.split())
    call("stage3", "--ckpt", tmp_path / "enc1.pt", *flags)
    before, after = weights(tmp_path / "enc1.pt"), weights(tmp_path / "enc3.pt")
    assert all(w.dtype == torch.float32 and w.isfinite().all() for w in after.values())
    assert any(not torch.equal(before[name], after[name]) for name in before)


def test_accumulation_equals_one_large_batch(models, data, tmp_path):
    without_val(data)
    for name, flags in (("a", ["--batch", 16]), ("b", ["--batch", 4, "--accumulate", 4, "--plain", "--cache-gb", 0])):
        call("stage1", *stage1_flags(models["dinov2"], data, tmp_path / name), *flags)
    torch.testing.assert_close(weights(tmp_path / "a/enc1.pt"), weights(tmp_path / "b/enc1.pt"), atol=2e-4, rtol=0)


@pytest.mark.parametrize("value, cause", [(0, "collapsed"), (float("nan"), "not finite")])
def test_broken_embeddings_stop_the_run(models, data, tmp_path, value, cause):
    without_val(data)
    model = load_backbone(str(models["dinov2"])).model
    model.layernorm.weight.fill_(value)
    model.save_pretrained(tmp_path / "broken")
    with pytest.raises(UserError, match=cause):
        call("stage1", *stage1_flags(tmp_path / "broken", data, tmp_path), "--base-rate", 0)
    assert not (tmp_path / "enc1.pt").exists()


@pytest.mark.parametrize("right_at_the_end, kept", [(0, 1), (10, 2), (12, 2)])
def test_an_earlier_epoch_is_handed_on_only_if_it_is_surely_better(
    models, data, tmp_path, monkeypatch, right_at_the_end, kept
):
    snapshots = []

    def peaks_in_the_middle(validation):
        snapshots.append(validation.loader.embedder.encoder.backbone.model.layernorm.weight.detach().clone())
        return [i < [6, 12, right_at_the_end][len(snapshots) - 1] for i in range(12)]

    monkeypatch.setattr(Validation, "hits", peaks_in_the_middle)
    call("stage1", *stage1_flags(models["dinov2"], data, tmp_path))
    handed_on = weights(tmp_path / "enc1.pt")["layernorm.weight"]
    assert [i for i, w in enumerate(snapshots) if torch.equal(w, handed_on)] == [kept]


def train_stage1(dataset, recipe, trainer):
    rule = partial(stage1.sample, dataset, recipe)
    for update in common.train(trainer.encoder, dataset, recipe, 1, rule, **trainer.loop_options()):
        trainer.record(update)
    trainer.keep_best_weights()
    return trainer.log.entries


def test_loading_ahead_changes_nothing(models, data, tmp_path):
    logs = []
    for ahead in (False, True):
        dataset, recipe, trainer, _ = start(1, *stage1_flags(models["dinov2"], data, tmp_path), "--cache-gb", 0)
        trainer.loads_ahead = ahead
        logs.append(train_stage1(dataset, recipe, trainer))
    assert logs[0] == logs[1] and logs[0][-1]["step"] == 12


def test_the_loop_foresees_each_update_one_early(models, data):
    dataset, recipe = common.read_dataset(data, "train"), common.Recipe(batch=16)
    foreseen, taken = [], []
    options = dict(foresee=foreseen.append, backward=lambda triplets, *_: taken.append(triplets) or 0.0)
    encoder = encoder_of(models["dinov2"])
    updates = list(common.train(encoder, dataset, recipe, 1, partial(stage1.sample, dataset, recipe), **options))
    assert len(updates) == 6 and foreseen == taken[1:]


@pytest.mark.parametrize("blocks, advice", [(None, "--preset best"), (0, "--preset fast")])
def test_the_forecast_by_hand(blocks, advice):
    recipe = common.Recipe(train_blocks=blocks, epochs=1, augment=0, augment_crops=0)
    work = Workload(crops=1000, products=100, images=100, validation=0, once=0, queries=1000)
    # 1,100 images pass the frozen half; 3,000 train, half of them backwards too; 1,100 are embedded for PS and IS.
    seconds = seconds_for(1, recipe, work, Costs(frozen=1, forward=1, backward=2, room=2000, cold=1))
    assert seconds == 1100 + 3000 + 3000 + 1100
    assert "roughly 2 hours" in forecast(1, seconds, recipe) and advice in forecast(1, seconds, recipe)
    assert forecast(2, 100, recipe) == "stage 2 will take roughly 2 minutes"


def test_a_file_that_goes_bad_during_the_run_is_skipped(models, data, tmp_path, capsys):
    dataset, recipe, trainer, _ = start(1, *stage1_flags(models["dinov2"], data, tmp_path), "--cache-gb", 0)
    (data / "images/p0-0.png").write_bytes(b"")
    log = train_stage1(dataset, recipe, trainer)
    assert "p0-0.png: the file is empty" in capsys.readouterr().err and log[-1]["step"] == 12


@pytest.mark.parametrize("extra", [[], ["--preset", "best", "--base-rate", 1e-3, "--least-queries", 0]])
def test_two_processes_train_to_the_same_weights(models, data, tmp_path, monkeypatch, extra):
    steps = []  # with two triplets in a step, each process has one

    def spy(log, step, totals, norm, count=trainer_module.Log.count):
        steps.append((totals.triplets, totals.active))
        count(log, step, totals, norm)

    monkeypatch.setattr(trainer_module.Log, "count", spy)
    for stage, source in ((1, None), (3, "enc1.pt")):
        one, two = (
            ["--ckpt", out / source]
            if source
            else [*stage1_flags(models["siglip"], data, out), *extra, "--batch", 2, "--epochs", 1]
            for out in (tmp_path / "one", tmp_path / "two")
        )
        call(f"stage{stage}", *one)
        result = torchrun(f"stage{stage}", *two)
        assert result.returncode == 0 and len(result.stdout.splitlines()) == 1, result.stderr
    assert extra or (2, 1) in steps  # a process with nothing active
    assert any(count == 1 for count, _ in steps)  # and one with nothing at all
    torch.testing.assert_close(weights(tmp_path / "one/enc3.pt"), weights(tmp_path / "two/enc3.pt"), atol=1e-4, rtol=0)
    np.testing.assert_allclose(*(np.load(tmp_path / out / "is1.npz")["scores"] for out in ("one", "two")), atol=1e-4)
