"""Shortcuts in the forward pass. Each leaves the vector and its gradient as they were."""

import ctypes
import platform
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn


def class_token_only(last_block: nn.Module) -> None:
    """DINO and CLIP pool the class token. In the last block, the others only serve as keys and values."""

    def for_first_token(forward: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
        return forward(tokens[:, :1]).repeat(1, tokens.shape[1], 1)

    for name, module in last_block.named_modules():
        if name.endswith(("q_proj", "o_proj", "out_proj", "mlp")):
            module.forward = partial(for_first_token, module.forward)


def single_probe(attention: nn.MultiheadAttention) -> None:
    """SigLIP pools with one learnt probe. Project the probe and the result, not every token."""

    def forward(probe: Tensor, tokens: Tensor, _: Tensor) -> tuple[Tensor]:
        heads, width = attention.num_heads, attention.head_dim
        to_query, to_key, to_value = attention.in_proj_weight.view(3, heads, width, -1)
        query_bias, _, value_bias = attention.in_proj_bias.view(3, heads, width)
        query = (to_query @ probe[0, 0] + query_bias) / width**0.5
        weights = (tokens @ torch.einsum("hw,hwd->dh", query, to_key)).mT.softmax(dim=-1)
        values = torch.einsum("bhd,hwd->bhw", weights @ tokens, to_value) + value_bias
        return (attention.out_proj(values.flatten(1))[:, None],)

    attention.forward = forward  # type: ignore[method-assign, assignment]


def keep_freed_memory() -> None:
    """glibc hands every large tensor back to the kernel and faults it in again. Keep 1 GB."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 27)
