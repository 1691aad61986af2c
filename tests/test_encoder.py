import os
import shutil

import pytest
import torch
import transformers
from kit import FAMILIES, call, command, shell, stage1_flags, weights
from safetensors.torch import load_file, save_file

import images
from cache import Embedder, Store
from checkpoints import load_checkpoint, save_checkpoint
from checks import load_data
from cli import UserError
from encoder import load_backbone
from images import Picture


@pytest.mark.parametrize("size", [32, 48])
@pytest.mark.parametrize("family", FAMILIES)
def test_vector_is_the_librarys_pooled_output_wherever_the_cut(models, family, size):
    pixels = torch.randint(0, 256, (3, size, size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    x = ((pixels / 255 - torch.tensor([0.4, 0.5, 0.6])) / torch.tensor([0.2, 0.3, 0.4])).permute(0, 3, 1, 2)
    model = transformers.AutoModel.from_pretrained(models[family])
    output = model.get_image_features(x, interpolate_pos_encoding=True) if family in ("clip", "siglip") else model(x)
    expected = torch.nn.functional.normalize(output.pooler_output)
    encoder = load_backbone(str(models[family]), size)
    torch.testing.assert_close(encoder(pixels), expected)
    for blocks in (None, 0, 1, 4):
        encoder.unfreeze(blocks)
        torch.testing.assert_close(encoder(pixels), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_checkpoint_round_trip_needs_no_backbone(models, family, tmp_path):
    encoder = load_backbone(str(shutil.copytree(models[family], tmp_path / "model")), 48)
    save_checkpoint(tmp_path / "enc.pt", encoder, {"settings": {"train_blocks": None, "head": "whole"}})
    shutil.rmtree(tmp_path / "model")
    assert load_checkpoint(tmp_path / "enc.pt")[0].fingerprint() == encoder.fingerprint()
    if family.startswith("dino"):
        assert weights(tmp_path / "enc.pt").keys() == load_file(models[family] / "model.safetensors").keys()


def test_bad_backbones(models, tmp_path):
    with pytest.raises(UserError, match="multiple of 8, such as 32"):
        load_backbone(str(models["dinov2"]), 35)
    file = shutil.copytree(models["dinov2"], tmp_path / "model") / "model.safetensors"
    save_file({name: w.clone() for name, w in load_file(file).items() if name != "layernorm.bias"}, file)
    with pytest.raises(UserError, match="lacks 1 weights"):
        load_backbone(str(file.parent))


def test_unreachable_model_says_what_to_do_without_a_traceback(data, tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    result = shell(*command("stage1", "--data", data, "--preset", "paper"), env=offline, cwd=tmp_path)
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1
    assert "dinov3-vitl16" in result.stderr and "hf auth login" in result.stderr


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("fault", ["cut", "flipped", "text", "foreign", "code", "newer", "no weights"])
def test_bad_checkpoints_get_one_line(trained, tmp_path, fault):
    path, good = tmp_path / "bad.pt", (trained / "enc1.pt").read_bytes()
    content, middle = torch.load(trained / "enc1.pt", weights_only=True), len(good) // 2
    damaged = {"cut": good[:middle], "flipped": good[:middle] + bytes(900) + good[middle + 900 :], "text": b"hello"}
    saved = {
        "foreign": {"w": torch.ones(1)},
        "code": content | {"x": Trap(tmp_path / "ran")},
        "newer": content | {"version": 99},
        "no weights": content | {"weights": {}},
    }
    if fault in damaged:
        path.write_bytes(damaged[fault])
    else:
        torch.save(saved[fault], path)
    with pytest.raises(UserError, match={"newer": "upgrade", "no weights": "lacks"}.get(fault, "damaged")) as error:
        call("evaluate", "--ckpt", path)
    assert "\n" not in str(error.value) and not (tmp_path / "ran").exists()


def test_cache_encodes_an_image_once_and_follows_its_content(models, data, monkeypatch, tmp_path):
    monkeypatch.setenv("CAT2REAL_CACHE", str(tmp_path / "cache"))
    encoder, seen = load_backbone(str(models["siglip"])), []
    encoder.blocks[0].register_forward_hook(lambda _, inputs, output: seen.append(len(output)))
    packshots = load_data(data).catalog.images
    first = Embedder(encoder, 1).embed(packshots)
    assert torch.equal(Embedder(encoder, 1).embed(packshots), first) and sum(seen) == 12
    shutil.copy(data / "images/p3-0.png", packshots[0].path)
    assert not torch.equal(Embedder(encoder, 1).embed(packshots)[0], first[0]) and sum(seen) == 13


def test_cache_keeps_to_its_budget_and_evicts_other_models(monkeypatch, tmp_path):
    monkeypatch.setenv("CAT2REAL_CACHE", str(tmp_path))
    array = torch.zeros(25_000).numpy()  # 100 kB
    for name in ("old", "new"):
        store = Store(name, 350e3 / 1e9)
        assert [store.put(str(i), array) for i in range(5)] == [True, True, True, False, False]
    assert [path.parent.name for path in tmp_path.rglob("[0-9]")] == ["new"] * 3


def test_interleaved_boxes_decode_each_photo_once_and_keep_their_order(models, data, monkeypatch):
    pictures = [Picture(f"{data}/images/p{p}-front.png", (x, 0, 32, 32)) for x in range(3) for p in range(6)]
    embedder, decoded = Embedder(load_backbone(str(models["clip"])), workers=0), []
    monkeypatch.setattr(images, "decode", lambda path, decode=images.decode: decoded.append(path) or decode(path))
    vectors = embedder.embed(pictures)
    assert len(decoded) == 6
    torch.testing.assert_close(vectors, torch.cat([embedder.embed([picture]) for picture in pictures]))


def test_too_many_blocks(models, data, tmp_path):
    with pytest.raises(UserError, match="has 4 blocks"):
        call("stage1", *stage1_flags(models["clip"], data, tmp_path), "--train-blocks", 5)
