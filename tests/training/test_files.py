"""What a stage leaves, and what a later run makes of it."""

import json
import shutil
import subprocess
import sys
import time
from types import ModuleType

import numpy as np
import pytest
import torch
from kit import (
    ROOT,
    call,
    command,
    encoder_of,
    pattern,
    read_csv,
    stage1_flags,
    weights,
    without_val,
)

import common
from cat2real import UserError
from cat2real.commands import stages
from cat2real.model.halves import where_it_trains
from cat2real.training import edits, similarities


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


def test_stale_similarities_are_recomputed(trained, tmp_path, capsys):
    for source, name in (("enc1.pt", "enc1.pt"), ("ps2.npz", "ps1.npz"), ("is2.npz", "is1.npz")):
        shutil.copy(trained / source, tmp_path / name)
    call("stage2", "--ckpt", tmp_path / "enc1.pt")
    assert "recomputing" in capsys.readouterr().err
    torch.testing.assert_close(weights(tmp_path / "enc2.pt"), weights(trained / "enc2.pt"))


def test_other_settings_are_refused_before_the_data_is_read(models, data, tmp_path):
    flags = [*stage1_flags(models["dinov2"], data, tmp_path), "--epochs", 1]
    call("stage1", *flags)
    (data / "catalog.csv").unlink()
    with pytest.raises(UserError, match="different run, with --margin 0.2"):
        call("stage1", *flags, "--margin", 0.3)
    with pytest.raises(UserError, match="different run, with --rivals auto"):
        call("stage1", *flags, "--rivals", 3)


def test_another_runs_result_is_not_overwritten(models, data, tmp_path, capsys):
    flags = stage1_flags(models["dinov2"], data, tmp_path)
    call("stage1", *flags)
    before = (tmp_path / "enc1.pt").read_bytes(), (tmp_path / "ps1.npz").read_bytes()
    assert "will take roughly" in capsys.readouterr().err
    call("stage1", *flags)
    assert "already" in (messages := capsys.readouterr().err) and "will take" not in messages
    with pytest.raises(UserError, match="different run, with --seed 0"):
        call("stage1", *flags, "--seed", 1)
    assert ((tmp_path / "enc1.pt").read_bytes(), (tmp_path / "ps1.npz").read_bytes()) == before
    call("stage1", *flags, "--overwrite")
    assert "already" not in capsys.readouterr().err
    call("stage1", *flags, "--seed", 1, "--overwrite")
    assert (tmp_path / "enc1.pt").read_bytes() != before[0]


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


def test_a_second_training_in_one_folder_is_refused(trained, tmp_path):
    flags = ["--ckpt", str(trained / "enc1.pt"), "--out", str(tmp_path)]
    with stages.open_stage(2, "", common, flags), pytest.raises(UserError, match="another command is writing"):
        call("stage3", *flags)
    assert not list(tmp_path.iterdir())


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """Runs a stage script from a copy of the top level, in which some text has been replaced."""

    def run(script, old, new, *flags):
        modules = {}
        for name in ("common", script):
            (file := tmp_path / f"{name}.py").write_text((ROOT / f"{name}.py").read_text().replace(old, new))
            modules[name] = ModuleType(name)
            modules[name].__file__ = str(file)
            monkeypatch.setitem(sys.modules, name, modules[name])
            exec(compile(file.read_text(), str(file), "exec"), vars(modules[name]))
        modules[script].main(list(map(str, flags)))

    return run


@pytest.mark.parametrize(
    "old, new",
    [
        ("+ margin).relu()", "+ margin).relu().square()"),
        ("np.arange(n, 0, -1) /", "np.arange(1, n + 1) /"),
        ("rng.uniform(-12, 12)", "rng.uniform(-40, 40)"),
        ("depth // 2 if", "depth // 4 if"),
        ("positives += common.best_view(similar, queries)", "pass"),
        ("        optimizer.step()\n", ""),
    ],
)
def test_an_edit_to_the_method_changes_what_runs(edited, trained, data, tmp_path, old, new):
    without_val(data)
    flags = ["--ckpt", trained / "enc1.pt", "--data", data, "--out", tmp_path / "out", "--margin", 0.5, "--epochs", 1]
    edited("stage2", "", "", *flags)
    before = weights(tmp_path / "out/enc2.pt")
    with pytest.raises(UserError, match="other code for the method.*--overwrite"):
        edited("stage2", old, new, *flags)
    edited("stage2", old, new, *flags, "--overwrite")
    assert not torch.equal(before["layernorm.weight"], weights(tmp_path / "out/enc2.pt")["layernorm.weight"])


def test_an_edit_to_a_comment_is_no_edit(edited, trained, tmp_path, capsys):
    edited(
        "stage2",
        "# Eq. 4",
        "# Equation 4",
        "--ckpt",
        trained / "enc1.pt",
        "--out",
        shutil.copytree(trained, tmp_path / "out"),
    )
    assert "already this run's result" in capsys.readouterr().err


def test_a_function_replaced_in_memory_is_an_edit(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(common, "triplet_loss", lambda query, positive, *_: common.squared_distance(query, positive))
    with pytest.raises(UserError, match="other code"):
        call("stage2", "--ckpt", trained / "enc1.pt", "--out", shutil.copytree(trained, tmp_path / "out"))


@pytest.mark.parametrize("released", [False, True])
def test_an_edit_to_is_is_not_answered_from_the_old_file(edited, trained, tmp_path, released):
    shutil.copy(trained / "enc1.pt", tmp_path)
    for name in ("ps1.npz", "is1.npz"):
        np.savez(tmp_path / name, **{k: v for k, v in np.load(trained / name).items() if k != "code" or not released})
    edited("stage2", "@ crops[i]", "@ crops[i] / 2", "--ckpt", tmp_path / "enc1.pt")
    np.testing.assert_allclose(
        np.load(tmp_path / "is1.npz")["scores"], np.load(trained / "is1.npz")["scores"] / 2, atol=1e-5
    )


def test_an_edit_is_not_resumed_from_the_old_state(edited, trained, tmp_path, capsys):
    flags = ["--ckpt", trained / "enc1.pt", "--out", tmp_path / "out", "--save-every", 0]
    with pytest.raises(ZeroDivisionError):
        edited("stage2", "gradient /= size", "gradient /= size + 0 / (step - 3)", *flags)
    assert (tmp_path / "out/resume2.pt").exists()
    edited("stage2", "", "", *flags, "--overwrite")
    assert "resuming" not in capsys.readouterr().err


def test_unfrozen_patch_embeddings_train(edited, models, data, tmp_path):
    without_val(data)
    old, new = "    encoder.requires_grad_(False)\n", "    encoder.requires_grad_(True)\n"
    with pytest.raises(KeyError):  # Eq. 4 gives them no rate, and they are not left behind in silence
        edited("stage1", old, new, *stage1_flags(models["dinov2"], data, tmp_path / "out"))
    encoder = encoder_of(models["dinov2"]).requires_grad_(True)
    halves = where_it_trains(encoder)
    halves.upper(halves.lower(torch.tensor(np.array(pattern(0)))[None]))[0, 0].backward()
    assert encoder.backbone.model.embeddings.cls_token.grad.any()


def test_released_similarity_files_are_known_to_be_of_todays_method():
    """If you have changed PS or IS on purpose, this fails. If you have only tidied their code, update the constant."""
    assert edits.similarities_fingerprint(vars(common)) == similarities.RELEASED_METHOD
