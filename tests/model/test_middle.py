"""The second pooling head."""

import math
from types import SimpleNamespace

import pytest
import torch
import transformers
from kit import FAMILIES, SMALL, call, edit_csv, encoder_of, stage1_flags, start
from torch.nn.functional import normalize

import common
from cat2real.data.loading import load_data
from cat2real.data.pictures import Picture
from cat2real.model import middle
from cat2real.model.backbones import Backbone, to_regions
from cat2real.model.checkpoints import load_checkpoint, load_model
from cat2real.model.embedding import Embedder
from cat2real.model.encoder import Encoder, where_it_trains
from cat2real.training.setup import trainable_encoder
from cat2real.training.step import Totals

PIXELS = torch.randint(0, 256, (3, 32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def test_regions_average_normalised_patches_and_skip_the_class_token():
    patches = torch.tensor([3.0, 7]).repeat(14, 14, 1)
    patches[0, 2] = torch.tensor([9.0, 1])
    tokens = torch.cat([torch.tensor([[50.0, 0]]), patches.flatten(0, 1)])[None]
    regions = to_regions([tokens, torch.zeros_like(tokens)], SimpleNamespace(side=14, pruning=None))[0]
    assert regions[:, 0].tolist() == pytest.approx([-0.5, -0.25] + [-0.5] * 47, abs=1e-4)


def test_a_probe_takes_its_features_from_where_it_looks():
    backbone = SimpleNamespace(blocks=[], model=SimpleNamespace(config=SimpleNamespace(hidden_size=2)))
    head = middle.MiddleHead(backbone, 0).requires_grad_(False)
    head.probes[0, 0] = math.log(3)  # weights of 3/4 and 1/4
    head.values.zero_()
    head.values[0, :2] = torch.eye(2)
    vector = head(torch.tensor([[[1.0, 0], [0, 4]]]), torch.tensor([[1.0]]))[0]
    assert vector[:4].tolist() == pytest.approx([0.6**0.5, 0.6 * 0.4**0.5, 0.8 * 0.4**0.5, 0])


@pytest.mark.parametrize("blocks", [None, 0, 1, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_top_head_is_as_before_and_the_second_reads_the_middle(models, family, blocks):
    encoder, seen = load_model(str(models[family]), 32).encoder, []
    encoder.blocks[0 if blocks == 3 else 1].register_forward_hook(lambda _, inputs, output: seen.append(output))
    before = encoder(PIXELS)
    encoder = trainable_encoder(encoder, common.freeze_lower_half, blocks, "attention+middle")
    halves = where_it_trains(encoder)
    torch.testing.assert_close(halves.upper(halves.lower(PIXELS)), encoder(PIXELS))
    top, second = encoder.pooling.parts(encoder(PIXELS))
    torch.testing.assert_close(top, before)
    mean = to_regions(seen[:1], encoder.backbone).mean(dim=1)
    torch.testing.assert_close(second, normalize(mean @ encoder.pooling.values.flatten(0, 1).T))


@pytest.mark.parametrize("head, loss", [("attention", 0), ("attention+middle", 2.2 / 2)])
def test_each_head_has_its_own_loss(models, data, tmp_path, head, loss):
    _, recipe, trainer, _ = start(1, *stage1_flags(models["siglip"], data, tmp_path), "--head", head)
    query, positive, negative = (common.Input(Picture(name)) for name in "qpn")
    top, second = torch.eye(2)[[0, 0, 1]], torch.eye(middle.WIDTH)[[0, 1, 0]]  # one is right, and one is wrong
    vectors, triplets = (
        torch.cat([top * 0.6**0.5, second * 0.4**0.5], dim=1),
        [common.Triplet(query, positive, (negative,))],
    )
    losses = trainer.step.counted_losses(
        common.triplet_losses, Totals(), triplets, common.number_inputs(triplets), vectors, recipe
    )
    assert losses.item() == pytest.approx(loss)


def test_the_cache_tells_the_two_kinds_of_entry_apart(models, data):
    packshots = load_data(data).catalog.images
    for head in ("attention", "attention+middle"):
        encoder = encoder_of(models["siglip"], 0, head)
        cached, plain = (Embedder(encoder, where_it_trains(encoder), budget).embed(packshots) for budget in (1, 0))
        torch.testing.assert_close(cached.vectors, plain.vectors)


@pytest.mark.parametrize("family", ["dinov2", "clip"])
def test_it_is_saved_and_can_be_dropped_again(models, data, tmp_path, family):
    edit_csv(data / "queries.csv", lambda rows: [row for row in rows if row["split"] != "val"])  # keep the last weights
    flags = ["--head", "attention+middle", "--epochs", 1, "--train-blocks", 0]
    call("stage1", *stage1_flags(models[family], data, tmp_path), *flags)
    saved = torch.load(tmp_path / "enc1.pt", weights_only=True)
    assert saved["middle"]["probes"].any()
    torch.testing.assert_close(load_checkpoint(tmp_path / "enc1.pt").encoder.pooling.state_dict(), saved["middle"])
    call("stage2", "--ckpt", tmp_path / "enc1.pt", "--head", "whole")
    assert load_checkpoint(tmp_path / "enc2.pt")[0](PIXELS).shape[1] < middle.WIDTH


def test_of_twelve_blocks_it_reads_the_sixth_and_the_eighth():
    config = transformers.Dinov2Config(**SMALL | dict(num_hidden_layers=12), image_size=32, patch_size=8)
    backbone = Backbone(transformers.Dinov2Model(config), 32, [0] * 3, [1] * 3, trim=True)
    encoder = trainable_encoder(Encoder(backbone), common.freeze_lower_half, 0, "attention+middle")
    seen = []
    for block in encoder.blocks:
        block.register_forward_hook(lambda _, inputs, output: seen.append(output))
    torch.testing.assert_close(encoder.lower(PIXELS, 12)[:, :49], to_regions([seen[5], seen[7]], backbone))
