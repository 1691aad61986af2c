"""Several processes under torchrun. With one process, each function here does nothing."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from cat2real.feedback import is_leader
from cat2real.model.embedding import Embedded, joined

Item = TypeVar("Item")
PATIENCE = timedelta(days=30)  # the first process may download a whole catalog. If one dies, torchrun ends the others
Job = Callable[[Sequence[Any]], Any]


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    if process_count() == 1:
        yield
        return
    if on_cuda := device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_cuda else "gloo", timeout=PATIENCE)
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
        pairs = [(tensor, tensor if tensor.is_cuda else tensor.cpu()) for tensor in tensors]  # gloo knows no MPS
        for work in [dist.all_reduce(sent, async_op=True) for _, sent in pairs]:
            work.wait()
        for tensor, sent in pairs:
            tensor.copy_(sent)


class ProcessGroup:
    """For `index` and `predict`: the first process runs the command, and the others help with its images.

    Every process makes one with the same jobs. With one process, it simply does them.
    """

    def __init__(self, **jobs: Job) -> None:
        self.jobs, self.size = jobs, process_count()

    def run(self, name: str, items: Sequence[Any], **options: Any) -> list[Any]:
        """Each process's result for its share of the items, in order."""
        results = self.do_share(*from_leader((name, items, options)))
        if error := next((result for result in results if isinstance(result, Exception)), None):
            raise error
        return results

    def do_share(self, name: str, items: Sequence[Any], options: dict[str, Any]) -> list[Any]:
        try:
            result = self.jobs[name](my_share(items), **options)
        except Exception as error:  # the first process reports it, and nobody is left waiting
            result = error
        return gather(result)

    def embed(self, pictures: Sequence[Any], **options: Any) -> Embedded:
        """As the job of that name would answer, which is an Embedder's."""
        return joined(self.run("embed", pictures, **options))


@contextmanager
def led_group(device: torch.device, **jobs: Job) -> Iterator[ProcessGroup]:
    """Only the first process enters the block. The others work for it until it leaves, and then exit."""
    with process_group(device):
        group = ProcessGroup(**jobs)
        if is_leader():
            try:
                yield group
            finally:
                from_leader(None)
        else:
            while order := from_leader(None):
                group.do_share(*order)
    if not is_leader():
        raise SystemExit
