"""Running the network on some of the patches."""

import numpy as np
import pytest
import torch
from kit import call, make_data, pattern, stage1_flags
from PIL import Image
from torch.nn.functional import adaptive_avg_pool1d

from cat2real import UserError
from cat2real.model import pruning
from cat2real.model.backbones import even_shares, load_backbone
from cat2real.model.checkpoints import load_checkpoint, load_model, save_checkpoint
from cat2real.model.pruning import background_of, chosen_places, scaled_to_fit
from cat2real.training.setup import limit_patches


def square(*boxes):
    """White, of 6 x 6 patches of 4 pixels, with red in the boxes."""
    pixels = torch.full((1, 24, 24, 3), 255, dtype=torch.uint8)
    for left, top, right, bottom in boxes:
        pixels[:, top:bottom, left:right, 1:] = 0
    return pixels


@pytest.mark.parametrize(
    "boxes, count, places",
    [
        ([(8, 0, 12, 24)], 6, [2, 8, 14, 20, 26, 32]),  # a tall pack keeps its ends
        ([(0, 0, 24, 24)], 4, [14, 15, 20, 21]),  # a full photo keeps its middle
        ([(20, 20, 24, 24)], 5, [14, 15, 20, 21, 35]),  # what is left goes to the middle, where a white pack would be
        ([(0, 20, 2, 24), (12, 12, 13, 13)], 1, [30]),  # half a patch in a corner counts for more than a speck
    ],
)
def test_the_choice_by_hand(boxes, count, places):
    assert chosen_places(square(*boxes), 4, {"count": count + 1, "sinks": [5]}).tolist() == [[5, *places]]


@pytest.mark.parametrize("seed", range(5))
def test_a_choice_has_no_place_twice_and_does_not_depend_on_the_batch(seed):
    rng = np.random.default_rng(seed)
    pixels = torch.cat([square((*rng.integers(0, 12, 2), *rng.integers(12, 25, 2))) for _ in range(8)])
    focus = {"count": int(rng.integers(4, 36)), "sinks": rng.permutation(36)[:3].tolist()}
    for image, places in zip(pixels, chosen_places(pixels, 4, focus).tolist(), strict=True):
        assert len(set(places)) == focus["count"] and [places] == chosen_places(image[None], 4, focus).tolist()


@pytest.mark.parametrize(
    "size, count, evenly, box",
    [
        ((56, 28), 8, True, (8, 16, 40, 32)),  # 4 x 2 patches of the 7 x 7
        ((56, 22), 48, True, (0, 17, 56, 39)),  # one that fits keeps its size and its shape
        ((56, 56), 16, True, (8, 8, 48, 48)),  # a full photo gets about 24 patches, of which 16 will be chosen
        ((56, 56), 16, False, (8, 8, 40, 40)),  # as checkpoints of format 6 have it
        ((14, 56), 4, False, (24, 8, 32, 40)),
        ((56, 22), 48, False, (0, 16, 56, 40)),
        ((56, 2), 4, False, (0, 24, 56, 32)),
    ],
)
def test_a_pack_is_scaled_as_pillow_scales_it(size, count, evenly, box):
    pack, given, expected = pattern(3).point(lambda v: 60 + v // 2).resize(size), *np.full((2, 56, 56, 3), 255, "u1")
    left, top = ((56 - side) // 2 for side in size)
    given[top : top + size[1], left : left + size[0]] = pack
    expected[box[1] : box[3], box[0] : box[2]] = pack.resize((box[2] - box[0], box[3] - box[1]), Image.BICUBIC)
    pixels = torch.tensor(np.stack([given, np.full_like(given, 255)]))
    scaled, blank = scaled_to_fit(pixels, 8, {"count": count, "sinks": [], "evenly": evenly}).numpy()
    assert np.abs(scaled - expected).max() < 1.5 and (blank == 255).all()


def test_the_rim_counts_only_if_the_pack_is_scaled(models):
    backbone, pixels = load_backbone(str(models["siglip"])), torch.zeros(2, 32, 32, 3, dtype=torch.uint8)
    pixels[1, -4:] = 200
    backbone.pruning = {"count": 5, "sinks": [0]}  # as checkpoints of format 5 have it
    assert torch.equal(*backbone.patches(pixels))
    backbone.pruning["scales"] = True
    assert not torch.allclose(*backbone.patches(pixels), atol=0.01)


def test_the_tokens_are_those_that_transformers_makes(models):
    backbone = load_backbone(str(models["siglip"]))
    pixels = torch.randint(0, 256, (3, 32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    every = backbone.patches(pixels)
    backbone.pruning = {"count": 6, "sinks": [0, 7]}
    torch.testing.assert_close(backbone.patches(pixels), every[:, [0, 7, 5, 6, 9, 10]], atol=1e-4, rtol=0)


def as_transformers_sees(backbone, picture, focus):
    """The scaled picture, with all of its patches; and the places that are chosen."""
    scaled = scaled_to_fit(picture, 8, focus)
    backbone.model.set_attn_implementation("eager")
    output = backbone.model((scaled.permute(0, 3, 1, 2) - backbone.mean) / backbone.std, output_attentions=True)
    return output, chosen_places(scaled, 8, focus)[0]


@pytest.mark.parametrize("count", [1, 3, 4])
def test_with_its_own_background_a_picture_loses_nothing(models, count):
    backbone, picture = load_backbone(str(models["siglip"])), torch.tensor(np.array(pattern(count)))[None]
    focus = {"count": count, "sinks": [], "scales": True, "evenly": True}
    whole, places = as_transformers_sees(backbone, picture, focus)
    backbone.background, backbone.pruning = background_of(backbone, picture, focus), focus
    tokens = backbone.head[0](backbone.through(backbone.patches(picture), 0))
    torch.testing.assert_close(tokens, whole.last_hidden_state[:, places], atol=1e-4, rtol=0)


def test_each_head_keeps_the_background_that_it_attends_to_most(models, monkeypatch):
    backbone, picture = load_backbone(str(models["siglip"])), torch.tensor(np.array(pattern(1)))[None]
    focus, keys = {"count": 4, "sinks": [], "scales": True, "evenly": True}, []
    backbone.blocks[1].self_attn.k_proj.register_forward_hook(lambda _, inputs, output: keys.append(output[0]))
    whole, places = as_transformers_sees(backbone, picture, focus)
    monkeypatch.setattr(pruning, "BACKGROUND", 1)
    kept = background_of(backbone, picture, focus)[1, 0, :, 0]
    for head, attention in enumerate(whole.attentions[1][0]):
        place = max(set(range(16)) - set(places.tolist()), key=lambda place: attention[places, place].sum())
        torch.testing.assert_close(kept[head], keys[0][place].chunk(len(kept))[head], atol=1e-4, rtol=0)


def test_the_edge_stays_in_the_background_however_many_patches_run(models):
    backbone = load_backbone(str(models["siglip"]))
    limit_patches(backbone, 15)
    assert backbone.background.shape == (4, 2, 2, 12, 16)  # 12 of the 4 x 4 patches are at the edge


@pytest.mark.parametrize("arithmetic", ["fp32", "bf16", "int8"])
def test_the_background_is_stored_and_counts_in_every_arithmetic(models, tmp_path, arithmetic):
    if arithmetic == "int8" and not torch.cpu.get_capabilities().get("avx2"):
        pytest.skip("int8 is for x86")
    model, images = load_model(str(models["siglip"])), [pattern(i, 20) for i in range(3)]
    limit_patches(model.encoder.backbone, 9)
    usual = model.embedder(1, arithmetic=arithmetic).embed(images).vectors
    model.encoder.backbone.background[:, 1] += 5 * torch.randn(16, generator=torch.Generator().manual_seed(0))
    exact = model.embedder(0, arithmetic="fp32").embed(images).vectors
    save_checkpoint(tmp_path / "enc.pt", model.encoder, {"settings": {"train_blocks": 0}})
    stored = load_checkpoint(tmp_path / "enc.pt").embedder(1, arithmetic=arithmetic).embed(images).vectors
    assert torch.dist(stored, exact) < 0.2 * torch.dist(usual, exact)


@pytest.mark.parametrize("items, parts", [(14, 7), (10, 7), (4, 7), (90, 49)])
def test_even_shares_are_adaptive_pooling(items, parts):
    torch.testing.assert_close(even_shares(items, parts), adaptive_avg_pool1d(torch.eye(items), parts).T)


@pytest.mark.parametrize("crops, head", [(9, "attention+words"), (9, "words"), (0, "attention")])
def test_a_checkpoint_keeps_its_patches_until_another_preset(models, tmp_path, capsys, crops, head):
    data = make_data(tmp_path / "data", 12, ["train"] * crops + ["test"] * 2)
    flags = ["--preset", "fast", "--patches", 13, "--base-rate", 1e-3, "--least-queries", 0, "--epochs", 1]
    call("stage1", *stage1_flags(models["siglip"], data, tmp_path), *flags, "--head", head)
    call("stage2", "--ckpt", tmp_path / "enc1.pt")
    call("evaluate", "--ckpt", tmp_path / "enc2.pt")
    printed = capsys.readouterr()
    assert "per image:  top-1 100.0" in printed.out and "stale" not in printed.err
    encoder, lengths = load_checkpoint(tmp_path / "enc2.pt").encoder, []
    encoder.blocks[0].mlp.register_forward_hook(lambda _, inputs, output: lengths.append(output.shape[1]))
    encoder(torch.zeros(1, 32, 32, 3, dtype=torch.uint8))
    assert lengths == [13] and encoder.backbone.background is not None
    with pytest.raises(UserError, match="at its own size"):
        load_checkpoint(tmp_path / "enc2.pt", 24)
    same = ["--backbone", models["siglip"], "--size", 32]
    call("stage3", "--ckpt", tmp_path / "enc2.pt", "--preset", "best", *same, "--epochs", 1, "--least-queries", 0)
    backbone = load_checkpoint(tmp_path / "enc3.pt").encoder.backbone
    assert "focus" not in backbone.preprocessing and backbone.background is None


def test_other_backbones_are_refused(models, data, tmp_path):
    with pytest.raises(UserError, match="needs a SigLIP"):
        call("stage1", *stage1_flags(models["dinov2"], data, tmp_path), "--patches", 10)


def test_a_checkpoint_of_another_size_is_refused_with_two_ways_on(models, data, tmp_path):
    call("stage1", *stage1_flags(models["siglip"], data, tmp_path), "--size", 24, "--epochs", 1)
    flags = ["--ckpt", tmp_path / "enc1.pt", "--patches", 8, "--overwrite"]
    with pytest.raises(UserError, match="pass --size 32, or train with --patches auto"):
        call("stage2", *flags)
    for way, size, has_focus in ((["--size", 32], 32, True), (["--patches", "auto"], 24, False)):
        call("stage2", *flags, *way)
        backbone = load_checkpoint(tmp_path / "enc2.pt").encoder.backbone
        assert (backbone.size, bool(backbone.pruning)) == (size, has_focus)
