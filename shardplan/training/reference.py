"""The reference model's log-probabilities. The sharded model computes them itself, before any step has changed it."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from shardplan.compiler.identity import digest, settings_outside_job_id
from shardplan.data.examples import StepBatch
from shardplan.data.preference_files import PreferenceData
from shardplan.data.preferences import Preference
from shardplan.files.checksums import checksum_of
from shardplan.files.paths import under
from shardplan.files.saved_adapters import adapter_weights_file
from shardplan.runtime.parallel.control import on_first_rank, say
from shardplan.runtime.sharded import ShardedModel
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.training.evaluation import in_portions
from shardplan.training.objectives import objective_for
from shardplan.training.objectives.answers import AnswerObjective
from shardplan.training.output import Output, in_use
from shardplan.training.passes import log_ratios
from shardplan.training.reference_files import References, read_references, write_references
from shardplan.training.step_loop import RunData

_SECONDS_BETWEEN_SAVES = 60


def reference_log_probs(
    sharded: ShardedModel, objective: AnswerObjective, batch: StepBatch[Preference]
) -> torch.Tensor:
    """A collective: (examples, 2), of both answers of a pair, or of KTO's answer and its mismatched pair."""
    batches = (batch, batch.mismatched) if batch.mismatched else (batch,)
    return torch.cat([log_ratios(sharded, objective, each) for each in batches], dim=1).cpu()


def _starting_weights(sharded: ShardedModel, plan_folder: Path) -> str:
    """A digest of what decides them and is not in the job id."""
    plan = sharded.plan
    folders = sorted({each.init_from for each in plan.adapters if each.init_from})
    adapters = [checksum_of(adapter_weights_file(under(plan_folder, each))) for each in folders]
    return digest([sharded.base_weights and sharded.base_weights.digest, adapters, settings_outside_job_id(plan)])


class _ReferencePass:
    """Every method is a collective."""

    def __init__(self, sharded: ShardedModel, plan_folder: Path, earlier: Sequence[Path]) -> None:
        """`earlier` are the files of the run that is resumed. It keeps the reference that it began with."""
        objective = objective_for(sharded)
        assert isinstance(objective, AnswerObjective)
        self._sharded, self._objective = sharded, objective
        self._model = on_first_rank(partial(_starting_weights, sharded, plan_folder))
        self._began_with = on_first_rank(
            lambda: next((each.model for each in map(read_references, earlier) if each), self._model)
        )

    def _stored(self, file: Path, examples: int, data_digest: str) -> References:
        data = digest([self._sharded.plan.job_id, data_digest])
        found = on_first_rank(partial(read_references, file))
        if found and (found.data, found.model) == (data, self._began_with):
            return found
        return References(np.full((examples, 2), np.nan, np.float32), data, self._began_with)

    def _compute(self, file: Path, data: PreferenceData, references: References, missing: Sequence[int]) -> None:
        done, saved_at = 0, time.monotonic()

        def save_if_due() -> None:
            nonlocal saved_at
            if done == len(missing) or time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                write_references(file, references)
                saved_at = time.monotonic()
                say(f"reference log-probabilities: {done:,}/{len(missing):,} {file.stem} examples")

        for examples in in_portions(missing, self._sharded.plan.training):
            values = reference_log_probs(self._sharded, self._objective, data.batch(examples))
            if not values.isfinite().all():
                message = "the model that training starts from gives log-probabilities that are not finite"
                raise ShardplanError(codes.DIVERGED.at("model.source", message, "check its weights"))
            references.values[list(examples)] = values.numpy()
            done += len(examples)
            on_first_rank(save_if_due)

    def fill(self, file: Path, data: object, data_digest: str, needed: Sequence[int]) -> PreferenceData:
        assert isinstance(data, PreferenceData)
        references = self._stored(file, len(data), data_digest)
        missing = np.intersect1d(needed, np.flatnonzero(np.isnan(references.values[:, 0]))).tolist()
        if missing and references.model != self._model:
            message = f"the weights that this run started from have changed, and {file} lacks some of their results"
            raise in_use(message, "put the earlier adapter back in init_from, or choose another output folder")
        if missing:
            say(f"computing the reference log-probabilities of {len(missing):,} {file.stem} examples")
            self._compute(file, data, references, missing)
        return data.with_references(references.values)


def with_references(
    sharded: ShardedModel, plan_folder: Path, output: Output, data: RunData, is_resumed: bool
) -> RunData:
    """A collective. Call it before a checkpoint is restored. It computes only what the run needs and has not stored."""
    training, evaluation = (output.references / f"{name}.safetensors" for name in ("training", "evaluation"))
    reference_pass = _ReferencePass(sharded, plan_folder, earlier=(training, evaluation) if is_resumed else ())
    examples = reference_pass.fill(training, data.examples, data.digest, data.order.examples_in_run())
    if data.held_out is None:
        return replace(data, examples=examples)
    held_out_digest = f"{data.digest} {data.held_out_digest}"
    held_out = reference_pass.fill(evaluation, data.held_out, held_out_digest, range(len(data.held_out)))
    return replace(data, examples=examples, held_out=held_out)
