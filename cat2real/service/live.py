"""The recognizer as of the last sync, and the one thread that runs its encoder for all requests."""

import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cat2real.data.images import Source, file_stamp
from cat2real.errors import UserError
from cat2real.feedback import note
from cat2real.model.embedding import Embedded
from cat2real.recognition.index_file import metadata_of
from cat2real.recognition.recognizer import Recognizer

BATCH = 64  # images; more requests wait for the next one
PATIENCE = 0.012  # seconds to wait for one more request: clients that were answered together come back together


class Live:
    def __init__(self, recognizer: Recognizer) -> None:
        self.recognizer, self.seen, self.opening = recognizer, "", threading.Lock()

    def current(self) -> Recognizer:
        """If the index cannot be opened anew, the catalog that is in memory goes on answering."""
        with self.opening:
            try:
                if (stamps := self.stamps()) != self.seen:
                    self.seen = stamps
                    if metadata_of(self.recognizer.index) != self.recognizer.metadata:
                        self.recognizer = self.recognizer.reopened()
                        note(f"now serving {len(self.recognizer.gallery.names)} products")
            except UserError as error:
                note(f"still serving the earlier catalog: {error}")
            return self.recognizer

    def stamps(self) -> str:
        index: Path = self.recognizer.index
        return file_stamp(str(index)) if index.exists() else self.seen


class Job(NamedTuple):
    sources: Sequence[Source]
    future: Future[tuple[Recognizer, Embedded]]


class Batcher:
    """Requests that arrive while a batch runs make up the next one."""

    def __init__(self, live: Live) -> None:
        self.live, self.waiting = live, queue.SimpleQueue[Job]()
        threading.Thread(target=self.work, daemon=True).start()

    def submit(self, sources: Sequence[Source]) -> Future[tuple[Recognizer, Embedded]]:
        """The vectors, and the recognizer whose model has made them."""
        self.waiting.put(job := Job(sources, Future()))
        return job.future

    def work(self) -> None:
        while True:
            jobs = [self.waiting.get()]
            with suppress(queue.Empty):
                while sum(len(job.sources) for job in jobs) < BATCH:
                    jobs.append(self.waiting.get(timeout=PATIENCE))
            self.run([job for job in jobs if job.future.set_running_or_notify_cancel()])

    def run(self, jobs: list[Job]) -> None:
        try:
            recognizer = self.live.current()
            vectors, errors = recognizer.embedder.embed([source for job in jobs for source in job.sources])
        except Exception as error:  # it belongs to these requests, and this thread must go on
            for job in jobs:
                job.future.set_exception(error)
            return
        start = 0
        for job in jobs:
            stop = start + len(job.sources)
            own = {i - start: error for i, error in errors.items() if start <= i < stop}
            job.future.set_result((recognizer, Embedded(vectors[start:stop], own)))
            start = stop
