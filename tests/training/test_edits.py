"""What a student edits or passes either counts, or is refused with the reason."""

import json
import shutil
import sys
from types import ModuleType

import numpy as np
import pytest
import torch
from kit import ROOT, call, encoder_of, pattern, shell, stage1_flags, weights, without_val

import common
from cat2real import UserError, sources
from cat2real.model.checkpoints import read_record
from cat2real.model.encoder import where_it_trains

SEED = "    seed: int = 0\n\n    @property"  # the end of Recipe's fields


def with_field(line):
    return SEED, f"    {line}\n{SEED}"


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """Runs a stage script from a copy of the top level, in which some text has been replaced."""

    def run(script, old, new, *flags):
        modules = {}
        assert any(old in (ROOT / f"{name}.py").read_text() for name in ("common", script))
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


def test_an_edited_default_counts_where_the_user_chose_nothing(edited, trained, tmp_path, capsys):
    flags = ["--ckpt", trained / "enc1.pt", "--out", tmp_path / "out"]
    edited("stage2", "margin: float = 0.2", "margin: float = 0.9", *flags)
    assert read_record(tmp_path / "out/enc2.pt")["settings"].items() >= {"margin": 0.9, "batch": 8}.items()
    assert not torch.equal(*(weights(out / "enc2.pt")["layernorm.weight"] for out in (trained, tmp_path / "out")))
    defaults, inherited = capsys.readouterr().err.split("from the checkpoint:")
    assert "--margin 0.9" in defaults and "--batch 8" in inherited

    edited("stage2", "batch: int = 32", "batch: int = 4", *flags, "--overwrite")
    assert read_record(tmp_path / "out/enc2.pt")["settings"]["batch"] == 8


def test_an_edited_preset_counts_in_a_later_stage(edited, models, data, tmp_path):
    call("stage1", *stage1_flags(models["siglip"], data, tmp_path), "--preset", "best", "--least-queries", 0)
    edited("stage2", "crowding=0.5", "crowding=0.25", "--ckpt", tmp_path / "enc1.pt")
    assert read_record(tmp_path / "enc2.pt")["settings"].items() >= {"crowding": 0.25, "loss": "softmax"}.items()


@pytest.mark.parametrize(
    "flags, reason",
    [
        ("--loss softmax --margin 0.5", "--margin 0.5 has no effect: --loss softmax"),
        ("--preset best --margin 0.5", "--margin 0.5 has no effect"),
        ("--temperature 0.1", "--loss triplet has no temperature"),
        ("--correction off --crowding 0.1", "--crowding 0.1 has no effect"),
        ("--threshold 0.5 --drop-share 0.1", "--threshold takes its place"),
        ("--train-blocks 0 --layer-decay 0.5", "--layer-decay 0.5 has no effect"),
        ("--views dinamic", "choose from dynamic, fixed, primary"),
        ("--negative-products primary", "choose from similar, category, random"),
    ],
)
def test_a_flag_with_no_effect_is_refused(models, data, tmp_path, flags, reason):
    with pytest.raises(UserError, match=reason):
        call("stage1", *stage1_flags(models["dinov2"], data, tmp_path), *flags.split())


def test_stage1_says_which_flags_it_only_hands_on(models, data, tmp_path, capsys):
    later = ["--negatives", 3, "--views", "fixed", "--threshold", 0.1]
    call("stage1", *stage1_flags(models["dinov2"], data, tmp_path), "--epochs", 1, *later)
    assert capsys.readouterr().err.count("has no effect in stage 1; stages 2 and 3 inherit it") == 3
    call("stage2", "--ckpt", tmp_path / "enc1.pt")
    expected = dict(negatives=3, views="fixed", threshold=0.1)
    assert read_record(tmp_path / "enc2.pt")["settings"].items() >= expected.items()


@pytest.mark.parametrize(
    "name, old, new, flags",
    [
        ("triplet_loss", "+ margin).relu()", "+ margin).relu().square()", ["--preset", "best"]),
        ("augment", "rng.uniform(-12, 12)", "rng.uniform(-40, 40)", ["--preset", "best"]),
        ("render", 'color="white")\n\n\n#', 'color="black")\n\n\n#', []),
        ("Encoder", "output.pooler_output", "output.last_hidden_state.mean(1)", []),
        ("read_dataset", "== split]", "== split][::2]", []),
    ],
)
def test_an_edit_that_cannot_run_is_refused(edited, models, data, tmp_path, name, old, new, flags):
    flags = [*stage1_flags(models["siglip"], data, tmp_path), *flags, "--least-queries", 0, "--epochs", 1]
    with pytest.raises(UserError, match=f"your edit to {name} in common.py will not run"):
        edited("stage1", old, new, *flags)
    edited("stage1", old, new, *flags, "--allow-unused")
    assert (tmp_path / "enc1.pt").exists()


def test_an_edited_backward_pass_runs_in_every_step(edited, trained, tmp_path, capsys):
    flags = ["--ckpt", trained / "enc1.pt", "--out", tmp_path / "out", "--margin", 0.001]
    edited("stage2", "    total = 0.0\n", "    total = 0.0\n    print('mine')\n", *flags)
    last = read_record(tmp_path / "out/enc2.pt")["log"][-1]
    assert capsys.readouterr().out.count("mine") == last["step"] and last["active"] < 0.5


def test_an_edited_ranking_runs_in_validation_and_evaluation(edited, trained, shop, tmp_path):
    edit = "similarity = queries[rows] @ images.T", "similarity = -queries[rows] @ images.T"
    edited("stage2", *edit, "--ckpt", trained / "enc1.pt", "--out", tmp_path / "out")
    assert read_record(tmp_path / "out/enc2.pt")["log"][-1]["val_top1"] == 0
    edited("evaluate", *edit, "--ckpt", trained / "enc3.pt", "--json", tmp_path / "e.json")
    assert json.loads((tmp_path / "e.json").read_text())["top1"] == 0
    with pytest.raises(UserError, match="your edit to rank_products in common.py will not run"):
        edited("evaluate", *edit, "--index", shop.file)
    script = shutil.copy(ROOT / "recognize.py", tmp_path)
    result = shell(sys.executable, script, "--help", cwd=ROOT, env={"PYTHONPATH": str(ROOT)})
    assert "your edit to rank_products in common.py will not run" in result.stderr


@pytest.mark.parametrize(
    "field, typed, value",
    [
        ("k: int | None = None", "3", 3),
        ("k: int | None = 5", "auto", None),
        ("k: bool = True", "False", False),
        ("k: bool = False", "", True),
        ("k: float = 1", "0.5", 0.5),
        ("k: tuple[int, ...] = (1,)", "12 34", (12, 34)),
        ("k: tuple[float, str] = (1, 'a')", "0.5,b", (0.5, "b")),
        ("k: tuple = (1, 2)", "(3,0.5)", (3, 0.5)),
    ],
)
def test_a_new_field_is_a_flag_and_is_inherited(edited, trained, tmp_path, field, typed, value):
    flags = ["--ckpt", trained / "enc1.pt", "--out", tmp_path, "--epochs", 1, "--k", *typed.split()]
    edited("stage2", *with_field(field), *flags)
    edited("stage3", *with_field(field), "--ckpt", tmp_path / "enc2.pt")
    assert repr(read_record(tmp_path / "enc3.pt")["settings"]["k"]) == repr(value)


@pytest.mark.parametrize("field", ["temperature: float = 0.1", "workers: int = 1", "k: Path = Path()"])
def test_a_new_field_that_cannot_be_a_flag_is_refused(edited, trained, field):
    with pytest.raises(UserError, match=f"Recipe.{field.partition(':')[0]} in common.py"):
        edited("stage2", *with_field(field), "--ckpt", trained / "enc1.pt")


def test_a_new_negative_rule_can_be_chosen(edited, trained, tmp_path, capsys):
    rule = '"next": lambda data, products, rng: print("mine") or (products + 1) % len(data.ids), "similar": usual'
    flags = ["--ckpt", trained / "enc1.pt", "--out", tmp_path, "--negative-products", "next"]
    edited("stage2", '"similar": usual', rule, *flags)
    assert "mine" in capsys.readouterr().out


def test_the_package_knows_the_unedited_functions():
    """If you have changed one to try something, this fails. To keep it, change its faster form and its digest."""
    known = sources.definitions(ROOT / "common.py")
    names = [*sources.UNEDITED, *sources.reached_from(["Dataset", "similarities"], known)]
    assert {name: sources.digest(known[name]) for name in names} == sources.UNEDITED


@pytest.mark.parametrize("name", ["model/pruning.py", "data/images/scenes.py"])
def test_a_moved_file_does_not_drop_out_of_the_fingerprints(tmp_path, monkeypatch, name):
    before = sources.package_fingerprint(sources.TRAINING)
    monkeypatch.setattr(sources, "PACKAGE", shutil.copytree(sources.PACKAGE, tmp_path / "cat2real"))
    assert sources.package_fingerprint(sources.TRAINING) == before
    with (sources.PACKAGE / name).open("a") as file:
        file.write("EDITED = 1\n")
    assert sources.package_fingerprint(sources.TRAINING) != before
    (sources.PACKAGE / name).rename(tmp_path / "moved.py")
    with pytest.raises(UserError, match=f"{name} is missing"):
        sources.package_fingerprint(sources.TRAINING)
