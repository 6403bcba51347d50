"""Hand-built and generated graphs and specs. No torch."""

import math

from hypothesis import strategies as st

from shardplan.schemas.base import Rule
from shardplan.schemas.graph import DeclaredPlans, ModelGraph, ModelLock
from shardplan.schemas.graph.families import LanguageModel
from shardplan.schemas.graph.modules import Attention, Experts, Linear, Parameter, Plain, Role
from shardplan.schemas.graph.probe import FailedProbe, Probe, Routing
from shardplan.schemas.graph.sources import FolderSource
from shardplan.schemas.names import generalize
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


def job(parallel=None, **sections):
    parallel = parallel or {}
    devices = math.prod(degree for axis, degree in parallel.items() if axis != "expert")
    cluster = {"devices_per_node": devices, "device": "cpu"}
    return Spec.model_validate({"model": {"source": "model"}, "cluster": cluster, "parallel": parallel} | sections)


@st.composite
def locks(draw):
    kv_heads = draw(st.sampled_from([1, 2, 3, 4, 12]))
    sizes = {
        "layers": draw(st.integers(1, 3)),
        "hidden": draw(st.sampled_from([5, 8, 12])),
        "heads": kv_heads * draw(st.integers(1, 2)),
        "kv_heads": kv_heads,
        "head_dim": draw(st.sampled_from([1, 2, 4])),
        "width": draw(st.sampled_from([7, 8, 12, 12])),
        "vocab": draw(st.sampled_from([11, 12])),
        "experts": draw(st.sampled_from([0, 2, 6, 12])),
        "declares": draw(st.sampled_from([True, True, True, False])),
        "scalar": draw(st.booleans()),
    }
    plain = [each for each in decoder(**sizes).graph.parameters if ".experts." not in each.name]
    pairs = [(one.name, other.name) for one in plain for other in plain if one.shape == other.shape and one != other]
    ties = draw(st.lists(st.sampled_from(pairs), max_size=3)) + [HEAD_TIE] * draw(st.booleans())
    probe = draw(st.sampled_from([{}, {}, {"probe": Probe(batching="padded")}, {"probe": FailedProbe(reason="no")}]))
    return decoder(**sizes, ties=ties, **probe)


@st.composite
def specs(draw, lock, mistakes):
    """With `mistakes`, any part may be wrong. Without, only the degrees may not suit the model."""
    graph = lock.graph

    def among(valid, wrong):
        return st.sampled_from([*valid, *(wrong if mistakes else ())])

    def patterns(names):
        return among(sorted({*names, *map(generalize, names)}), ["model.layers", "modle", "*", "model.layers.9"])

    degrees = {axis: draw(st.sampled_from([1, 1, 2, 3, 4])) for axis in ("replicate", "shard")}
    degrees["tensor"] = draw(st.sampled_from([1, 1, 1, 2, 2, 3, 4]))
    within = degrees["shard"] * degrees["tensor"]
    splits = (1, 2, 3, 4, 6) if any(module.kind == "experts" for module in graph.modules) else (1,)
    degrees["expert"] = draw(among([each for each in splits if within % each == 0], [5]))
    modules = [module.name for module in graph.modules if module.kind != "container"]
    parameters = [parameter.name for parameter in graph.parameters]
    sharding = {
        "units": draw(st.dictionaries(patterns(modules), among([FREE, KEEP], ["keep"]), max_size=4)),
        "ignore": draw(st.lists(patterns(parameters), max_size=2)),
        "cpu_offload": draw(st.booleans()),
    }
    if mistakes:
        styles = st.sampled_from(
            ["colwise", "rowwise", "replicate", "embedding_rowwise", "colwise_rep", "local_params", "x"]
        )
        sharding["tensor"] = draw(st.dictionaries(patterns(modules + parameters), styles, max_size=1))
        sharding["dims"] = draw(st.dictionaries(patterns(parameters), st.sampled_from([0, 1, 1, 7, "a"]), max_size=1))
    targets = st.lists(
        among(["all", "attention", "mlp_fc1", "q_proj", "lm_head"], ["qproj", "attn"]), min_size=1, max_size=3
    )
    lora = st.fixed_dictionaries({"scheme": st.just("lora"), "rank": st.integers(1, 5), "targets": targets})
    sections = {
        "sharding": sharding,
        "precision": draw(st.sampled_from(["fp32", "bf16"])),
        "adapter": draw(st.none() | lora | st.lists(lora, max_size=2 if mistakes else 1)),
        "train": {"activation_checkpointing": draw(st.sampled_from(["auto", True, False]))},
    }
    spec = job(degrees, **sections)
    if mistakes and draw(st.integers(0, 4)) == 0:
        cluster = {"nodes": draw(st.integers(1, 3)), "device": draw(st.sampled_from(["h100-80gb", "tpu"]))}
        spec = spec.model_copy(update={"cluster": spec.cluster.model_copy(update=cluster)})
    return spec.model_copy(update={"parallel": "auto"}) if draw(st.integers(0, 9)) == 0 else spec


def jobs(mistakes=False):
    return locks().flatmap(lambda lock: st.tuples(specs(lock, mistakes), st.just(lock)))
