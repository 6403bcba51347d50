"""Hand-built graphs and specs. No torch."""

import math

from shardplan.schemas.base import Rule
from shardplan.schemas.graph import DeclaredPlans, ModelGraph, ModelLock
from shardplan.schemas.graph.families import LanguageModel
from shardplan.schemas.graph.modules import Attention, Experts, Linear, Parameter, Plain, Role
from shardplan.schemas.graph.probe import ContextProbe, PipelineProbe, Probe, Routing
from shardplan.schemas.graph.sources import FolderSource
from shardplan.schemas.spec import Spec

FREE, KEEP = "free_full_weight", "keep_full_weight"
_UNITS = {"model.embed_tokens": FREE, "model.layers.*": FREE, "model.norm": KEEP, "lm_head": KEEP}
_TENSOR = {
    "model.embed_tokens": "embedding_rowwise",
    **{f"model.layers.*.{name}": "colwise" for name in ("attn.q_proj", "attn.k_proj", "attn.v_proj", "mlp.up_proj")},
    **{f"model.layers.*.{name}": "rowwise" for name in ("attn.o_proj", "mlp.down_proj")},
    "model.layers.*.attn.q_norm": "replicated_with_grad_allreduce",
    "lm_head": "colwise_gather_output",
}


def _rules(plan):
    return tuple(Rule(pattern=pattern, value=value) for pattern, value in plan.items())


def decoder(
    layers=2, hidden=32, heads=4, kv_heads=2, head_dim=8, width=48, vocab=100, experts=0,
    ties=(), declares=True, scalar=False, **fields,
):  # fmt: skip
    """A Llama-like lock. Each of `ties` is a pair of parameter names."""
    modules, shapes = [], {}

    def add(module, **parameters):
        modules.append(module)
        shapes.update({f"{module.name}.{name}": shape for name, shape in parameters.items()})

    def linear(name, inputs, outputs, role=None, **more):
        add(Linear(name=name, inputs=inputs, outputs=outputs, role=role), weight=(outputs, inputs), **more)

    add(Plain(kind="other", name="model"))
    add(Plain(kind="embedding", name="model.embed_tokens"), weight=(vocab, hidden))
    add(Plain(kind="container", name="model.layers"))
    blocks = tuple(f"model.layers.{index}" for index in range(layers))
    for block in blocks:
        add(Plain(kind="other", name=block), **({"gain": ()} if scalar else {}))
        add(Attention(name=f"{block}.attn", heads=heads, kv_heads=kv_heads, head_dim=head_dim))
        linear(f"{block}.attn.q_proj", hidden, heads * head_dim, Role.ATTENTION_QKV, bias=(heads * head_dim,))
        linear(f"{block}.attn.k_proj", hidden, kv_heads * head_dim, Role.ATTENTION_QKV)
        linear(f"{block}.attn.v_proj", hidden, kv_heads * head_dim, Role.ATTENTION_QKV)
        linear(f"{block}.attn.o_proj", heads * head_dim, hidden, Role.ATTENTION_DENSE, bias=(hidden,))
        add(Plain(kind="norm", name=f"{block}.attn.q_norm"), weight=(head_dim,))
        add(Plain(kind="other", name=f"{block}.mlp"))
        linear(f"{block}.mlp.up_proj", hidden, width, Role.MLP_FC1)
        linear(f"{block}.mlp.down_proj", width, hidden, Role.MLP_FC2)
        if experts:
            fused = Experts(name=f"{block}.mlp.experts", count=experts, per_token=1, dispatchable=True)
            add(fused, gate_up_proj=(experts, 2 * width, hidden), down_proj=(experts, hidden, width))
    add(Plain(kind="norm", name="model.norm"), weight=(hidden,))
    linear("lm_head", hidden, vocab)

    names = {name: [name] for name in shapes}
    for pair in ties:
        first, second = sorted(
            (next(key for key in names if name in names[key]) for name in pair), key=list(shapes).index
        )
        if first != second:
            names[first] += names.pop(second)
    graph = {
        "architecture": "Decoder",
        "config": "{}",
        "family": LanguageModel(vocab_size=vocab),
        "max_positions": 4096,
        "embedding": "model.embed_tokens",
        "final_norm": "model.norm",
        "head": "lm_head",
        "blocks": blocks,
        "declared": DeclaredPlans(units=_rules(_UNITS), tensor=_rules(_TENSOR)) if declares else DeclaredPlans(),
        "probe": Probe(routing=Routing(top_k=1, coefficient=0.01) if experts else None),
        "modules": modules,
        "parameters": [Parameter(name=name, shape=shapes[name], aliases=its[1:]) for name, its in names.items()],
    }
    return ModelLock(source=FolderSource(path="model", has_weights=True), graph=ModelGraph(**graph | fields))


HEAD_TIE = ("model.embed_tokens.weight", "lm_head.weight")
# The findings of a probe that allow context and pipeline parallelism.
SEPARABLE = {
    "context": ContextProbe(),
    "pipeline": PipelineProbe(stem=("model.embed_tokens",), tail=("model.norm", "lm_head")),
}


def job(parallel=None, **sections):
    parallel = parallel or {}
    devices = math.prod(degree for axis, degree in parallel.items() if axis != "expert")
    cluster = {"devices_per_node": devices, "device": "cpu"}
    return Spec.model_validate({"model": {"source": "model"}, "cluster": cluster, "parallel": parallel} | sections)
