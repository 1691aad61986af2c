"""Which parts of a model train: what common.py leaves unfrozen, as --head narrows or extends it."""

from types import ModuleType

from torch import nn

from cat2real.extensions.middle import MiddleHead
from cat2real.feedback import note
from cat2real.model.encoder import Encoder
from cat2real.model.halves import frozen_blocks


def head_for(head: str, has_crops: bool) -> str:
    if head == "attention+middle" and not has_crops:
        note("no training crops, so no middle head: it learns too little from generated images")
        return "attention"
    return head


def trainable_encoder(start: Encoder, method: ModuleType, train_blocks: int | None, head: str) -> Encoder:
    """It shares the backbone of `start`, and has no finish: that is fitted anew after stage 3."""
    encoder = Encoder(start.backbone)
    method.freeze_lower_half(encoder, train_blocks)
    if head != "whole" and start.backbone.kind == "siglip_vision_model":  # only where to look, and what to take
        for name, weights in nn.ModuleList(start.backbone.head).named_parameters():
            weights.requires_grad_(weights.requires_grad and ("probe" in name or "in_proj" in name))
    if head == "attention+middle":
        return Encoder(start.backbone, MiddleHead(start.backbone, frozen_blocks(encoder), start.pooling.state_dict()))
    return encoder
