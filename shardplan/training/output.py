"""A run's output folder: whose it is, how far it got, and its metrics."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from shardplan.runtime.checkpoints import saved_steps
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError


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

    def tokens(self, data_digest: str) -> Path:
        return self.folder / ".tokens" / f"{data_digest[:32]}.arrow"

    def claim(self, job_id: str, data_digest: str) -> None:
        """Refuses a folder that holds results of another job. One that never saved anything can be taken over."""
        record, mine = self.folder / "job.json", {"job_id": job_id, "data": data_digest}
        try:
            self.tokens(data_digest).parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / ".tokens" / "job.lock"):
                theirs = json.loads(record.read_text()) if record.exists() else {}
                if theirs == mine:
                    return
                if self.model.exists() or saved_steps(self.checkpoints) or (not theirs and self.metrics.exists()):
                    difference = (
                        "other data or another tokenizer" if theirs.get("job_id") == job_id else "other settings"
                    )
                    message = f"{self.folder} holds the results of a job with {difference}"
                    raise ShardplanError(codes.OUTPUT_IN_USE.at("output", message, "choose another output folder"))
                record.write_text(json.dumps(mine) + "\n")
        except (OSError, ValueError) as error:
            message = f"cannot use {self.folder}: {error}"
            raise ShardplanError(codes.FILE_UNWRITABLE.at("output", message, "choose another output folder")) from None

    def exported_step(self) -> int:
        record = self.folder / "exported_step"
        return int(record.read_text() or 0) if self.model.exists() and record.exists() else 0

    def record_export(self, step: int) -> None:
        (self.folder / "exported_step").write_text(f"{step}\n")

    def keep_metrics_through(self, step: int) -> None:
        """Steps after the checkpoint will run again."""
        with self.metrics.open("a+b") as file:
            file.seek(0)
            file.truncate(sum(len(file.readline()) for _ in range(step)))

    def log(self, metrics: Mapping[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with self.metrics.open("a") as file:
            file.write(json.dumps(finite) + "\n")
