"""A run's output folder: whose it is, and how far it got."""

import hashlib
import json
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from shardplan.compiler.identity import JobSettings
from shardplan.files.durable import replace_text, writing
from shardplan.files.formats import parse_record, to_json
from shardplan.runtime.parallel.control import on_first_rank, rank_where
from shardplan.runtime.saving.checkpoints import step_folders
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.graph.sources import HubSource
from shardplan.schemas.plan import Plan
from shardplan.schemas.runs import RunRecord
from shardplan.schemas.spec.data import HUB_PREFIX

# For an earlier run's ranks to be gone, and for a network file system to show a new file.
SECONDS_TO_SETTLE = 10.0
_MOST_DIFFERENCES_SHOWN = 4


def in_use(message: str, hint: str = "choose another output folder") -> ShardplanError:
    return ShardplanError(codes.OUTPUT_IN_USE.at("output", message, hint))


def _flattened(value: object, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flattened(inner, f"{path}.{key}" if path else key)
    elif value is not None:
        text = value if isinstance(value, str) else json.dumps(value)
        yield path, text if len(text) <= 100 else f"#{hashlib.sha256(text.encode()).hexdigest()[:12]}"


def job_of(plan: Plan, plan_folder: Path, output: Path) -> RunRecord:
    """The settings that the job id hashes, each under its place in the spec."""

    def from_output(path: str) -> str:
        is_remote = path.startswith((HUB_PREFIX, "~/"))
        return path if is_remote else os.path.relpath((plan_folder / path).resolve(), output.resolve())

    settings, source = JobSettings.of(plan).content(), plan.model.source
    settings["model"] = {
        "source": f"{source.id}@{source.revision}" if isinstance(source, HubSource) else from_output(source.path),
        "init": plan.model.init,
        "config": plan.model.config,
    }
    adapters = settings.pop("adapters")
    settings["adapter"] = adapters[0] if len(adapters) == 1 else dict(enumerate(adapters))
    settings["train"] = settings.pop("training")
    data = settings["data"]
    data["path"] = from_output(data["path"])
    data["max_length"] = settings["train"].pop("max_length")
    data["eval"] = {"fraction": data.pop("held_out")}
    return RunRecord(job_id=plan.job_id, settings=dict(_flattened(settings, "")))


def _difference(theirs: RunRecord, mine: RunRecord) -> str | None:
    if theirs.job_id == mine.job_id:
        is_same = mine.tokens is None or theirs.tokens == mine.tokens
        return None if is_same else "the data's rows or the tokenizer have changed"
    found = [
        f"{key} was {theirs.settings.get(key, 'not set')} and is {mine.settings.get(key, 'not set')}"
        for key in {**theirs.settings, **mine.settings}
        if theirs.settings.get(key) != mine.settings.get(key)
    ]
    more = len(found) - _MOST_DIFFERENCES_SHOWN
    shown = "; ".join(found[:_MOST_DIFFERENCES_SHOWN]) + (f"; and {more} more" if more > 0 else "")
    return shown or "the spec writes the path of the model or the data in another way"


@dataclass(frozen=True)
class Output:
    folder: Path

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def checkpoints(self) -> Path:
        return self.folder / "checkpoints"

    @property
    def metrics(self) -> Path:
        return self.folder / "metrics.jsonl"

    @property
    def tensorboard(self) -> Path:
        return self.folder / "tensorboard"

    @property
    def tokens(self) -> Path:
        return self.folder / ".tokens"

    def _shows(self, mark: str) -> bool:
        deadline = time.monotonic() + SECONDS_TO_SETTLE
        while time.monotonic() < deadline:
            with suppress(OSError):
                if (self.folder / ".started").read_text() == mark:
                    return True
            time.sleep(0.1)
        return False

    @contextmanager
    def locked(self) -> Iterator[None]:
        """A collective. Keeps other runs out, and makes sure that every rank sees the same folder."""

        def take() -> str:
            with writing(self.folder):
                self.tokens.mkdir(parents=True, exist_ok=True)
                try:
                    with suppress(NotImplementedError):  # some cluster file systems have no locks
                        stack.enter_context(FileLock(self.folder / ".lock", timeout=SECONDS_TO_SETTLE))
                except Timeout:
                    raise in_use(f"another run is writing to {self.folder}", "wait for it, or stop it") from None
            replace_text(self.folder / ".started", mark := uuid.uuid4().hex)
            return mark

        with ExitStack() as stack:
            if (rank := rank_where(not self._shows(on_first_rank(take)))) is not None:
                message = f"rank {rank} does not see what rank 0 wrote to {self.folder}"
                hint = "put output on a file system that all nodes share"
                raise ShardplanError(codes.OUTPUT_NOT_SHARED.at("output", message, hint))
            yield

    def _job(self) -> RunRecord | None:
        file = self.folder / "job.json"
        with suppress(OSError):
            return parse_record(file, file.read_bytes(), RunRecord)
        return None

    def require_free_for(self, mine: RunRecord) -> None:
        """Refuses a folder that holds results of another job. One that never saved anything can be taken over."""
        theirs, has_results = self._job(), self.model.exists() or bool(step_folders(self.checkpoints))
        if theirs is None and (has_results or self.metrics.exists() or (self.folder / "job.json").exists()):
            raise in_use(f"{self.folder} holds results, and no job.json that says they are this job's")
        if theirs and has_results and (difference := _difference(theirs, mine)):
            raise in_use(f"{self.folder} holds the results of another job: {difference}")

    def claim(self, mine: RunRecord) -> None:
        self.require_free_for(mine)
        replace_text(self.folder / "job.json", to_json(mine))

    def exported_step(self) -> int:
        with suppress(OSError, ValueError):
            return int((self.folder / "exported_step").read_text()) if self.model.exists() else 0
        return 0

    def record_export(self, step: int) -> None:
        replace_text(self.folder / "exported_step", f"{step}\n")
