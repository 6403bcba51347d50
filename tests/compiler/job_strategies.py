"""Draws whole jobs. `jobs` builds only those that compile, so that no example is thrown away."""

import json
import math
import random
from dataclasses import dataclass
from functools import cache, cached_property

from hypothesis import strategies as st

from shardplan import Spec, compile_plan
from shardplan.compiler.compile import resolve_job
from shardplan.compiler.devices import GPUS
from shardplan.compiler.memory.estimate import FRAGMENTATION
from shardplan.compiler.parallel.mesh import divisors
from shardplan.compiler.parallel.tensor import resolve_tensor_plan
from shardplan.compiler.passes.precision import fp8_layers
from shardplan.schemas.base import GIB
from shardplan.schemas.gpus import GpuFeatures
from shardplan.schemas.graph.families import DiffusionUNet
from shardplan.schemas.graph.probe import Probe
from shardplan.schemas.names import generalize
from shardplan.schemas.precision import POLICIES
from tests.compiler import graphs
from tests.compiler.adapter_strategies import adapters_for, allow_tensor_parallelism, any_adapters
from tests.compiler.graphs import FREE, KEEP
from tests.compiler.model_strategies import DrawnModel, models, some_of
from tests.compiler.short_runs import for_all


def _merged(sections, changes):
    """A dict adds to the section of its name. Anything else replaces it."""
    merged = dict(sections)
    for name, change in changes.items():
        are_dicts = isinstance(change, dict) and isinstance(merged.get(name), dict)
        merged[name] = merged[name] | change if are_dicts else change
    return merged


@cache
def _compiled(model, spec_json):
    return compile_plan(Spec.model_validate(json.loads(spec_json)), model.lock)


@dataclass
class DrawnJob:
    model: DrawnModel
    sections: dict
    """The spec, as a user would write it."""

    def _repr_pretty_(self, printer, cycle):
        """How Hypothesis shows a failing example."""
        printer.text(f"{self.sections} on {self.model.recipe}")

    @property
    def lock(self):
        return self.model.lock

    @cached_property
    def spec(self):
        return Spec.model_validate(self.sections)

    @cached_property
    def result(self):
        return _compiled(self.model, json.dumps(self.sections))

    @property
    def plan(self):
        assert self.result.value_or(None), self.result.failure()
        return self.result.unwrap()

    def changed(self, **sections):
        return DrawnJob(self.model, _merged(self.sections, sections))

    def with_room_for(self, share):
        """On devices that hold this share of the plan's tensors."""
        memory = self.plan.memory
        tensors = (memory.needed_bytes - memory.headroom_bytes) * (1 + FRAGMENTATION)
        return self.changed(cluster={"memory_gib": (memory.needed_bytes - tensors + share * tensors) / GIB})


def _named(name, **options):
    return some_of(**options).map(lambda chosen: {"name": name} | chosen)


_RATES = {"lr": [1e-3, 0.5], "weight_decay": [0.1], "master_weights": [False]}
_ADAM = _RATES | {"betas": [(0.8, 0.95)], "eps": [1e-6]}
_OPTIMIZERS = st.one_of(
    _named("adamw", **_ADAM),
    _named("adamw_8bit", **_ADAM),
    _named("muon", **_ADAM, momentum=[0.9], nesterov=[False], ns_steps=[3], scaling=["spectral"]),
    _named("sgd", **_RATES, momentum=[0.9]),
)
_GROUP_RATES = st.sampled_from([{"lr": 0.01}, {"lr_ratio": 16}, {"weight_decay": 0.5}])
_TRAIN = some_of(
    batch_size=[1, 7, 64],
    seed=[3],
    schedule=[{"name": "cosine", "warmup_steps": 10}, {"name": "wsd", "warmup_ratio": 0.1, "min_lr": 1e-6}],
    clip=[{"max_norm": 0}, {"norm_type": "inf"}],
)
_ROUTER_LOSS = some_of(coefficient=[0.1], batch_size=[1, 4, 100])
_ROWS = some_of(max_length=[2, 17, 48], shuffle=[False], eval=[{"fraction": 0.1}, {"rows": 2}], split=["other"])
_IMAGES = some_of(resolution=[64, 512], shuffle=[False])
_PREFERENCES = st.sampled_from(["dpo", {"name": "dpo", "loss": "ipo"}, "orpo", "simpo", "kto", "reward"])
_INIT = st.sampled_from(["pretrained", "random"])


def _group_targets(adapters):
    schemes = {each["scheme"] for each in adapters} - {"none"}
    if not schemes:
        return ["weight"]
    return ["lora_B"] if schemes & {"lora", "qlora", "sdlora"} else []


def _takes_preferences(graph, adapters):
    runs_in_batches = isinstance(graph.probe, Probe) and graph.probe.batching != "single" and not graph.rescales_past
    return runs_in_batches and all(each["scheme"] != "mlp_head" for each in adapters)


@st.composite
def _maths(draw, graph):
    """The sections that decide what is learned."""
    is_unet = isinstance(graph.family, DiffusionUNet)
    adapters = draw(adapters_for(graph))
    train = draw(_TRAIN) | {"optimizer": draw(_OPTIMIZERS)}
    if draw(st.booleans()) and (targets := _group_targets(adapters)):
        train["optimizer"] |= {"groups": [{"targets": targets} | draw(_GROUP_RATES)]}
    has_router = isinstance(graph.probe, Probe) and graph.probe.routing
    if has_router and all(each["scheme"] != "ptuning" for each in adapters) and draw(st.booleans()):
        train["router_loss"] = draw(_ROUTER_LOSS)
    if not is_unet and "batch_size" not in train and draw(st.booleans()):
        train["batch_tokens"] = draw(st.sampled_from([48, 5000, 100_000]))
        if "router_loss" in train:  # a model that pads needs its batch_size
            train["router_loss"] = {"batch_size": 4} | train["router_loss"]
    has_fp8_layers = bool(fp8_layers(graph, POLICIES["fp8"]))
    sections = {
        "model": {"source": "model", "init": "pretrained" if is_unet else draw(_INIT)},
        "precision": draw(st.sampled_from(["fp32", "bf16", "bf16", *["fp8"] * has_fp8_layers])),
        "adapter": adapters[0] if len(adapters) == 1 else adapters,
        "train": train,
    }
    if draw(st.booleans()):
        sections["data"] = {"path": "data"} | draw(_IMAGES if is_unet else _ROWS)
    if _takes_preferences(graph, adapters) and draw(st.booleans()):
        adapts_head = any(graph.head in each.get("targets", ()) for each in adapters)
        # A reward model's scoring head takes the place of that one.
        sections["objective"] = draw(_PREFERENCES.filter(lambda each: each != "reward" or not adapts_head))
        if "batch_tokens" in train:
            train["batch_tokens"] *= 2
    return sections


def _devices(precision):
    listed = [name for name, each in GPUS.items() if GpuFeatures.of(each.compute_capability).has(precision)]
    unlisted = {"device": "unlisted-gpu", "memory_gib": 48} | (
        {"compute_capability": 9.0} if precision == "fp8" else {}
    )
    return st.one_of(
        st.just({"device": "cpu"}), st.sampled_from([{"device": name} for name in listed]), st.just(unlisted)
    )


_NODES = some_of(host_memory_gib=[512], network_gbps=[10, 400])
_SWITCH = [True, False, "auto"]
_MEMORY_SWITCHES = some_of(
    cpu_offload=[True], keep_gathered=_SWITCH, defer_reduction=_SWITCH, sequence_parallel=_SWITCH
)
_SPEED_SWITCHES = some_of(
    activation_checkpointing=[*_SWITCH, "selective"],
    activation_offload=_SWITCH,
    micro_batch_tokens=[1, 100, 4096],
    compile=_SWITCH,
)
_RESUMABLE = some_of(checkpoint_every=[5, "epoch", {"per_epoch": 2}], keep_checkpoints=[1], tensorboard=[True])
_LENGTHS = st.sampled_from([{}, {"steps": 3}, {"steps": 1000}, {"epochs": 2.5}])
_DEGREES = st.sampled_from([1, 1, 2, 3, 4])


def _splits_layers(graph, degree):
    return resolve_tensor_plan(graphs.job({"tensor": degree}), graph).value_or(None) is not None


@st.composite
def _meshes(draw, graph, adapters, precision):
    degrees = {"replicate": draw(_DEGREES), "shard": draw(_DEGREES)}
    # The greatest degree that the model takes, up to the one that is drawn.
    most = draw(st.sampled_from([1, 2, 3, 4])) if allow_tensor_parallelism(adapters) and precision != "fp8" else 1
    degrees["tensor"] = next(degree for degree in range(most, 0, -1) if _splits_layers(graph, degree))
    experts = next((module.count for module in graph.modules if module.kind == "experts"), 1)
    splits = [each for each in (2, 3, 4, 6) if experts % each == 0]
    expert = degrees["expert"] = draw(st.sampled_from([*splits, 1]))
    if expert > 1:  # it must divide shard x tensor
        degrees["shard"] = expert // math.gcd(expert, degrees["tensor"]) * draw(st.sampled_from([2, 1]))
    return degrees


def _patterns(names):
    return st.sampled_from(sorted({*names, *map(generalize, names)}))


def _callable_modules(graph):
    uncalled = graph.probe.uncalled if isinstance(graph.probe, Probe) else ()
    return [each.name for each in graph.modules if each.kind != "container" and generalize(each.name) not in uncalled]


@st.composite
def _sharding(draw, graph):
    sharding = draw(_MEMORY_SWITCHES)
    if draw(st.booleans()):
        strategies = st.sampled_from([FREE, KEEP])
        sharding["units"] = draw(st.dictionaries(_patterns(_callable_modules(graph)), strategies, max_size=4))
        sharding["ignore"] = draw(st.lists(_patterns([each.name for each in graph.parameters]), max_size=2))
    return sharding


@st.composite
def _ways_to_run(draw, graph, maths):
    """The sections that leave the result alone: the cluster, the layout and what may change on resuming."""
    adapter = maths["adapter"]
    mesh = draw(_meshes(graph, adapter if isinstance(adapter, list) else [adapter], maths["precision"]))
    devices = mesh["replicate"] * mesh["shard"] * mesh["tensor"]
    nodes = draw(st.sampled_from(divisors(devices)))
    return {
        "cluster": {"nodes": nodes, "devices_per_node": devices // nodes}
        | draw(_devices(maths["precision"]))
        | draw(_NODES),
        "parallel": draw(st.sampled_from([mesh, mesh, mesh, "auto"])),
        "sharding": draw(_sharding(graph)),
        "train": draw(_SPEED_SWITCHES) | draw(_RESUMABLE) | draw(_LENGTHS),
        "output": draw(st.sampled_from([None, "runs/a"])),
    }


def _widened(job):
    """If the job allows it, its replicas may become a pipeline, and its shards may share rows.

    The job itself is the seed, since two more draws would seldom both be taken in a short run.
    """
    if job.sections["parallel"] == "auto":
        return job
    choose = random.Random(json.dumps(job.sections)).choice
    for axis, instead_of in (("pipeline", "replicate"), ("context", "shard")):
        ranks = job.sections["parallel"][instead_of]
        degree = choose(divisors(ranks))
        schedule = {"pipeline_schedule": choose(["auto", "1f1b"])} if axis == "pipeline" else {}
        wider = job.changed(parallel={axis: degree, instead_of: ranks // degree}, sharding=schedule)
        if degree > 1 and resolve_job(wider.spec, job.lock).value_or(None):
            job = wider
    return job


@st.composite
def jobs_with_the_same_maths(draw, count, of=None):
    model = draw(models() if of is None else of)
    maths = draw(_maths(model.lock.graph))
    ways = [draw(_ways_to_run(model.lock.graph, maths)) for _ in range(count)]
    return [_widened(DrawnJob(model, _merged(maths, way))) for way in ways]


def jobs(of=None):
    """`of` draws the model. Default: any."""
    return jobs_with_the_same_maths(1, of).map(lambda drawn: drawn[0])


def for_every_job(test):
    """Every such test gets the same jobs. Each is compiled once, and `test_reach.py` shows what they cover."""
    return for_all(200, job=jobs())(test)


def _mistaken_sharding(graph):
    def rules(names, values):
        patterns = _patterns(names) | st.sampled_from(["model.layers", "modle", "*", "model.layers.9"])
        return st.dictionaries(patterns, st.sampled_from(values), min_size=1, max_size=2)

    modules, parameters = [each.name for each in graph.modules], [each.name for each in graph.parameters]
    styles = ["colwise", "rowwise", "replicate", "embedding_rowwise", "colwise_rep", "local_params", "x"]
    return st.one_of(
        st.fixed_dictionaries({"units": rules(modules, [FREE, KEEP, "keep"])}),
        st.fixed_dictionaries({"tensor": rules(modules + parameters, styles)}),
        st.fixed_dictionaries({"expert": rules(graph.standard_experts or modules, ["dispatch", "replicate", "x"])}),
        st.fixed_dictionaries({"dims": rules(parameters, [0, 1, 1, 7, "a"])}),
        st.fixed_dictionaries({"ignore": rules(modules + parameters, [None]).map(list)}),
    )


@st.composite
def _any_mesh(draw):
    """It fills its cluster, and may not suit the model."""
    mesh = {axis: draw(_DEGREES) for axis in ("replicate", "shard", "tensor", "expert")}
    mesh |= {axis: draw(st.sampled_from([1, 1, 2, 3])) for axis in ("context", "pipeline")}
    devices = math.prod(mesh.values()) // mesh["expert"]
    return {"parallel": mesh, "cluster": {"nodes": 1, "devices_per_node": devices}}


_MISTAKES = st.sampled_from(
    [
        {"model": {"init": "random"}},
        {"cluster": {"nodes": 5}},
        {"cluster": {"nodes": 2**21}},
        {"cluster": {"device": "tpu"}},
        {"cluster": {"device": "h1000"}},
        {"cluster": {"memory_gib": 1e-5}},
        {"cluster": {"host_memory_gib": 1e-6}},
        {"adapter": [{"scheme": "lora"}, {"scheme": "qlora"}]},
        {"data": {"path": "data", "max_length": 10**5}},
        {"data": {"path": "data", "resolution": 64}},
        {"train": {"router_loss": {}}},
        {"train": {"eval_every": 2}},
        {"train": {"patience": 2}},
        {"sharding": {"pipeline_schedule": "interleaved"}},
        {"sharding": {"pipeline_stages": [1, 1]}},
    ]
)


@st.composite
def jobs_with_mistakes(draw):
    """The schema takes the spec. One or two of its parts take no account of the model, or of the other parts."""
    job = draw(jobs())
    mistakes = st.one_of(
        _MISTAKES,
        _any_mesh(),
        st.fixed_dictionaries({"adapter": any_adapters()}),
        st.fixed_dictionaries({"sharding": _mistaken_sharding(job.lock.graph)}),
    )
    for mistake in draw(st.lists(mistakes, min_size=1, max_size=2)):
        job = job.changed(**mistake)
    if isinstance(job.lock.graph.probe, Probe) and draw(st.sampled_from([False] * 19 + [True])):
        return DrawnJob(job.model.with_probe(causal=False), job.sections)
    return job
