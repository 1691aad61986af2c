"""What earlier runs have left in the output folder: this run's result, its unfinished state, or another's."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from cat2real.errors import UserError
from cat2real.feedback import is_leader
from cat2real.model.checkpoints import read_record
from cat2real.model.files import Record, read_file, save_file
from cat2real.training.output import Output, differences

RESUME_VERSION = 3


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
