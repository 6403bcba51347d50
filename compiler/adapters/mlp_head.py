"""A head that scores whole examples: one matrix on the decoder's output."""

from dataclasses import replace

from returns.result import Failure, Success

from shardplan.compiler.adapters.initializers import distribution_for
from shardplan.compiler.adapters.request import Request
from shardplan.compiler.network import Network, Weight
from shardplan.compiler.results import Checked
from shardplan.schemas.names import parent_of
from shardplan.schemas.plan.adapters import ResolvedMlpHead
from shardplan.schemas.spec.adapters import MlpHead

IMPLIED = "objective"
"""The place in the spec of a head that no entry lists."""


def _is_only_in(weight: Weight, module: str) -> bool:
    return all(parent_of(name) == module for name in weight.names)


def attach_mlp_head(network: Network, adapter: MlpHead, request: Request) -> Checked[Network]:
    head = next((layer for layer in request.linears if layer.name == request.graph.head), None)
    if head is None:
        return Failure((request.nothing_to_adapt("the input of a linear head"),))
    if head.name in network.wrapped:
        message = f"mlp_head takes the place of {head.name}, so an adapter there would learn nothing"
        return Failure((request.conflict("", message, f"take {head.name} out of the targets"),))
    outputs = adapter.out_features
    score = Weight(
        "score.weight", (outputs, head.inputs), distribution_for("xavier", head.inputs, outputs), trainable=True
    )
    tunes_model = not network.adapters and any(weight.trainable for weight in network.weights)
    if tunes_model:  # the head for tokens gets no gradient, unless it is also the embedding
        weights = (replace(each, trainable=False) if _is_only_in(each, head.name) else each for each in network.weights)
        network = replace(network, weights=tuple(weights))
    resolved = ResolvedMlpHead(
        width=head.inputs,
        out_features=outputs,
        head=head.name,
        tunes_model=tunes_model,
        is_implied=request.path == IMPLIED,
    )
    prediction = "one number" if outputs == 1 else f"{outputs} classes"
    covers = f"{prediction} from each example's last token"
    return Success(request.added(network, resolved, [score], covers))
