"""`index` and `predict` under torchrun: the first process runs the command, and the others help with its images."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from cat2real.feedback import is_leader
from cat2real.model.embedding import Embedded, joined
from cat2real.model.processes import from_leader, gather, my_share, process_count, process_group

Job = Callable[[Sequence[Any]], Any]


class Crew:
    """Every process makes one with the same jobs. With one process, it simply does them."""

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
def crew_of(device: torch.device, **jobs: Job) -> Iterator[Crew]:
    """Only the first process enters the block. The others work for it until it leaves, and then exit."""
    with process_group(device):
        crew = Crew(**jobs)
        if is_leader():
            try:
                yield crew
            finally:
                from_leader(None)
        else:
            while order := from_leader(None):
                crew.do_share(*order)
    if not is_leader():
        raise SystemExit
