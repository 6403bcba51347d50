"""A hint's change, made as a user would make it, ends the error."""

import copy
import json
import re

import pytest
from hypothesis import strategies as st
from ruamel.yaml import YAML

from shardplan import Spec, compile_plan
from shardplan.compiler.compile import resolve_job
from shardplan.compiler.memory.activations import activations_of
from shardplan.compiler.results import errors_of
from shardplan.compiler.wording import gib
from shardplan.schemas.base import GIB
from shardplan.schemas.graph import ModelGraph, ModelLock, Quantization
from shardplan.schemas.graph.modules import Plain
from shardplan.schemas.graph.probe import Probe
from tests.compiler.graphs import FREE, HEAD_TIE, decoder, job
from tests.compiler.job_strategies import jobs
from tests.compiler.short_runs import for_all

MEMORY_CODES = {"does-not-fit", "may-not-fit", "host-does-not-fit", "host-may-not-fit"}
SETTING = re.compile(r"([\w.]+): (\{[^}]*\}|[\w.]+)")
WAY = re.compile(r"with (.*?) \((.*?) a device(?:, (.*?) of host memory a node)?\)")


def with_graph(lock, **fields):
    return ModelLock(source=lock.source, graph=ModelGraph(**lock.graph.fields_except(*fields), **fields))


def traced(lock):
    """The guess stands in for a trace, so that a job that does not fit is an error."""
    return with_graph(lock, activations=activations_of(resolve_job(job(), lock).unwrap()))


LLAMA_7B = traced(decoder(layers=32, hidden=4096, heads=32, kv_heads=8, head_dim=128, width=22000, vocab=64000))
LLAMA_70B = traced(decoder(layers=80, hidden=8192, heads=64, kv_heads=8, head_dim=128, width=43000, vocab=128000))


def on(device="h100-80gb", devices=1, cluster=(), **sections):
    cluster = {"device": device, "devices_per_node": devices, **dict(cluster)}
    return {"model": {"source": "model"}, "cluster": cluster, "data": {"path": "data"}} | sections


def edited(sections, text):
    """The spec after typing in each `key: value` of the text."""
    sections = copy.deepcopy(sections)
    for key, value in SETTING.findall(text):
        *parents, name = key.split(".")
        section = sections
        for parent in parents:
            section = section.setdefault(parent, {})
        section[name] = json.loads(json.dumps(YAML(typ="safe").load(value)))
    return sections


def compiled(sections, lock):
    return compile_plan(Spec.model_validate(sections), lock)


def found_in(result):
    return errors_of(result) or result.unwrap().diagnostics


def memory_findings(sections, lock):
    return [each for each in found_in(compiled(sections, lock)) if each.code in MEMORY_CODES]


def follow_memory_hint(hint, sections, lock):
    """Takes each way that the hint offers. Returns their changes."""
    ways = WAY.findall(hint)
    assert ways or hint.startswith("no one change is enough")
    for change, device_figure, host_figure in ways:
        plan = compiled(edited(sections, change), lock).unwrap()
        assert gib(plan.memory.needed_bytes) == device_figure
        assert plan.memory.needed_bytes <= (plan.cluster.memory_bytes or plan.memory.needed_bytes)
        assert plan.host_bytes <= (plan.cluster.host_memory_bytes or plan.host_bytes)
        if host_figure or plan.memory.host.offload_bytes or plan.memory.host.activation_bytes:
            assert gib(plan.host_bytes) == host_figure
    return [change for change, *_ in ways]


def ways_out(sections, lock):
    (found,) = memory_findings(sections, lock)
    return follow_memory_hint(found.hint, sections, lock)


@for_all(30, job=jobs(), device=st.sampled_from([0.5, 0.2, 0.8, None]), host=st.sampled_from([0.6, None, 0.9, 2]))
def test_every_way_in_a_memory_hint_compiles_and_fits(job, device, host):
    host_gib = job.plan.host_bytes / GIB
    if device:
        job = job.with_room_for(device)
    if host:
        job = job.changed(cluster={"host_memory_gib": host * host_gib})
    for hint in {found.hint for found in found_in(job.result) if found.code in MEMORY_CODES}:
        follow_memory_hint(hint, job.sections, job.lock)


DEGREES = st.fixed_dictionaries({axis: st.integers(1, 6) for axis in ("replicate", "shard", "tensor", "expert")})


@for_all(40, job=jobs(), degrees=DEGREES, fills_cluster=st.booleans())
def test_the_mesh_in_a_hint_compiles(job, degrees, fills_cluster):
    job = job.changed(parallel=degrees)
    if fills_cluster:
        devices = degrees["replicate"] * degrees["shard"] * degrees["tensor"]
        job = job.changed(cluster={"nodes": 1, "devices_per_node": devices})
    for example in {error.hint.partition("For example, set ")[2] for error in errors_of(job.result)}:
        assert example.startswith("parallel: {")
        assert errors_of(compiled(edited(job.sections, example), job.lock)) == ()


@pytest.mark.parametrize(
    ("lock", "sections", "mesh"),
    [
        (decoder(heads=32, kv_heads=4), on(devices=8, parallel={"tensor": 8}), "{shard: 2, tensor: 4}"),
        (decoder(experts=6), on(devices=8, parallel={"shard": 8, "expert": 3}), "{shard: 8, expert: 2}"),
        (decoder(), on(devices=8, parallel={"replicate": 2, "shard": 2}), "{replicate: 2, shard: 4}"),
        # Raising shard alone would keep a tensor degree that splits a head.
        (decoder(), on(devices=8, parallel={"tensor": 4}), "{shard: 4, tensor: 2}"),
        (decoder(), on(devices=2, parallel={"tensor": 2}, adapter={"dora": True}), "{shard: 2}"),
        # Eight replicas would be nearer, and would not fit.
        (LLAMA_7B, on(devices=8, parallel={"replicate": 16}), "{shard: 8}"),
    ],
)
def test_a_mesh_hint_stays_near_what_was_asked(lock, sections, mesh):
    assert all(error.hint.endswith(f"set parallel: {mesh}") for error in compiled(sections, lock).failure())


def test_more_gpus_in_a_node_come_before_more_nodes():
    assert ways_out(on(), LLAMA_7B)[0] == "cluster.devices_per_node: 2"
    assert ways_out(on("l4", cluster={"nodes": 2}), LLAMA_7B)[0] == "cluster.devices_per_node: 4"
    assert ways_out(on(), LLAMA_70B)[0] == "cluster.nodes: 2 and cluster.devices_per_node: 8"


def test_offloading_is_offered_with_its_host_memory_and_only_if_the_host_has_it():
    (found,) = memory_findings(on(devices=8), LLAMA_70B)
    host_gib = float(re.search(r"cpu_offload: true \(.*?, ([\d.]+) GiB of host memory", found.hint)[1])
    assert host_gib > 16 * sum(each.elements for each in LLAMA_70B.graph.parameters) / GIB
    assert "sharding.cpu_offload: true" in ways_out(on(devices=8, cluster={"host_memory_gib": 2048}), LLAMA_70B)
    assert "adapter: {scheme: lora}" in ways_out(on(devices=8, cluster={"host_memory_gib": 512}), LLAMA_70B)


def test_a_host_that_is_too_small_is_told_changes_that_fit():
    offloading = {"cluster": {"host_memory_gib": 64}, "sharding": {"cpu_offload": True}}
    assert ways_out(on(devices=8, **offloading), LLAMA_7B) == ["sharding.cpu_offload: false"]
    more_gpus, adapter, _fewer_bits, larger = ways_out(on(**offloading), LLAMA_7B)
    assert more_gpus.startswith("cluster.nodes: ")
    assert (adapter, larger.partition(":")[0]) == ("adapter: {scheme: lora}", "cluster.host_memory_gib")


def test_a_job_that_lacks_devices_and_host_memory_is_told_both():
    sections = on(cluster={"host_memory_gib": 1})
    host, device = memory_findings(sections, LLAMA_7B)
    assert (host.code, device.code, host.hint) == ("host-does-not-fit", "does-not-fit", device.hint)
    (change,) = follow_memory_hint(host.hint, sections, LLAMA_7B)
    assert change.startswith("cluster.devices_per_node: 2 and cluster.host_memory_gib: ")


def test_a_shorter_length_is_offered_in_a_form_that_a_spec_without_data_can_take():
    lock = traced(decoder(hidden=1024, width=4096))
    sections = {"model": {"source": "model"}, "cluster": {"device": "cpu"}, "train": {"batch_size": 1}}
    smallest = compiled(sections | {"train": {"batch_size": 1, "activation_checkpointing": True}}, lock).unwrap()
    sections["cluster"]["memory_gib"] = 0.9 * smallest.memory.needed_bytes / GIB
    assert ways_out(sections, lock)[-2].startswith("data: {path: train.jsonl, max_length: ")


def test_cpu_ranks_count_against_the_host():
    plan = compiled(on("cpu", 2), LLAMA_70B).unwrap()
    (warning,) = plan.diagnostics
    state = 16 * plan.summary.base_parameters
    assert (warning.code, warning.severity) == ("host-may-not-fit", "warning")
    assert state < plan.least_host_bytes < 1.05 * state
    assert plan.least_host_bytes < plan.host_bytes == 2 * plan.memory.needed_bytes + plan.memory.host.peak_bytes
    (error,) = compiled(on("cpu", 2, cluster={"host_memory_gib": 512}), LLAMA_70B).failure()
    assert error.code == "host-does-not-fit"
    assert compiled(on("cpu", 2), LLAMA_7B).unwrap().diagnostics == ()


def test_the_least_host_memory_is_the_same_at_any_length():
    short, long = (
        compiled(on("cpu", 2, parallel={"shard": 2}, data={"path": "a", "max_length": length}), LLAMA_7B).unwrap()
        for length in (16, 4096)
    )
    assert short.least_host_bytes == long.least_host_bytes
    assert short.host_bytes < long.host_bytes
    on_gpus = compiled(on(devices=8), LLAMA_7B).unwrap()
    assert on_gpus.least_host_bytes == on_gpus.host_bytes == on_gpus.memory.host.peak_bytes


def test_the_search_stays_within_the_host():
    lock = traced(decoder(layers=8, hidden=1024, width=4096))
    roomy = compiled(on("cpu", 4, cluster={"host_memory_gib": 64}), lock).unwrap()
    tight = compiled(on("cpu", 4, cluster={"host_memory_gib": 0.6 * roomy.host_bytes / GIB}), lock).unwrap()
    assert tight.host_bytes <= tight.cluster.host_memory_bytes


def test_loading_counts_the_fp32_copies_of_a_quantised_weight():
    def load_bytes(method, init="pretrained", experts=0):
        quantization = method and Quantization(method=method)
        lock = decoder(hidden=256, width=1024, experts=experts, quantization=quantization)
        sections = on(cluster={"nodes": 8}, parallel={"shard": 8}, model={"source": "model", "init": init})
        return compiled(sections, lock).unwrap().memory.host.load_bytes

    matrix = 256 * 1024
    assert load_bytes(None) == load_bytes("fp8", init="random") == load_bytes("mxfp4") == 8 * matrix // 8
    assert load_bytes("fp8") == 11 * matrix // 8
    # Each rank expands its own two experts, whose gate and up are one tensor.
    assert load_bytes("mxfp4", experts=16) == load_bytes("fp8", experts=16) == 11 * 2 * 2 * matrix


@pytest.mark.parametrize(
    ("device", "suggested"),
    [
        *((other, None) for other in ("a30", "a16", "l20", "h800", "rtx3080", "mi250x", "cuda")),
        ("a100", "a100-40gb or a100-80gb"),
        ("A100_80G", "a100-80gb"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA H100 80GB HBM3", "h100-80gb"),
        ("nvidia-l4", "l4-24gb"),
        ("NVIDIA GH200 480GB", "gh200-96gb"),
        ("NVIDIA B300 SXM6 AC", "b300-288gb"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx6000ada-48gb"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtxpro6000-96gb"),
        ("4090", "rtx4090-24gb"),
    ],
)
def test_an_unknown_device_is_told_only_another_spelling_of_itself(device, suggested):
    (found,) = compiled(on(device), decoder()).failure()
    assert found.hint.startswith(f"did you mean {suggested}?" if suggested else "give its memory as cluster.memory_gib")
    assert compiled(on(device, cluster={"memory_gib": 22}), decoder()).unwrap()


def test_a_suggested_unit_can_be_one():
    nested = with_graph(decoder(), modules=(Plain(kind="container", name="model"), *decoder().graph.modules[1:]))
    for pattern in ("model", "model.layer", "layers", "model.layers"):
        (found,) = compiled(on(sharding={"units": {pattern: FREE}}), nested).failure()
        suggested = re.search(r"(?:mean|children:) ([\w.*]+)", found.hint)[1]
        assert errors_of(compiled(on(sharding={"units": {suggested: FREE}}), nested)) == ()


def test_a_suggested_selective_target_matches():
    for target in ("mixers", "normz", "zzz"):
        (found,) = compiled(on(adapter={"scheme": "selective", "targets": [target]}), decoder()).failure()
        suggested = re.findall(r"\w+", re.sub("^use|did you mean|or part of a name", "", found.hint))
        assert errors_of(compiled(on(adapter={"scheme": "selective", "targets": suggested}), decoder())) == ()


@pytest.mark.parametrize("options", [{"dora": True}, {"merge": True, "targets": ["all", "lm_head"]}])
def test_a_suggested_exclusion_compiles(options):
    lock = decoder(experts=2, ties=[HEAD_TIE])
    (found,) = compiled(on(adapter=options), lock).failure()
    excluded = re.search(r"exclude: \[(.*)\]", found.hint)[1].split(", ")
    assert errors_of(compiled(on(adapter=options | {"exclude": excluded}), lock)) == ()


def test_no_length_is_suggested_when_the_prompt_takes_every_position():
    lock = decoder(max_positions=64, probe=Probe(reserved_positions=0))
    (found,) = compiled(on(adapter={"scheme": "ptuning", "virtual_tokens": 64}), lock).failure()
    assert found.hint.startswith("lower virtual_tokens")


def test_the_expert_degree_in_a_warning_ends_it():
    sections, lock = on(devices=4, parallel={"shard": 2, "tensor": 2}), decoder(experts=6)
    (found,) = compiled(sections, lock).unwrap().diagnostics
    assert found.code == "left-replicated"
    assert compiled(edited(sections, found.hint), lock).unwrap().diagnostics == ()
