import os
import shutil

import numpy as np
import pytest
import torch
import transformers
from kit import FAMILIES, call, command, encoder_of, shell, stage1_flags, weights
from safetensors.torch import load_file, save_file

import common
from cat2real import UserError
from cat2real.data.loading import load_data
from cat2real.model import devices
from cat2real.model.backbones import load_backbone
from cat2real.model.checkpoints import load_checkpoint, load_model, save_checkpoint
from cat2real.model.embedding import Embedder
from cat2real.model.encoder import cut_below
from cat2real.model.search import search


@pytest.mark.parametrize("size", [32, 48])
@pytest.mark.parametrize("family", FAMILIES)
def test_vector_is_the_librarys_pooled_output_wherever_the_cut(models, family, size):
    pixels = torch.randint(0, 256, (3, size, size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    x = ((pixels / 255 - torch.tensor([0.4, 0.5, 0.6])) / torch.tensor([0.2, 0.3, 0.4])).permute(0, 3, 1, 2)
    model = transformers.AutoModel.from_pretrained(models[family])
    output = model.get_image_features(x, interpolate_pos_encoding=True) if family in ("clip", "siglip") else model(x)
    expected = torch.nn.functional.normalize(output.pooler_output)
    encoder = load_model(str(models[family]), size).encoder
    torch.testing.assert_close(encoder(pixels), expected)
    for cut in range(5):
        torch.testing.assert_close(encoder.upper(encoder.lower(pixels, cut), cut), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_checkpoint_round_trip_needs_no_backbone(models, family, tmp_path):
    encoder = load_model(str(shutil.copytree(models[family], tmp_path / "model")), 48).encoder
    save_checkpoint(tmp_path / "enc.pt", encoder, {"settings": {"train_blocks": None, "head": "whole"}})
    shutil.rmtree(tmp_path / "model")
    loaded = load_checkpoint(tmp_path / "enc.pt").encoder
    assert loaded.fingerprint() == encoder.fingerprint()
    assert cut_below(loaded, 2).name() == cut_below(encoder, 2).name()  # so later stages find the first one's cache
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
    assert result.returncode == 1 and result.stderr.splitlines()[-1].startswith("error: ")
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


def test_too_many_blocks(models, data, tmp_path):
    with pytest.raises(UserError, match="has 4 blocks"):
        call("stage1", *stage1_flags(models["clip"], data, tmp_path), "--train-blocks", 5)


@pytest.mark.parametrize("family", ["dinov2", "registers", "dinov3", "siglip"])
def test_the_plain_dataset_and_encoder_give_the_scripts_vectors(models, data, family):
    plain, loaded = common.read_dataset(data, "train"), load_data(data)
    ours = common.Dataset(loaded.catalog.images, loaded.crops["train"], loaded.catalog.categories)
    assert [(p.path, p.product) for p in plain.queries + plain.images] == [
        (p.path, p.product) for p in ours.queries + ours.images
    ]
    encoder, real = common.Encoder(str(models[family]), 48), encoder_of(models[family], size=48)
    torch.testing.assert_close(encoder.embed(plain.queries), Embedder(real).embed(ours.queries).vectors)
    common.freeze_lower_half(encoder)
    assert sum(p.numel() for p in encoder.parameters() if p.requires_grad) == sum(
        map(torch.numel, real.trainable().values())
    )


@pytest.mark.parametrize("seed", range(8))
def test_the_fast_search_equals_eq_1(seed):
    rng = np.random.default_rng(seed)
    size = [1, 7, 300, 40_000][seed % 4]  # the last spans several blocks
    owner = np.sort(rng.integers(0, 1 + size // 6, size))
    catalog, queries = (torch.tensor(rng.normal(size=(count, 8))).float() for count in (size, 9))
    fast, plain = search(queries, catalog, owner), common.rank_products(queries, catalog, owner)
    assert fast.images.tolist() == plain.images.tolist() and fast.products.tolist() == plain.products.tolist()
    np.testing.assert_allclose(fast.scores, plain.scores, atol=1e-5)


def test_a_gpu_that_cannot_be_used_is_not_passed_over(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(devices, "has_nvidia_gpu", lambda: True)
    with pytest.raises(UserError, match="cannot use.*--device cpu"):
        devices.choose_device()
    with pytest.raises(UserError, match="the device gpu cannot be used"):
        devices.choose_device("gpu")
    assert devices.choose_device("cpu").type == "cpu"
