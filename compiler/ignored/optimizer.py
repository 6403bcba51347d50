"""The keys of `train.optimizer` that the plan goes without."""

from collections.abc import Iterator

from shardplan.compiler.ignored.wording import cannot_honour, without_effect
from shardplan.compiler.job import Job
from shardplan.compiler.passes.optimizer import left_to_adamw
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.optimizers import Muon


def ignored_optimizer_settings(job: Job) -> Iterator[Diagnostic]:
    optimizer, network = job.training.optimizer, job.placing.network
    if not optimizer.master_weights and job.dtypes.compute == "fp32":
        yield without_effect("train.optimizer.master_weights", "the weights are in fp32, as the job's precision is")
    plain = left_to_adamw(optimizer, network, job.placing.graph)
    if plain and all(weight.name in plain for weight in network.weights if weight.trainable):
        if isinstance(optimizer, Muon):
            yield cannot_honour("train.optimizer.name", "this job trains no hidden matrix, so AdamW updates all")
        else:
            yield without_effect("train.optimizer.name", "small tensors and embeddings keep AdamW's full state")
