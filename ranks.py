"""Several processes under torchrun. With one process, each function here does nothing."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from encoder import default_device

Item = TypeVar("Item")


@contextmanager
def process_group() -> Iterator[None]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield
        return
    if cuda := torch.cuda.is_available():
        torch.cuda.set_device(default_device())
    dist.init_process_group("cpu:gloo,cuda:nccl" if cuda else "gloo", timeout=timedelta(hours=2))
    yield
    dist.barrier()
    dist.destroy_process_group()


def my_share(items: Sequence[Item]) -> Sequence[Item]:
    """This process's stretch of the items. It may be empty."""
    if not dist.is_initialized():
        return items
    rank, world = dist.get_rank(), dist.get_world_size()
    return items[len(items) * rank // world : len(items) * (rank + 1) // world]


def gather(item: Item) -> list[Item]:
    """Every process's item, in order of rank."""
    if not dist.is_initialized():
        return [item]
    items = [item] * dist.get_world_size()
    dist.all_gather_object(items, item)
    return items


def add_up(tensors: Iterable[Tensor]) -> None:
    """Replace each tensor with its sum over the processes."""
    if dist.is_initialized():
        for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
            work.wait()
