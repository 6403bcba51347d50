"""The folders of a run's checkpoints: which there are, which to keep, and how they come and go. It needs no torch."""

import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from shardplan.files.checksums import is_unchanged
from shardplan.files.durable import sync
from shardplan.files.formats import parse_record
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.runs import CheckpointRecord

RECORD_FILE = "checkpoint.json"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    record: CheckpointRecord

    @property
    def step(self) -> int:
        return self.record.progress.step


def bad_checkpoint(message: str, hint: str) -> ShardplanError:
    return ShardplanError(codes.BAD_CHECKPOINT.at("output", message, hint))


def none_is_sound(folder: Path, problem: str) -> ShardplanError:
    message = f"no checkpoint in {folder} is sound: {problem}"
    return bad_checkpoint(message, "restore one from a copy, or move that folder away to start again from step 0")


def step_folders(folder: Path) -> list[Path]:
    """The checkpoint folders, complete or not, latest first."""
    found = (each for each in folder.glob("step-*") if re.fullmatch(r"step-[0-9]+", each.name))
    return sorted(found, key=lambda each: -int(each.name.removeprefix("step-")))


def open_checkpoint(folder: Path) -> Checkpoint | str:
    """The checkpoint if it has all of its files at their full size, or else what is wrong. No checksum is taken."""
    name = RECORD_FILE
    try:
        record = parse_record(folder / name, (folder / name).read_bytes(), CheckpointRecord)
        is_own = record and all(Path(each).name == each and each.isprintable() for each in record.file_sizes)
        if record is None or not is_own or not is_unchanged(record) or folder.name != f"step-{record.progress.step}":
            return f"{folder / name} is damaged"
        for name, size in record.file_sizes.items():
            if (found := (folder / name).stat().st_size) != size:
                return f"{folder / name} has {found:,} bytes, not {size:,}"
    except (FileNotFoundError, NotADirectoryError):
        return f"{folder / name} is missing"
    except OSError as error:
        raise bad_checkpoint(f"cannot read {folder}: {error.strerror}", "check the folder's permissions") from None
    return Checkpoint(folder, record)


def complete_checkpoints(folder: Path) -> list[Checkpoint]:
    """Latest first."""
    return [each for each in map(open_checkpoint, step_folders(folder)) if isinstance(each, Checkpoint)]


def best_of(checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    """The one with the lowest loss on the latest evaluation data. `checkpoints` has the latest first."""
    evaluated = [
        (results.eval_loss, results.eval_data, each)
        for each in checkpoints
        if (results := each.record.results) and results.eval_loss is not None
    ]
    comparable = [(loss, each.step, each) for loss, data, each in evaluated if data == evaluated[0][1]]
    return min(comparable)[2] if comparable else None


def _moved_aside(folder: Path, name: str) -> Path:
    names = (name if number == 1 else f"{name}-{number}" for number in count(1))
    return folder.rename(next(each for each in map(folder.with_name, names) if not each.exists()))


def set_aside(folder: Path) -> Path:
    """A damaged checkpoint is kept for the user to look at, under a name that no run reads or removes."""
    return _moved_aside(folder, f"{folder.name}.damaged")


def _remove(checkpoint: Checkpoint) -> None:
    """Renames it first, so that a kill leaves nothing that looks like a damaged checkpoint."""
    folder, own = checkpoint.folder, {RECORD_FILE, *checkpoint.record.file_sizes}
    if own.issuperset(each.name for each in folder.iterdir()):
        shutil.rmtree(_moved_aside(folder, f".{folder.name}.removed"))
        return
    with_users_files = _moved_aside(folder, f"{folder.name}.other-files")
    for name in own:
        (with_users_files / name).unlink()


def partial_folder(folder: Path, step: int) -> Path:
    return folder / f".step-{step}.partial"


def remove_unfinished(folder: Path) -> None:
    """What a kill left in the middle of writing or removing a checkpoint."""
    for each in folder.glob(".step-*"):
        shutil.rmtree(each, ignore_errors=True)


def publish(folder: Path, step: int, keep: int | None, keep_best: bool) -> None:
    """Gives the written checkpoint its name. Older ones are removed only after that, unless `keep` is None."""
    target = folder / f"step-{step}"
    if target.exists():
        replaced = open_checkpoint(target)
        if isinstance(replaced, Checkpoint):
            _remove(replaced)
        else:
            set_aside(target)
    partial_folder(folder, step).rename(target)
    sync(folder)
    checkpoints = complete_checkpoints(folder)
    best = best_of(checkpoints) if keep_best else None
    for each in checkpoints[keep:] if keep else ():
        if each is not best:
            with suppress(OSError):  # the next save tries again
                _remove(each)
