"""Which parts of a model train: what common.py leaves unfrozen, as --head narrows or extends it."""

from types import ModuleType

import numpy as np
from torch import nn

from cat2real.extensions.correction import FEWEST_CROPS, FEWEST_PRODUCTS, are_enough
from cat2real.extensions.focus import find_sinks
from cat2real.feedback import note
from cat2real.model.arithmetic import drawn_packs
from cat2real.model.backbones import Backbone
from cat2real.model.checkpoints import HEADS
from cat2real.model.encoder import Encoder
from cat2real.model.halves import frozen_blocks

STORED_AS = {"attention+middle": "middle", "attention+words": "words", "words": "words_alone"}


def head_for(head: str, labels: np.ndarray) -> str:
    """A new head learns the wrong things from generated images alone."""
    if head == "attention+middle" and not len(labels):
        note("no training crops, so no middle head")
    elif "words" in head and not are_enough(labels):
        note(f"no words heads: they need {FEWEST_CROPS} crops of {FEWEST_PRODUCTS} products, labelled or --unlabelled")
    else:
        return head
    return "attention"


def limit_patches(backbone: Backbone, count: int | None) -> None:
    """A backbone that has its sinks already keeps them."""
    if count is None or count >= backbone.side**2:
        backbone.focus = None
        return
    backbone.check_focus()
    sinks = backbone.focus["sinks"] if backbone.focus else find_sinks(backbone, drawn_packs(backbone.size))
    backbone.focus = {"count": count, "sinks": sinks}


def trainable_encoder(start: Encoder, method: ModuleType, train_blocks: int | None, head: str) -> Encoder:
    """It shares the backbone of `start`, and has no finish: that is fitted anew after stage 3."""
    encoder = Encoder(start.backbone)
    method.freeze_lower_half(encoder, train_blocks)
    if head != "whole" and start.backbone.kind == "siglip_vision_model":  # only where to look, and what to take
        for name, weights in nn.ModuleList(start.backbone.head).named_parameters():
            weights.requires_grad_(weights.requires_grad and ("probe" in name or "in_proj" in name))
    if head == "words":
        nn.ModuleList(start.backbone.head).requires_grad_(False)
    if kind := STORED_AS.get(head):
        learnt = start.pooling.state_dict() if start.pooling.stored_as == kind else None
        return Encoder(start.backbone, HEADS[kind](start.backbone, frozen_blocks(encoder), learnt))
    return encoder
