"""Several processes under torchrun. With one process, each function here does nothing."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Item = TypeVar("Item")


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    if process_count() == 1:
        yield
        return
    if on_cuda := device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_cuda else "gloo", timeout=timedelta(hours=2))
    yield
    dist.barrier()
    dist.destroy_process_group()


def my_share(items: Sequence[Item]) -> Sequence[Item]:
    """This process's stretch of the items. It may be empty."""
    if not dist.is_initialized():
        return items
    process, processes = dist.get_rank(), dist.get_world_size()
    return items[len(items) * process // processes : len(items) * (process + 1) // processes]


def gather(item: Item) -> list[Item]:
    """Every process's item, in their order."""
    if not dist.is_initialized():
        return [item]
    items = [item] * dist.get_world_size()
    dist.all_gather_object(items, item)
    return items


def from_leader(item: Item) -> Item:
    """The first process's item, in every process."""
    items = [item]
    if dist.is_initialized():
        dist.broadcast_object_list(items)
    return items[0]


def add_up(tensors: Iterable[Tensor]) -> None:
    """Replace each tensor with its sum over the processes."""
    if dist.is_initialized():
        for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
            work.wait()
