"""P-tuning: a small MLP turns a learned table into a prompt."""

from returns.result import Failure, Success

from shardplan.compiler.adapters.initializers import ZEROS
from shardplan.compiler.adapters.request import Request
from shardplan.compiler.network import Network, Weight
from shardplan.compiler.results import Checked
from shardplan.schemas.origins import Normal
from shardplan.schemas.plan.adapters import ResolvedPTuning
from shardplan.schemas.spec.adapters import PTuning


def attach_ptuning(network: Network, adapter: PTuning, request: Request) -> Checked[Network]:
    graph = request.graph
    table = next((each for each in graph.parameters if f"{graph.embedding}.weight" in each.names), None)
    if table is None or graph.embedding is None or graph.head is None:
        return Failure((request.nothing_to_adapt("a token embedding and a head"),))
    tokens, embedded, bottleneck = adapter.virtual_tokens, adapter.embedding_dim, adapter.bottleneck_dim
    width = table.shape[-1]
    distribution = Normal(std=adapter.init_std)
    weights = [
        Weight("prompt_encoder.table", (tokens, embedded), Normal(std=1), trainable=True),
        Weight("prompt_encoder.first.weight", (bottleneck, embedded), distribution, trainable=True),
        Weight("prompt_encoder.first.bias", (bottleneck,), ZEROS, trainable=True),
        Weight("prompt_encoder.second.weight", (width, bottleneck), distribution, trainable=True),
        Weight("prompt_encoder.second.bias", (width,), ZEROS, trainable=True),
    ]
    resolved = ResolvedPTuning(
        virtual_tokens=tokens,
        embedding_dim=embedded,
        bottleneck_dim=bottleneck,
        width=width,
        embedding=graph.embedding,
        head=graph.head,
    )
    return Success(request.added(network, resolved, weights, f"{tokens} virtual tokens before each example"))
