"""A run's output folder: its files, its lock, and the job that it belongs to."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from shardplan.files.checkpoint_folders import complete_checkpoints, none_is_sound, open_checkpoint, step_folders
from shardplan.files.durable import replace_text, writing
from shardplan.files.export_folders import require_replaceable
from shardplan.files.formats import parse_record, to_json
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.runs import Progress, Results, RunRecord
from shardplan.training.job_record import describe_difference, experts_hint

# How long to wait for an earlier run's ranks to exit, and for a network file system to show a new file.
SECONDS_TO_SETTLE = 10.0


def in_use(message: str, hint: str = "choose another output folder") -> ShardplanError:
    return ShardplanError(codes.OUTPUT_IN_USE.at("output", message, hint))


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
    def mlflow(self) -> Path:
        return self.folder / "mlruns"

    @property
    def mlflow_id(self) -> Path:
        return self.folder / "mlflow_run_id"

    @property
    def wandb_id(self) -> Path:
        return self.folder / "wandb_run_id"

    @property
    def tokens(self) -> Path:
        return self.folder / ".tokens"

    @property
    def references(self) -> Path:
        return self.folder / "reference"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out. One process of a job takes it."""
        from filelock import FileLock, Timeout  # which `check` need not wait for

        with ExitStack() as stack:
            with writing(self.folder):
                self.tokens.mkdir(parents=True, exist_ok=True)
                try:
                    with suppress(NotImplementedError):  # some cluster file systems have no locks
                        stack.enter_context(FileLock(self.folder / ".lock", timeout=SECONDS_TO_SETTLE))
                except Timeout:
                    raise in_use(f"another run is writing to {self.folder}", "wait for it, or stop it") from None
            yield

    def job(self) -> RunRecord | None:
        file = self.folder / "job.json"
        with suppress(OSError):
            return parse_record(file, file.read_bytes(), RunRecord)
        return None

    def _has_results(self) -> bool:
        return self.model.exists() or bool(step_folders(self.checkpoints))

    def require_same_settings(self, current: RunRecord) -> RunRecord | None:
        """Refuses a folder with the results of another job id. Returns the record of its results, if it has any."""
        recorded = self.job()
        has_results = self._has_results()
        if recorded is None and (has_results or self.metrics.exists() or (self.folder / "job.json").exists()):
            raise in_use(f"{self.folder} holds results, and no job.json that says they are this job's")
        if recorded and has_results and recorded.job_id != current.job_id:
            self._require_no_difference(recorded, current)
        return recorded if has_results else None

    def _require_no_difference(self, recorded: RunRecord, current: RunRecord) -> None:
        if difference := describe_difference(recorded, current):
            message, hint = (
                f"{self.folder} holds the results of another job: {difference}",
                experts_hint(recorded, current),
            )
            raise in_use(message, hint) if hint else in_use(message)

    def claim(self, current: RunRecord) -> None:
        """A folder in which nothing was saved can be reused by another job."""
        if recorded := self.require_same_settings(current):
            self._require_no_difference(recorded, current)
        else:
            replace_text(self.folder / "job.json", to_json(current))

    def exported_step(self) -> int:
        with suppress(OSError, ValueError):
            return int((self.folder / "exported_step").read_text()) if self.model.exists() else 0
        return 0

    def latest_progress(self) -> Progress:
        """Of the latest checkpoint that has all its files."""
        return next((each.record.progress for each in complete_checkpoints(self.checkpoints)), Progress())

    def latest_results(self) -> Results:
        """Of the same checkpoint."""
        return next((each.record.results for each in complete_checkpoints(self.checkpoints)), None) or Results()

    def require_resumable(self, done: Progress, is_past_the_end: bool) -> None:
        """For a run that has steps or its export still to do."""
        if is_past_the_end:
            message = f"{self.folder} has a checkpoint at step {done.step}, past the end of this plan"
            raise in_use(message, "lengthen the run, or choose another folder")
        if not done.step and (folders := step_folders(self.checkpoints)):
            raise none_is_sound(self.checkpoints, str(open_checkpoint(folders[0])))
        if not done.step and self.exported_step():
            raise in_use(f"{self.folder} holds a finished model but no longer its checkpoint, so it cannot go on")
        require_replaceable(self.model)

    def record_export(self, step: int) -> None:
        replace_text(self.folder / "exported_step", f"{step}\n")
