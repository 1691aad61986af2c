"""Arrays on disk, within one budget for all models and processes. A speed-up: skip it at first.

A cache that is damaged, full or cannot be written only costs time.
"""

import shutil
import sqlite3
import struct
import threading
import zlib
from contextlib import suppress
from pathlib import Path

import diskcache
import numpy as np

from cat2real.data.downloads import cache_folder
from cat2real.feedback import note

HEADER = struct.Struct("<I4s4I")  # checksum, type, and the sides padded with 0
FAULTS = OSError, sqlite3.Error, diskcache.Timeout


class BytesOnly(diskcache.Disk):
    """diskcache would unpickle what it finds, and a cache folder may be shared."""

    def get(self, key: object, raw: bool) -> object:
        return super().get(key, raw) if raw else ""  # none of our keys is pickled

    def fetch(self, mode: int, filename: str, value: object, read: bool) -> object:
        return None if mode == diskcache.core.MODE_PICKLE else super().fetch(mode, filename, value, read)


class Cache:
    """One model's entries. Other models' make room; once this one fills the budget, it adds no more.

    Training reads its images in rounds, so evicting its own old entries would leave it with no hits at all.
    """

    def __init__(self, model: str, gigabytes: float, folder: str = "tensors") -> None:
        self.model, self.budget = model, gigabytes * 1e9
        self.disk = open_disk(cache_folder() / folder)
        self.writing = threading.Lock()
        self.is_tidy = self.is_full = False

    def get(self, key: str) -> np.ndarray | None:
        if self.disk is not None:
            with suppress(*FAULTS, TypeError, ValueError, struct.error):
                return from_bytes(self.disk.get(self.model + key), self.model + key)
        return None

    def put(self, key: str, array: np.ndarray, spare: int = 0) -> bool:
        """Unless that would leave less than `spare` bytes of the budget."""
        if self.disk is None or self.is_full:
            return False
        content = to_bytes(array, self.model + key)
        with self.writing, suppress(*FAULTS):
            if not self.is_tidy:
                self.disk.check(fix=True, retry=True)  # deletes what killed runs, and file managers, have left
                self.is_tidy = True
            with self.disk.transact(retry=True):  # so that processes do not spend the same room twice
                fits = make_room(self.disk, self.budget - len(content) - spare, self.model)
                self.is_full = not (fits or spare)
                return fits and self.disk.set(self.model + key, content, tag=self.model)
        return False


def open_disk(folder: Path) -> diskcache.Cache | None:
    """With a plain journal, since SQLite's write-ahead log does not work on NFS."""
    for _ in range(2):
        try:
            options = dict(eviction_policy="none", disk_min_file_size=0, tag_index=True, sqlite_mmap_size=0)
            return diskcache.Cache(str(folder), disk=BytesOnly, sqlite_journal_mode="truncate", **options)
        except (OSError, sqlite3.OperationalError) as error:
            note(f"the cache {folder} cannot be used ({error}), which costs time: set CAT2REAL_CACHE to another folder")
            return None
        except sqlite3.DatabaseError:  # its table of contents is damaged
            shutil.rmtree(folder, ignore_errors=True)
    return None


def make_room(disk: diskcache.Cache, most: float, model: str) -> bool:
    """Delete other models' entries, the oldest model's first, until at most `most` bytes are left."""
    keys = iter(disk)
    while disk.reset("size") > most:
        if not (other := next((key for key in keys if key and not str(key).startswith(model)), None)):
            return False
        disk.evict(other[: len(model)])
        keys = iter(disk)
    return True


def to_bytes(array: np.ndarray, key: str) -> bytes:
    content = HEADER.pack(0, array.dtype.str.encode(), *(*array.shape, 0, 0, 0)[:4])[4:] + array.tobytes()
    return checksum(content, key).to_bytes(4, "little") + content


def from_bytes(content: bytes, key: str) -> np.ndarray | None:
    stored, kind, *sides = HEADER.unpack_from(content)
    if stored != checksum(memoryview(content)[4:], key):
        return None
    return (
        np.frombuffer(content, kind.rstrip(b"\0").decode(), offset=HEADER.size).reshape([s for s in sides if s]).copy()
    )


def checksum(content: bytes | memoryview, key: str) -> int:
    return zlib.crc32(content, zlib.crc32(key.encode()))
