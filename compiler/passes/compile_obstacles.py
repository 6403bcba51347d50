"""What keeps `train.compile: auto` from compiling a job's blocks, on any mesh."""

from shardplan.compiler.job import Job
from shardplan.compiler.network import called_blocks
from shardplan.schemas.graph.modules import Experts, Linear, Role
from shardplan.schemas.plan.adapters import ResolvedLora


def compile_obstacle(job: Job) -> str | None:
    """Why compiling is not dependable here: mostly, code that would be compiled again for each length."""
    graph, gpu = job.placing.graph, job.cluster.gpu
    if job.forward.batching != "packed" or graph.own_module:
        return "the model does not run packed"
    if not called_blocks(graph):
        return "the model has no blocks"
    if any(isinstance(module, Linear) and module.role == Role.MIXER for module in graph.modules):
        return "the model has recurrent or convolutional layers"
    if gpu is None:
        return None
    if any(isinstance(each, ResolvedLora) and each.dora for each in job.placing.network.adapters):
        return "peft's DoRA layers would split a block into many graphs"
    if not gpu.fast_kernels:
        return "Triton has no fast kernels for this GPU"
    experts = {module.name for module in graph.modules if isinstance(module, Experts)}
    return None if experts <= set(graph.standard_experts) else "the model runs its experts in its own way"
