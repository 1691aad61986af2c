"""What earlier runs have left in the output folder: this run's result, its unfinished state, or another's."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from cat2real.errors import UserError
from cat2real.feedback import is_leader
from cat2real.model.checkpoints import read_record
from cat2real.model.files import Record, read_file, save_file
from cat2real.model.peek import plain_values

RESUME_VERSION = 3


def attempts_in(out: Path, stage: int) -> list[Record]:
    """The plain values of the stage's unfinished state and of its result, whichever run they are from."""
    return [record for name in ("resume", "enc") if (record := plain_values(out / f"{name}{stage}.pt"))]


class Earlier:
    """`identity` has the run's fingerprint under `run`, and its `settings` and `code` to say how another differs."""

    def __init__(self, out: Path, stage: int, identity: Record, overwrite: bool, save_every: float) -> None:
        self.checkpoint, self.resume_file = out / f"enc{stage}.pt", out / f"resume{stage}.pt"
        self.identity, self.overwrite, self.save_every = identity, overwrite, save_every
        self.is_finished = not overwrite and self.own(self.checkpoint, read_record) is not None
        self.state = self.own(self.resume_file, partial(read_file, kind="resume file", newest=RESUME_VERSION))

    def own(self, path: Path, read: Callable[[Path], Record]) -> Record | None:
        """What this same run left at `path`. Another run's file stops us, unless it is to be replaced."""
        if not path.exists():
            return None
        try:
            if (content := read(path)).get("run") == self.identity["run"]:
                return content
            reason = f"{path} is from a different run, with {self.difference(content)}"
        except UserError as error:
            reason = str(error)
        if not self.overwrite:
            raise UserError(f"{reason}. Choose another --out, or pass --overwrite")
        return None

    def difference(self, other: Record) -> str:
        old = other.get("settings", {})
        changed = [name for name, value in self.identity["settings"].items() if old.get(name, value) != value]
        flags = [f"--{name.replace('_', '-')} {old[name]}" for name in changed]
        code = ["other code for the method"] if other.get("code") != self.identity["code"] else []
        return ", ".join(flags + code) or "other data or starting weights"

    def save_state(self, state: Record) -> None:
        if is_leader():
            save_file(self.resume_file, "resume file", RESUME_VERSION, self.identity | state)
