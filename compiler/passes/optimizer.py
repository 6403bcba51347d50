"""The optimizer's settings, and the group of each trained parameter."""

from collections import defaultdict

from shardplan.compiler.adapters import is_full_fine_tuning
from shardplan.compiler.network import Network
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


def parameter_groups(optimizer: Optimizer, network: Network) -> tuple[ParameterGroup, ...]:
    """Weight decay applies to matrices. Vectors, such as norms and biases, do not decay, and nor do token rows."""
    by_decay: dict[float, list[str]] = defaultdict(list)
    for weight in network.weights:
        if weight.trainable:
            decays = len(weight.shape) > 1 and not isinstance(weight.origin, RowsOf)
            decay = optimizer.weight_decay if decays else 0.0
            by_decay[decay].append(weight.name)
    return tuple(ParameterGroup(weight_decay=decay, parameters=tuple(names)) for decay, names in by_decay.items())
