"""The NetVLAD heads."""

import json
import math

import pytest
import torch
import transformers
from kit import FAMILIES, SMALL, call, encoder_of, make_data, stage1_flags
from torch.nn.functional import normalize

import common
from cat2real.model import netvlad
from cat2real.model.backbones import Backbone, to_regions
from cat2real.model.checkpoints import load_checkpoint
from cat2real.model.encoder import Encoder, where_it_trains
from cat2real.training.setup import trainable_encoder

PIXELS = torch.randint(0, 256, (6, 32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def test_a_bag_by_hand():
    bag = netvlad.NetVLAD(2, words=2, features=2)
    bag.narrowing.copy_(torch.eye(2))
    bag.words.copy_(torch.eye(2) / netvlad.PACE)
    bag.values.copy_(torch.eye(2).expand(2, 2, 2) / netvlad.PACE)
    # Four patches are the first word and one is the second. Each counts a half, and lies half a word from it.
    vector = bag(torch.tensor([[[2.0, 0]] * 4 + [[0, 5]]]))[0]
    first, second = 1 / math.sqrt(1.01), 0.25 / math.sqrt(0.26)
    assert vector.tolist() == pytest.approx(normalize(torch.tensor([first, 0, 0, second]), dim=0).tolist(), abs=1e-3)


def test_the_first_words_are_the_kinds_of_patch():
    torch.manual_seed(0)
    kinds, bag = torch.tensor([[4.0, 0, 0], [-4, 0, 0]]), netvlad.NetVLAD(3, words=2, features=2)
    bag.start_from(kinds.repeat(10, 10, 1) + 0.01 * torch.randn(10, 20, 3))
    assert set((normalize(kinds @ bag.narrowing) @ bag.words.T).argmax(dim=1).tolist()) == {0, 1}


@pytest.mark.parametrize("blocks", [None, 0, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_top_head_is_as_before_wherever_the_cut_is(models, family, blocks):
    before, encoder = encoder_of(models[family])(PIXELS), encoder_of(models[family], blocks, "attention+words")
    halves = where_it_trains(encoder)
    encoder.pooling.start_from(halves.lower(PIXELS))
    vectors = halves.upper(halves.lower(PIXELS))
    torch.testing.assert_close(vectors, encoder(PIXELS))
    torch.testing.assert_close(encoder.pooling.parts(vectors)[0], before)
    torch.testing.assert_close(vectors.norm(dim=1), torch.ones(6))


def test_of_twelve_blocks_it_reads_the_second_the_sixth_and_the_eighth():
    config = transformers.Dinov2Config(**SMALL | dict(num_hidden_layers=12), image_size=32, patch_size=8)
    backbone, seen = Backbone(transformers.Dinov2Model(config), 32, [0] * 3, [1] * 3, trim=True), []
    encoder = trainable_encoder(Encoder(backbone), common.freeze_lower_half, 0, "attention+words")
    for block in encoder.blocks:
        block.register_forward_hook(lambda _, inputs, output: seen.append(output))
    regions = encoder.lower(PIXELS, 12)[:, :98]
    middle, bottom = to_regions([seen[5], seen[7]], backbone), to_regions([seen[1]], backbone)
    torch.testing.assert_close(regions, torch.cat([middle, bottom], dim=1))


def test_the_heads_alone_run_two_thirds_of_the_blocks(models, tmp_path):
    data = make_data(tmp_path / "data", 12, ["train"] * 9 + ["test"] * 2)
    flags = ["--preset", "best", "--head", "words", "--base-rate", 1e-3, "--least-queries", 0]
    call("stage1", *stage1_flags(models["siglip"], data, tmp_path), *flags)
    call("stage3", "--ckpt", tmp_path / "enc1.pt")
    call("evaluate", "--ckpt", tmp_path / "enc3.pt", "--json", tmp_path / "e.json")
    assert json.loads((tmp_path / "e.json").read_text())["top1"] == 100
    encoder, ran = load_checkpoint(tmp_path / "enc3.pt").encoder, []
    for i, block in enumerate(encoder.blocks):
        block.register_forward_hook(lambda *_, i=i: ran.append(i))
    assert encoder(PIXELS).shape == (6, 512 + 512 + 128) and ran == [0, 1]
