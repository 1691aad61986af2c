"""Where a stage writes, and when another run's files there stop it."""

from pathlib import Path
from typing import NamedTuple

from cat2real.errors import UserError
from cat2real.model.files import Record
from cat2real.model.peek import plain_values


class Output(NamedTuple):
    """As the stage's flags have it."""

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
    flags = [f"--{name.replace('_', '-')} {'auto' if old[name] is None else old[name]}" for name in changed]
    return ", ".join(flags + (["other code for the method"] if other.get("code") != code else []))
