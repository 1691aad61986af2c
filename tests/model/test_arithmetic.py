"""bf16 and int8 give nearly the vectors of fp32, and nothing that is stored depends on them."""

import numpy as np
import pytest
import torch
from kit import FAMILIES, call, pattern, stage1_flags
from torch import nn

from cat2real import Recognizer
from cat2real.model import arithmetic, int8
from cat2real.model.checkpoints import load_model
from cat2real.model.int8 import hadamard

needs_avx2 = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="int8 is for x86")
CHEAP = ["bf16", pytest.param("int8", marks=needs_avx2)]


@pytest.fixture
def as_if_wide(monkeypatch):
    monkeypatch.setattr(arithmetic, "NARROWEST", 0)


def test_the_rotation_keeps_lengths_and_spreads_an_outlier():
    torch.testing.assert_close(hadamard(8) @ hadamard(8).T, torch.eye(8))
    assert (torch.eye(4)[2] @ hadamard(4)).abs().tolist() == [0.5] * 4


@needs_avx2
@pytest.mark.parametrize("seed", range(5))
@torch.no_grad()
def test_int8_survives_huge_channels_and_huge_tokens(seed):
    torch.manual_seed(seed)
    layer, inputs = nn.Linear(96, 40, bias=seed > 0), torch.randn(2, 100, 96)
    inputs[..., 3] += 300
    inputs[..., 7] *= 50
    layer.weight[:, 7] /= 50
    inputs[1, 0, 8:] *= 1000  # never seen in the calibration
    tokens = int8.openvino().opset13.parameter([100, 96], np.float32)
    graph = int8.openvino().Model(int8.linear(tokens, [layer], {layer: inputs[0]}), [tokens])
    compiled = int8.core().compile_model(graph, "CPU", int8.settings())
    expected, rounded = layer(inputs[1]), torch.from_numpy(compiled(inputs[1].numpy())[0])
    signal = (expected - layer(inputs[0]).mean(dim=0)).norm(dim=1)
    assert ((rounded - expected).norm(dim=1) / signal).max() < 0.04


@pytest.mark.parametrize("name", CHEAP)
@pytest.mark.parametrize("family", FAMILIES)
def test_vectors_are_close_and_independent_of_the_batch_and_the_cache(models, family, name):
    model, images = load_model(str(models[family]), 32), [pattern(i, 20) for i in range(5)]
    exact, fingerprint = model.embedder(1, arithmetic="fp32").embed(images).vectors, model.encoder.fingerprint()
    cheap = model.embedder(1, arithmetic=name).embed(images).vectors
    assert 1e-4 < (cheap - exact).norm(dim=1).max() < 0.05 and model.encoder.fingerprint() == fingerprint
    alone = model.embedder(0, arithmetic=name).embed(images[3:4]).vectors
    assert torch.dist(alone, cheap[3:4]) < (1e-4 if name == "int8" else 0.02)


@needs_avx2
def test_a_compiled_model_is_kept_for_its_own_weights_only(models, monkeypatch):
    def vectors(change=0.0):
        model = load_model(str(models["siglip"]), 32)
        model.encoder.blocks[1].mlp.fc2.weight.data[0] += change
        return model.embedder(arithmetic="int8").embed([pattern(1, 20)]).vectors

    first = vectors()
    assert torch.dist(first, vectors(change=0.5)) > 0.01
    monkeypatch.delattr(int8, "compile_block")
    assert torch.equal(vectors(), first)


@pytest.mark.parametrize(
    "has, runtime, trains, expected",
    [
        ({"avx2": True}, True, False, "int8"),
        ({"avx2": True}, False, False, "fp32"),
        ({"avx2": True, "avx512_bf16": True}, True, False, "int8"),
        ({"avx2": True, "amx_bf16": True}, False, False, "bf16"),
        ({"neon": True}, True, False, "fp32"),
        ({"avx2": True}, True, True, "fp32"),
    ],
)
def test_the_choice_follows_the_processor(models, monkeypatch, as_if_wide, has, runtime, trains, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: has)
    monkeypatch.setattr(arithmetic, "find_spec", lambda _: runtime)
    assert arithmetic.cheapest(load_model(str(models["siglip"]), device="cpu").encoder.backbone, trains) == expected


@pytest.mark.parametrize("name", CHEAP)
def test_an_index_serves_in_any_arithmetic(shop, name):
    shop.index("--rebuild", "--arithmetic", name)
    assert f"in {name}" in shop.messages
    for other in ("fp32", name):
        assert shop.answers("p1-8", "p4-9", "--arithmetic", other) == ["p1", "p4"] and f"in {other}" in shop.messages


@needs_avx2
def test_fp32_is_remembered_and_stored_files_that_name_nothing_keep_it(models, data, tmp_path, as_if_wide):
    call("stage1", *stage1_flags(models["siglip"], data, tmp_path), "--train-blocks", 0, "--epochs", 1)
    index = ["index", "--ckpt", tmp_path / "enc1.pt", "--data", data, "--index", tmp_path / "index"]
    used = []
    for flags in ([], ["--arithmetic", "fp32"], [], ["--arithmetic", "auto"]):
        call("recognize", *index, *flags)
        used.append(Recognizer(tmp_path / "index").model.encoder.backbone.arithmetic == "fp32")
    assert used == [False, True, True, False]
    torch.save({k: v for k, v in torch.load(tmp_path / "enc1.pt").items() if k != "arithmetic"}, tmp_path / "older.pt")
    assert load_model(tmp_path / "older.pt").embedder().encoder.backbone.arithmetic == "fp32"


@needs_avx2
def test_a_running_service_follows_the_arithmetic_of_the_last_sync(models, data, tmp_path, as_if_wide):
    index = ["index", "--backbone", models["siglip"], "--data", data, "--index", tmp_path / "index"]
    call("recognize", *index)
    serving = Recognizer(tmp_path / "index")
    call("recognize", *index, "--arithmetic", "fp32")
    assert serving.reopened().model.encoder.backbone.arithmetic == "fp32" != serving.model.encoder.backbone.arithmetic
