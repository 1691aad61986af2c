import json
import shutil

import diskcache
import numpy as np
import pytest
import torch
from kit import pattern

from cat2real.data import images
from cat2real.data.loading import load_data
from cat2real.data.pictures import Picture
from cat2real.model.cache import Cache
from cat2real.model.checkpoints import load_model


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("CAT2REAL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_image_is_encoded_once_and_followed_by_its_content(models, data):
    model, seen = load_model(str(models["siglip"])), []
    model.encoder.blocks[0].register_forward_hook(lambda _, inputs, output: seen.append(len(output)))
    packshots = load_data(data).catalog.images
    first = model.embedder(1).embed(packshots).vectors
    assert torch.equal(model.embedder(1).embed(packshots).vectors, first) and sum(seen) == 12
    shutil.copy(data / "images/p3-0.png", packshots[5].path)
    changed = model.embedder(1).embed(packshots).vectors
    assert (changed != first).any(dim=1).nonzero().tolist() == [[5]] and sum(seen) == 13


@pytest.mark.parametrize("pattern_of_files", ["*.val", "cache.db*"])
@pytest.mark.parametrize(
    "damage", [lambda b: b[:40] + bytes([b[40] ^ 64]) + b[41:], lambda b: b[:30], lambda b: bytes(len(b))]
)
def test_damage_costs_only_time(models, folder, pattern_of_files, damage):
    model, sources = load_model(str(models["siglip"])), [pattern(0), pattern(1)]
    embedder = model.embedder(1)
    expected = embedder.embed(sources).vectors
    embedder.cache.disk.close()
    for file in folder.rglob(pattern_of_files):
        file.write_bytes(damage(file.read_bytes()) if file.stat().st_size else b"")
    assert torch.equal(model.embedder(1).embed(sources).vectors, expected)


def test_a_changed_configuration_is_not_answered_from_the_cache(models, tmp_path):
    copy = shutil.copytree(models["dinov2"], tmp_path / "model")
    before = load_model(str(copy), 32).embedder(1).embed([pattern(0)]).vectors
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"hidden_act": "relu"}))
    cached, plain = (load_model(str(copy), 32).embedder(budget).embed([pattern(0)]).vectors for budget in (1, 0))
    assert torch.equal(cached, plain) and not torch.equal(cached, before)


def test_one_budget_holds_for_all_processes_and_other_models_make_room(folder):
    array, budget = np.zeros(25_000, np.float32), 350e3 / 1e9  # 100 kB each
    assert Cache("old", budget).put("0", array)
    litter = [folder / "tensors/.DS_Store", next(folder.rglob("*.val")).with_name("left-by-a-killed-run.val")]
    for file in litter:
        file.write_bytes(bytes(1000))
    writers = Cache("new", budget), Cache("new", budget)
    assert [writers[i % 2].put(str(i), array) for i in range(5)] == [True, True, True, False, False]
    assert Cache("old", budget).get("0") is None and np.array_equal(writers[1].get("0"), array)
    assert len(list(folder.rglob("*.val"))) == 3 and not any(file.exists() for file in litter)


def test_interleaved_boxes_decode_each_photo_once_and_keep_their_order(models, data, monkeypatch):
    pictures = [Picture(f"{data}/images/p{p}-front.png", (x, 0, 32, 32)) for x in range(3) for p in range(6)]
    embedder, decoded = load_model(str(models["clip"])).embedder(workers=0), []
    monkeypatch.setattr(images, "decode", lambda path, decode=images.decode: decoded.append(path) or decode(path))
    vectors = embedder.embed(pictures).vectors
    assert len(decoded) == 6
    torch.testing.assert_close(vectors, torch.cat([embedder.embed([picture]).vectors for picture in pictures]))


def test_a_shared_cache_folder_cannot_run_code(tmp_path, monkeypatch):
    monkeypatch.setenv("CAT2REAL_CACHE", str(tmp_path))
    with diskcache.Cache(str(tmp_path / "tensors"), disk_min_file_size=0) as theirs:
        theirs[Touches(tmp_path / "ran")], theirs["ownkey"] = bytes(5000), Touches(tmp_path / "ran")
    cache = Cache("own", 1e-6)
    assert cache.get("key") is None and not cache.put("other", np.zeros(100)) and not (tmp_path / "ran").exists()
    assert cache.disk.sqlite_journal_mode != "wal"  # which NFS cannot have


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()
