"""A deployment's nodes, what counts them, and the release that its image tells."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardplan.compiler.serving.engines import ENGINES
from shardplan.compiler.serving.needs import Needs
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.serving.adapter import ServedAdapter
from shardplan.serving.writer import NamedAdapter
from tests.serving.documents import STYLES, applied, document, edit, mapping_of, pods_of, words_of

DOMAIN = """\
kind: ComputeDomain
metadata: {name: rack}
spec:
  numNodes: 9  # with the prefill worker's
  channel: {resourceClaimTemplate: {name: rack-channel}}
---
"""


def on_nodes(nodes, gpus, engine="vllm", arguments=(), member="", pod="", container=""):
    """The last three are more lines of YAML."""
    text = document(engine, arguments).replace('gpu: "1"', f'gpu: "{gpus}"')
    spanning = f"multinode: {{nodeCount: {nodes!r}}}" if nodes != 1 else ""
    text = text.replace("    podTemplate:", f"    {spanning}\n    {member}\n    podTemplate:")
    text = text.replace("        containers:", f"        {pod}\n        containers:")
    return text.replace("          resources:", f"          {container}\n          resources:")


def found_by(text, label, **more):
    return [found.code for found in edit(text, label, **more)[1].diagnostics]


@pytest.mark.parametrize("gpus", [4, 8])
@pytest.mark.parametrize(
    ("engine", "line", "label"),
    [
        ("vllm", "-tp 16 --max-num-seqs 512", "TP=16"),
        ("vllm", "--enable-expert-parallel --data-parallel-size=16 --data-parallel-hybrid-lb", "DEP=16"),
        ("vllm", "-pp 2 --seed 1 -tp 8", "TP=8,PP=2"),
        ("sglang", "--enable-dp-attention --dp 16 --tp 16 --ep-size 16", "DEP=16"),
        ("sglang", "--tp 16 --dp 16 --enable-dp-attention --moe-a2a-backend deepep", "DEP=16"),
        ("trtllm", "--tensor-parallel-size 16 --expert-parallel-size 16", "TEP=16"),
    ],
)
def test_a_deployments_own_mapping_changes_nothing(engine, line, label, gpus):
    base = DOMAIN + on_nodes(16 // gpus, gpus, engine, line.split())
    assert (applied(base, label), found_by(base, label)) == (base, [])


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.sampled_from(list(ENGINES)),
    st.sampled_from(STYLES),
    st.sampled_from(["TP=2", "TEP=8", "DEP=16", "TP=8,PP=2"]),
    st.sampled_from(["prefill", "decode"]),
    st.sampled_from([4, 8]),
)
def test_nor_does_that_of_an_edited_one(engine, style, label, phase, gpus):
    base = applied(document(engine, style=style, disaggregated=True), label, phase, gpus_per_node=gpus)
    assert applied(base, label, phase) == base


@pytest.mark.parametrize(
    ("base", "more", "pods"),
    [
        (on_nodes(8, 4), {}, (4, 4)),
        (on_nodes(4, 8), {}, (2, 8)),
        (on_nodes(8, 4), {"gpus_per_node": 8}, (2, 8)),
        (on_nodes(1, 2, pod="nodeSelector: {nvidia.com/gpu.product: NVIDIA-GB200}"), {}, (4, 4)),
        (on_nodes(1, 4, pod="resourceClaims: [{name: compute-domain-channel}]"), {}, (4, 4)),
        (on_nodes("${NODES}", 4), {}, (4, 4)),
        (on_nodes(1, 2), {"needs": Needs(device="gb200-186gb")}, (4, 4)),
    ],
)
def test_the_size_of_a_node_is_kept(base, more, pods):
    assert pods_of(applied(base, "DEP=16", **more)) == pods


def test_a_guess_at_the_size_of_a_node_is_told():
    assert found_by(on_nodes(1, 4), "TP=8") == ["node-size"]


CLAIM = "resourceClaims: [{name: channel, resourceClaimTemplateName: rack-channel}]"


@pytest.mark.parametrize(("replicas", "nodes"), [(1, 11), (2, 13)])
def test_a_compute_domain_grows_with_the_worker_that_claims_it(replicas, nodes):
    base = DOMAIN + on_nodes(2, 4, member=f"replicas: {replicas}", pod=CLAIM)
    assert applied(base, "DEP=16").startswith(DOMAIN.replace("9", str(nodes)))
    assert found_by(base, "DEP=16") == ["nodes-updated"]


def test_other_compute_domains_stay():
    assert applied(DOMAIN + on_nodes(2, 4), "DEP=16").startswith(DOMAIN)
    elastic = DOMAIN.replace("9", "0")
    assert applied(elastic + on_nodes(2, 4, pod=CLAIM), "DEP=16").startswith(elastic)


@pytest.mark.parametrize(
    ("base", "named"),
    [
        (on_nodes(2, 4, pod=CLAIM), "rack-channel"),
        (DOMAIN.replace("9", "${NODES}") + on_nodes(2, 4, pod=CLAIM), "a variable"),
        (DOMAIN + on_nodes("${NODES}", 4, pod=CLAIM), "a variable"),
        (DOMAIN + on_nodes(2, 4, member="replicas: ${REPLICAS}", pod=CLAIM), "a variable"),
        (on_nodes(2, 4, container="env: [{name: WORLD_SIZE, value: '8'}]"), "WORLD_SIZE"),
        (on_nodes(2, 4, "sglang", ["--node-rank", "0"]), "--node-rank"),
    ],
)
def test_what_cannot_be_updated_is_named(base, named):
    (found,) = edit(base, "DEP=16")[1].diagnostics
    assert (found.code, named in found.message) == ("depends-on-gpus", True)


PAIR, SINGLE = "--dp-size 4 --enable-dp-attention", "--attn-dp-size 4"


@pytest.mark.parametrize(
    ("image", "more", "flags", "notes"),
    [
        ("registry.example/sglang-runtime:1.6.1", {}, PAIR, []),
        ("lmsysorg/sglang:v1.0.1-cu130@sha256:00", {}, SINGLE, []),
        ("registry.example:5000/sglang-runtime:1.6.1", {"engine_version": (1, 0, 1)}, SINGLE, []),
        ("lmsysorg/sglang:v1.0.1-20260101", {}, SINGLE, []),
        ("registry.example/sglang:25.10-py3", {}, PAIR, ["engine-version"]),
        ("registry.example/sglang-runtime:my-tag", {}, PAIR, ["engine-version"]),
        ("registry.example/sglang-runtime:2.0.0", {}, SINGLE, ["engine-version"]),
        ("registry.example/sglang-runtime:25.10", {}, PAIR, ["engine-version"]),
    ],
)
def test_the_image_tells_which_flags_to_write(image, more, flags, notes):
    base = on_nodes(1, 1, "sglang", container=f"image: {image}")
    assert " ".join(words_of(applied(base, "DEP=4", **more))) == f"--tp-size 4 --ep-size 4 {flags}"
    assert found_by(base, "DEP=4", **more) == notes


def test_flags_that_the_release_lacks_are_replaced_in_its_own_mapping():
    base = on_nodes(1, 4, "sglang", f"--tp 4 --ep 4 {PAIR}".split(), container="image: lmsysorg/sglang:v1.0.1")
    assert " ".join(words_of(applied(base, "DEP=4"))) == f"--tp 4 --ep-size 4 {SINGLE}"


def test_a_batch_limit_above_the_lowered_token_limit_raises_that():
    base = document("vllm", ["--all2all-backend", "deepep_low_latency", "--max-num-seqs", "512"])
    words = words_of(applied(base, "DEP=8"))
    assert words[words.index("--max-num-batched-tokens") + 1] == "512"
    assert "--max-num-batched-tokens" not in applied(base, "TP=8")


def test_counts_that_are_variables_stay_for_their_own_mapping_and_tell_no_size():
    base = on_nodes(2, "${GPUS}", "vllm", ["-tp", "8"])
    assert applied(base, "TP=8") == base
    with pytest.raises(ShardplanError, match="--gpus-per-node"):
        applied(base, "TP=16")
    assert pods_of(applied(base, "TP=16", gpus_per_node=4)) == (4, 4)


SETTINGS = {
    "vllm": ("--config", "{data-parallel-size: 8, enable-expert-parallel: true, max-num-seqs: 512}"),
    "sglang": (
        "--config",
        "{tp-size: 8, dp-size: 8, ep-size: 8, enable-dp-attention: true, max-running-requests: 512}",
    ),
    "trtllm": (
        "--extra-engine-args",
        "{tensor_parallel_size: 8, moe_expert_parallel_size: 8, enable_attention_dp: true, max_num_tokens: 4608}",
    ),
}


def with_config_map(engine, settings, path="/etc/prefill.yaml"):
    volumes = "volumes: [{name: settings, configMap: {name: tuned}}]"
    mounts = "volumeMounts: [{name: settings, mountPath: /etc}]"
    arguments = [SETTINGS[engine][0], path, "--disaggregation-mode", "prefill"]
    worker = on_nodes(2, 4, engine, arguments, pod=volumes, container=mounts)
    return f"kind: ConfigMap\nmetadata: {{name: tuned}}\ndata:\n  prefill.yaml: |\n    {settings}\n---\n{worker}"


@pytest.mark.parametrize("engine", SETTINGS)
def test_a_mapping_in_a_config_map_is_the_workers_own(engine):
    base = with_config_map(engine, SETTINGS[engine][1])
    assert (applied(base, "DEP=8", "prefill"), found_by(base, "DEP=8", phase="prefill")) == (base, [])
    assert found_by(base, "DEP=16", phase="prefill") == ["limits-changed"]


@pytest.mark.parametrize("engine", SETTINGS)
def test_with_a_file_that_cannot_be_read_the_limits_stay(engine):
    text = applied(with_config_map(engine, SETTINGS[engine][1], "/elsewhere/prefill.yaml"), "DEP=8", "prefill")
    assert mapping_of(text.partition("---")[2], "prefill").label == "DEP=8"
    assert "32768" not in text and "262144" not in text


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_config_map_that_would_undo_the_mapping_is_an_error(engine):
    with pytest.raises(ShardplanError, match="undo TP=8"):
        applied(with_config_map(engine, SETTINGS[engine][1]), "TP=8", "prefill")


@pytest.mark.parametrize(
    ("engine", "settings"), [("sglang", "lora-paths: [old=/old]"), ("trtllm", "lora_config: {lora_dir: [/old]}")]
)
def test_adapters_in_a_config_map_are_not_overridden(engine, settings):
    more = {"adapter": NamedAdapter("new", "/new", ServedAdapter()), "needs": Needs(adapter=ServedAdapter())}
    with pytest.raises(ShardplanError, match="would override"):
        applied(with_config_map(engine, settings), "TP=8", "prefill", **more)


def test_a_config_map_that_is_a_template_is_passed_over():
    template = "kind: ConfigMap\nmetadata:\n  name: {{ .Release.Name }}-dashboard\n---\n"
    assert applied(template + document(), "TP=2") == template + applied(document(), "TP=2")
