"""Released files keep opening. They are written here as their releases wrote them, with none of today's code."""

import hashlib
import json
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers
from kit import call, pattern, read_csv
from PIL import ImageOps
from safetensors.torch import load_file
from torch.nn.functional import normalize

from cat2real import Recognizer
from cat2real.model.checkpoints import VERSION, load_checkpoint, load_model

PREPROCESSING = dict(size=32, mean=[0.5] * 3, std=[0.5] * 3, trim=True)
SETTINGS = dict(backbone="gone", size=32, train_blocks=None, epochs=1, batch=8, accumulate=1, base_rate=4e-4)
SETTINGS |= dict(layer_decay=0.75, warmup=0.1, weight_decay=0.05, clip=1.0, margin=0.2, neighbors=None, threshold=None)
SETTINGS |= dict(drop_share=0.05, catalog_share=0.2, augment=0.5, augment_crops=0.5, copies=0, negatives=1, seed=0)
SETTINGS |= dict(negative_products="similar", views="dynamic", categories=None, catalog_queries="augmented")
SETTINGS |= dict(head="whole", loss="triplet", temperature=0.05, correction="on", crowding=0.4)
SCHEMA = """
CREATE TABLE facts (name TEXT PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE vectors (id INTEGER PRIMARY KEY AUTOINCREMENT, model TEXT NOT NULL, content TEXT NOT NULL,
    vector BLOB NOT NULL, UNIQUE (model, content));
CREATE TABLE images (product TEXT NOT NULL, name TEXT NOT NULL, path TEXT NOT NULL, box TEXT NOT NULL,
    is_photo INTEGER NOT NULL, stamp TEXT NOT NULL, content TEXT NOT NULL, vector INTEGER NOT NULL REFERENCES vectors);
PRAGMA application_id = 1127371337;
PRAGMA user_version = 1;
"""


def fingerprint(tensors, details):
    parts = sorted(hashlib.sha256(tensor.numpy().tobytes()).hexdigest() for tensor in tensors)
    return hashlib.sha256(json.dumps([parts, details], sort_keys=True).encode()).hexdigest()[:32]


def digest(path):
    return int.from_bytes(hashlib.sha256(path.read_bytes()).digest()[:8], signed=True)


def write_checkpoint(path, model, data, stage, **more):
    """Returns the model's fingerprint."""
    weights, config = load_file(model / "model.safetensors"), json.loads((model / "config.json").read_text())
    record = dict(format="cat2real checkpoint", version=1, config=config, weights=weights, preprocessing=PREPROCESSING)
    record |= dict(run="0" * 32, stage=stage, settings=SETTINGS, data=str(data), columns=None, excluded=[])
    torch.save(record | dict(products=["p0"], photos=torch.tensor([1]), log=[], dropped=[]) | more, path)
    return fingerprint([*weights.values(), *more.get("correction", {}).values()], ["dinov2", PREPROCESSING])


def test_a_corrected_checkpoint_and_its_calibrated_index(models, data, tmp_path, capsys):
    model, shift = transformers.AutoModel.from_pretrained(models["dinov2"]), torch.full((2, 32), 0.01)
    correction = dict(means=shift, whitening=2 * torch.eye(32), bank=torch.zeros(10, 32), crowding=torch.tensor(0.4))
    mark = write_checkpoint(tmp_path / "enc3.pt", models["dinov2"], data, 3, correction=correction)
    with closing(sqlite3.connect(tmp_path / "index")) as db, db, torch.no_grad():
        db.executescript(SCHEMA)
        for i, row in enumerate(read_csv(data / "catalog.csv")):
            pixels = torch.tensor(np.array(pattern(i))).permute(2, 0, 1)[None] / 127.5 - 1
            vector = normalize(normalize(model(pixels).pooler_output) - 0.01).numpy().tobytes()
            content = f"{digest(data / row['image'])}  0"
            db.execute("INSERT INTO vectors VALUES (?, ?, ?, ?)", (i, mark, content, vector))
            values = row["product_id"], row["name"], row["image"], content, i
            db.execute("INSERT INTO images VALUES (?, ?, ?, '', 0, '', ?, ?)", values)
        place = dict(name="/moved/enc3.pt", beside="enc3.pt", preprocessing=PREPROCESSING, fingerprint=mark)
        rule = dict(rule=[1, 0, 0.999], precision=0.95, missing_share=0.2, prototypes=0)
        metadata = dict(model=place, width=32, root=str(data), columns=None, photos=0, syncs=1)
        metadata["calibration"] = rule | {"products": [f"p{p}" for p in range(6)]}
        db.executemany(
            "INSERT INTO facts VALUES (?, ?)", [(name, json.dumps(value)) for name, value in metadata.items()]
        )

    known, stranger = Recognizer(tmp_path / "index").predict([pattern(7), pattern(70)])
    assert known.matches[0][:3] == ("p3", "product 3", pytest.approx(1, abs=1e-5))
    assert (known.status, stranger.status) == ("ok", "unknown")
    call("recognize", "index", "--ckpt", tmp_path / "enc3.pt", "--data", data, "--index", tmp_path / "index")
    assert "embedded: 0" in capsys.readouterr().out


def test_a_stage_goes_on_from_a_checkpoint_and_its_similarities(models, data, tmp_path, capsys):
    def rows(table):
        listed = [(i, row) for i, row in enumerate(read_csv(data / table)) if row.get("split", "train") == "train"]
        return [(digest(data / row["image"]), None, row["product_id"], i) for i, row in listed]

    mark = write_checkpoint(tmp_path / "enc1.pt", models["dinov2"], data, 1)
    tie = fingerprint([], [mark, fingerprint([], [rows("catalog.csv"), rows("queries.csv")]), 3])
    scores = np.full((36, 2), 0.9, np.float32)
    scores[8] = 0.1
    neighbors = (np.arange(6)[:, None] + [1, 2, 3]) % 6
    np.savez(tmp_path / "ps1.npz", version=1, fingerprint=tie, neighbors=neighbors, scores=np.ones((6, 3)))
    np.savez(tmp_path / "is1.npz", version=1, fingerprint=tie, scores=scores)
    call("stage2", "--ckpt", tmp_path / "enc1.pt")
    assert "stale" not in capsys.readouterr().err
    assert [row["image"][-8:] for row in read_csv(tmp_path / "dropped2.csv")] == ["p1-2.png"]
    assert torch.load(tmp_path / "enc2.pt", weights_only=True)["version"] == VERSION


def test_a_format_2_checkpoint_gives_its_vectors(models, data, tmp_path):
    torch.manual_seed(0)
    head = dict(probes=torch.randn(32, 12), values=torch.randn(12, 32, 32))
    settings = SETTINGS | dict(train_blocks=0, head="attention+middle")
    write_checkpoint(tmp_path / "enc.pt", models["dinov2"], data, 3, version=2, settings=settings, middle=head)
    pixels, model = (
        torch.tensor(np.array(pattern(3, 20)))[None],
        transformers.AutoModel.from_pretrained(models["dinov2"]),
    )
    output = model(pixels.permute(0, 3, 1, 2) / 127.5 - 1, output_hidden_states=True)
    patches = torch.nn.functional.layer_norm(output.hidden_states[2][0, 1:], [32]).T.reshape(32, 4, 4)
    regions = torch.nn.functional.adaptive_avg_pool2d(patches, 7).flatten(1).T
    taken = [
        values @ ((regions @ probe).softmax(dim=0) @ regions)
        for probe, values in zip(head["probes"].T, head["values"], strict=True)
    ]
    expected = torch.cat([normalize(output.pooler_output)[0] * 0.6**0.5, normalize(torch.cat(taken), dim=0) * 0.4**0.5])

    encoder = load_checkpoint(tmp_path / "enc.pt").encoder
    torch.testing.assert_close(encoder(pixels)[0], expected)
    tensors = [*load_file(models["dinov2"] / "model.safetensors").values(), *head.values()]
    assert encoder.fingerprint() == fingerprint(tensors, ["dinov2", PREPROCESSING, "middle"])  # its indexes store this
    call("stage2", "--ckpt", tmp_path / "enc.pt")
    assert torch.load(tmp_path / "enc2.pt", weights_only=True)["version"] == VERSION


def test_a_stored_model_keeps_its_way_of_trimming(models, data, tmp_path):
    write_checkpoint(tmp_path / "enc.pt", models["dinov2"], data, 3)
    page = ImageOps.expand(pattern(0), 32, (248, 248, 248))
    old, new = (
        load_model(name, 32).embedder().embed([page, pattern(0)]).vectors
        for name in (tmp_path / "enc.pt", str(models["dinov2"]))
    )
    assert torch.dist(*new) < 1e-5 < 0.01 < torch.dist(*old)


def test_an_index_of_a_frozen_backbone_keeps_its_way_of_trimming(models, data, tmp_path, capsys, monkeypatch):
    flags = ["index", "--backbone", models["dinov2"], "--size", 32, "--data", data, "--index", tmp_path / "index"]
    with monkeypatch.context() as released:
        released.setattr("cat2real.commands.indexing.load_model", lambda *args: load_model(*args[:3], trim=True))
        call("recognize", *flags)
    capsys.readouterr()
    call("recognize", *flags)
    assert "embedded: 0" in capsys.readouterr().out and Recognizer(tmp_path / "index").model.encoder.trim == "white"
