"""What earlier runs have left in the output folder: this run's result, its unfinished state, or another's."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from cat2real.errors import UserError
from cat2real.feedback import is_leader
from cat2real.model.checkpoints import read_record
from cat2real.model.files import Record, read_file, save_file
from cat2real.model.peek import plain_values

RESUME_VERSION = 3


class Output(NamedTuple):
    """Where a stage writes, as its flags have it."""

    folder: Path
    stage: int
    overwrite: bool
    save_every: float

    @property
    def checkpoint(self) -> Path:
        return self.folder / f"enc{self.stage}.pt"

    @property
    def resume_file(self) -> Path:
        return self.folder / f"resume{self.stage}.pt"

    def attempts(self) -> dict[Path, Record]:
        """The plain values of the stage's result and of its unfinished state, whichever run they are from."""
        return {path: record for path in (self.checkpoint, self.resume_file) if (record := plain_values(path))}

    def check_settings(self, settings: Record, code: str) -> None:
        """What can be told before the survey, which takes long and may choose another head."""
        settled = {name: value for name, value in settings.items() if name != "head"}
        for path, other in self.attempts().items():
            if "settings" in other and (changes := differences(other, settled, code)):
                self.refuse(f"{path} is from a different run, with {changes}")

    def refuse(self, reason: str) -> None:
        """Another run's file stops us, unless it is to be replaced."""
        if not self.overwrite:
            raise UserError(f"{reason}. Choose another --out, or pass --overwrite")


def differences(other: Record, settings: Record, code: str) -> str:
    old = other.get("settings", {})
    changed = [name for name, value in settings.items() if old.get(name, value) != value]
    flags = [f"--{name.replace('_', '-')} {old[name]}" for name in changed]
    return ", ".join(flags + (["other code for the method"] if other.get("code") != code else []))


class Earlier:
    """`identity` has the run's fingerprint under `run`, and its `settings` and `code` to say how another differs."""

    def __init__(self, output: Output, identity: Record) -> None:
        self.output, self.identity = output, identity
        self.is_finished = not output.overwrite and self.own(output.checkpoint, read_record) is not None
        self.state = self.own(output.resume_file, partial(read_file, kind="resume file", newest=RESUME_VERSION))

    def own(self, path: Path, read: Callable[[Path], Record]) -> Record | None:
        """What this same run left at `path`."""
        if not path.exists():
            return None
        try:
            if (content := read(path)).get("run") == self.identity["run"]:
                return content
            changes = differences(content, self.identity["settings"], self.identity["code"])
            reason = f"{path} is from a different run, with {changes or 'other data or starting weights'}"
        except UserError as error:
            reason = str(error)
        self.output.refuse(reason)
        return None

    def save_state(self, state: Record) -> None:
        if is_leader():
            save_file(self.output.resume_file, "resume file", RESUME_VERSION, self.identity | state)
