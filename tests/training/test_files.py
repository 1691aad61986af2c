"""What a stage leaves, and what a later run makes of it."""

import json
import shutil
import subprocess
import time

import numpy as np
import pytest
import torch
from kit import ROOT, call, command, read_csv, stage1_flags, weights, without_val

import common
from cat2real import UserError
from cat2real.commands import stages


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
    paper = common.Recipe, common.PRESETS, common.CannotTrain
    with (
        stages.open_run(2, "", str(ROOT / "stage2.py"), flags, *paper),
        pytest.raises(UserError, match="another command is writing"),
    ):
        call("stage3", *flags)
    assert not list(tmp_path.iterdir())
