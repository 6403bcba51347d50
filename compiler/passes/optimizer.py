"""The optimizer's settings, and the group of each trained parameter."""

from collections import defaultdict

from shardplan.compiler.adapters import is_full_fine_tuning
from shardplan.compiler.network import Network, Weight
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.modules import Experts
from shardplan.schemas.names import parent_of
from shardplan.schemas.optimizers import Optimizer, ParameterGroup
from shardplan.schemas.origins import RowsOf
from shardplan.schemas.spec import Spec

FULL_LR = 2e-5
ADAPTER_LR = 1e-4


def resolve_optimizer(spec: Spec) -> Optimizer:
    """The spec's optimizer, with its learning rate filled in."""
    optimizer = spec.train.optimizer
    if optimizer.lr is not None:
        return optimizer
    lr = FULL_LR if is_full_fine_tuning(spec) else ADAPTER_LR
    return type(optimizer)(**optimizer.fields_except("lr"), lr=lr)


def decaying_weights(network: Network, graph: ModelGraph) -> set[str]:
    """Weight decay applies to matrices. Vectors, such as norms and biases, do not decay, and nor do token rows."""
    experts = {module.name: module.count for module in graph.modules if isinstance(module, Experts)}

    def is_matrix(weight: Weight) -> bool:
        # Fused experts stack their weights on dim 0, so there a weight of two dims is a vector for each expert.
        is_stacked = weight.shape[:1] == (experts.get(parent_of(weight.name)),)
        return len(weight.shape) > (2 if is_stacked else 1)

    trained = (weight for weight in network.weights if weight.trainable)
    return {weight.name for weight in trained if is_matrix(weight) and not isinstance(weight.origin, RowsOf)}


def parameter_groups(optimizer: Optimizer, network: Network, graph: ModelGraph) -> tuple[ParameterGroup, ...]:
    decaying = decaying_weights(network, graph) if optimizer.weight_decay else set()
    by_decay: dict[float, list[str]] = defaultdict(list)
    for weight in network.weights:
        if weight.trainable:
            by_decay[optimizer.weight_decay if weight.name in decaying else 0.0].append(weight.name)
    return tuple(ParameterGroup(weight_decay=decay, parameters=tuple(names)) for decay, names in by_decay.items())
