import json
import subprocess
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardplan.compiler.serving.arguments import Arguments
from shardplan.compiler.serving.engine import EngineStart
from shardplan.compiler.serving.engines import ENGINES
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.serving import parse_mapping
from shardplan.serving.engines import WRITERS
from shardplan.serving.shapes import shape_of
from tests.serving import configs
from tests.serving.documents import SHAPE, STYLES, applied, document, edit, load, mapping_of, pods_of, words_of

LEFTOVERS = {
    "vllm": ["-tp", "2", "--data_parallel_size=4", "--seed", "2", "--enable-expert-parallel", "-pp", "2"],
    "sglang": ["--tp=2", "--seed", "2", "--dp", "2", "--enable-dp-attention", "--ep", "2", "--tp-size", "2"],
    "trtllm": ["--tensor-parallel-size", "2", "--seed", "2", "--override-engine-args", '{"a": {"b": "it\'s"}}'],
}
labels = st.builds("{}={}".format, st.sampled_from(["TP", "TEP", "DEP"]), st.sampled_from([2, 3, 8, 12, 16, 48]))
labels |= st.sampled_from(["TP=1,PP=2", "TP=8,PP=2", "TEP=3,PP=2", "DEP=4,PP=2"])
phases = st.sampled_from(["prefill", "decode"])
quick = settings(derandomize=True, deadline=None, max_examples=60)


@st.composite
def documents(draw, disaggregated=None):
    engine = draw(st.sampled_from(list(ENGINES)))
    return document(
        engine,
        draw(st.sampled_from([["--seed", "2"], LEFTOVERS[engine]])),
        draw(st.sampled_from(["v1alpha1", "v1beta1"])),
        draw(st.sampled_from(STYLES)),
        draw(st.booleans()) if disaggregated is None else disaggregated,
    )


@quick
@given(documents(), labels, phases, st.sampled_from([1, 4, 8]))
def test_an_edit_is_idempotent_adds_up_and_reads_back(base, label, phase, per_node):
    text = applied(base, label, phase, gpus_per_node=per_node)
    assert applied(text, label, phase, gpus_per_node=per_node) == text
    nodes, gpus = pods_of(text, phase)
    assert nodes * gpus == parse_mapping(label).devices
    assert gpus <= per_node
    assert mapping_of(text, phase).label == label
    assert all(comment in text for comment in ("# Serves the model.", "# for one pod", "# The end."))
    words = words_of(text, phase)
    assert words[words.index("--seed") + 1] == "2"


@quick
@given(documents(), labels, labels, phases)
def test_the_last_mapping_alone_counts(base, first, last, phase):
    edited = partial(applied, gpus_per_node=8)  # without it, the first edit's pods would tell the node size
    assert edited(edited(base, first, phase), last, phase) == edited(base, last, phase)


@quick
@given(documents(disaggregated=False), labels, phases, labels, phases)
def test_the_last_phase_alone_counts_for_an_aggregated_worker(base, first, first_phase, last, phase):
    edited = partial(applied, gpus_per_node=8)
    assert load(edited(edited(base, first, first_phase), last, phase)) == load(edited(base, last, phase))


def test_every_engine_has_a_writer():
    assert WRITERS.keys() == ENGINES.keys()


@pytest.mark.parametrize("label", ["TP=1", "TP=8", "TEP=1", "TEP=8", "DEP=1", "DEP=8"])
@pytest.mark.parametrize(
    ("engine", "line"),
    [
        ("vllm", "--enable-eplb --num-redundant-experts 8"),
        ("vllm", '--enable-eplb --eplb-config {"num_redundant_experts":8}'),
        ("sglang", "--moe-dense-tp-size 1 --moe-a2a-backend deepep --ep-num-redundant-experts 8"),
        ("sglang", "--moe-dense-tp-size 4"),
    ],
)
def test_the_rules_ignore_the_flags_that_an_edit_removes(engine, line, label):
    given, mapping = Arguments(tuple(line.split())), parse_mapping(label)
    written = Arguments(tuple(words_of(applied(document(engine, given.words), label))))
    before, after = (EngineStart(ENGINES[engine].newest, each, SHAPE, mapping) for each in (given, written))
    assert ENGINES[engine].rules(before) == ENGINES[engine].rules(after)


@pytest.mark.parametrize(
    ("engine", "label", "phase", "expected"),
    [
        ("vllm", "TP=8", "decode", "--tensor-parallel-size 8"),
        ("vllm", "TEP=8", "decode", "--tensor-parallel-size 8 --enable-expert-parallel"),
        ("vllm", "TP=8", "prefill", "--tensor-parallel-size 8 --max-num-seqs 1 --max-num-batched-tokens 32768"),
        (
            "vllm",
            "DEP=8",
            "prefill",
            "--tensor-parallel-size 1 --max-num-seqs 8 --max-num-batched-tokens 32768"
            " --data-parallel-size 8 --enable-expert-parallel",
        ),
        ("vllm", "TP=4,PP=2", "decode", "--tensor-parallel-size 4 --pipeline-parallel-size 2"),
        ("vllm", "TEP=4,DP=2", "decode", "--tensor-parallel-size 4 --data-parallel-size 2 --enable-expert-parallel"),
        ("sglang", "TP=4,PP=2", "decode", "--tp-size 4 --pp-size 2"),
        ("sglang", "TEP=4,DP=2", "decode", "--tp-size 8 --ep-size 8 --dp-size 2 --enable-dp-attention"),
        ("sglang", "TEP=8", "prefill", "--tp-size 8 --max-running-requests 1 --chunked-prefill-size 32768 --ep-size 8"),
        (
            "sglang",
            "DEP=8",
            "prefill",
            "--tp-size 8 --max-running-requests 8 --chunked-prefill-size 262144"
            " --ep-size 8 --dp-size 8 --enable-dp-attention",
        ),
    ],
)
def test_flags(engine, label, phase, expected):
    assert words_of(applied(document(engine), label, phase), phase) == expected.split()


@pytest.mark.parametrize(
    ("label", "sizes"), [("TP=8", (1, 8, False)), ("TEP=8", (8, 1, False)), ("DEP=8", (8, 1, True))]
)
def test_trtllm_takes_every_strategy_as_overrides(label, sizes):
    *others, flag, overrides = words_of(applied(document("trtllm", LEFTOVERS["trtllm"]), label, "prefill"))
    assert (others, flag) == (["--seed", "2"], "--override-engine-args")
    assert json.loads(overrides) == {
        "a": {"b": "it's"},
        "tensor_parallel_size": 8,
        "pipeline_parallel_size": 1,
        "context_parallel_size": 1,
        **dict(
            zip(("moe_expert_parallel_size", "moe_tensor_parallel_size", "enable_attention_dp"), sizes, strict=True)
        ),
        "max_batch_size": 8 if label == "DEP=8" else 1,
        "max_num_tokens": 32768,
    }


def test_trtllm_keeps_to_dotted_overrides_and_never_repeats_them():
    base = document("trtllm", ["--trtllm.kv_cache_config.dtype", "fp8", "--trtllm.tensor_parallel_size", "2"])
    text = applied(applied(base, "DEP=4"), "TEP=8")
    flags = words_of(text)[::2]
    assert len(flags) == len(set(flags))
    assert "--override-engine-args" not in flags
    assert mapping_of(text, "decode").label == "TEP=8"


@pytest.mark.parametrize("label", ["TP=8", "TEP=8", "DEP=1"])
def test_sglang_has_a_data_parallel_head_only_with_data_parallel_attention(label):
    base = document("sglang", ["--enable-dp-lm-head"])
    assert "--enable-dp-lm-head" not in applied(base, label, "prefill")
    assert applied(applied(base, "DEP=8", "prefill"), "DEP=8", "prefill").count("--enable-dp-lm-head") == 1


@pytest.mark.parametrize("version", ["v1alpha1", "v1beta1"])
@pytest.mark.parametrize(
    ("label", "pods"), [("DEP=16", (2, 8)), ("TP=16", (2, 8)), ("DEP=12", (2, 6)), ("TP=4", (1, 4))]
)
def test_nodes_come_from_the_new_mapping(version, label, pods):
    assert pods_of(applied(document("sglang", ["--tp", "1"], version), label)) == pods


@pytest.mark.parametrize(("engine", "expected"), [("vllm", "-tp 4 --seed 2"), ("sglang", "--tp=4 --seed 2")])
@pytest.mark.parametrize("style", STYLES)
def test_leftovers_and_duplicates_go_and_the_spelling_stays(engine, expected, style):
    text, deployed = edit(document(engine, LEFTOVERS[engine], style=style), "TP=4")
    assert words_of(text) == expected.split()
    assert [found.code for found in deployed.diagnostics] == ["flags-removed"]


def test_hybrid_balancing_is_kept_across_nodes_only():
    base = document("vllm", ["--data-parallel-hybrid-lb", "--data-parallel-size-local", "4"])
    assert words_of(applied(base, "DEP=16"))[-2:] == ["--data-parallel-size-local", "8"]
    assert not any("hybrid" in word or "local" in word for word in words_of(applied(base, "DEP=8")))


def test_a_decode_edit_keeps_the_users_limits_unless_a_rank_would_get_none():
    assert words_of(applied(document("vllm", ["--max-num-seqs", "256"]), "TP=2"))[:2] == ["--max-num-seqs", "256"]
    assert words_of(applied(document("sglang", ["--max-running-requests", "4"]), "DEP=8"))[1] == "8"


@pytest.mark.parametrize(
    ("more", "tokens"), [([], "131072"), (["--max-model-len=64K"], "65536"), (["--max-model-len", "9"], "32768")]
)
def test_unchunked_prefill_takes_the_longest_request(more, tokens):
    text = applied(document("vllm", ["--no-enable-chunked-prefill", *more]), "TP=2", "prefill")
    assert words_of(text)[-2:] == ["--max-num-batched-tokens", tokens]


def with_script(script, engine="vllm"):
    content = load(document(engine, version="v1alpha1", style="shell"))
    content["spec"]["services"]["only"]["extraPodSpec"]["mainContainer"]["args"] = [script]
    return json.dumps(content)


def script_of(text):
    (script,) = json.loads(text)["spec"]["services"]["only"]["extraPodSpec"]["mainContainer"]["args"]
    return script


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("{} --model m  2>&1 | tee -tp 1", "{} --model m --tensor-parallel-size 4  2>&1 | tee -tp 1"),
        ("""a && {} -tp $N --x "a | $B" --y 'c; d' &""", """a && {} -tp 4 --x "a | $B" --y 'c; d' &"""),
        ("{} >log -dp 2 -tp=$(nproc | cut -c1) # it's -tp 1", "{} >log -tp=4 # it's -tp 1"),
        ("{} \\\n  -tp 1 \\\n  -dp 2 \\\n  --x\nwait\n", "{} \\\n  -tp 4 \\\n  --x\nwait\n"),
        ("cat >f <<'END'\ndon't\nEND\n{} -tp 1", "cat >f <<'END'\ndon't\nEND\n{} -tp 4"),
    ],
)
def test_a_shell_line_stays_one_item_and_changes_only_in_the_engines_words(before, after):
    engine = "python3 -m dynamo.vllm"
    assert script_of(applied(with_script(before.format(engine)), "TP=4")) == after.format(engine)


@pytest.mark.parametrize(
    ("line", "unread"),
    [
        ("-tp 1 $EXTRA_ARGS", "$EXTRA_ARGS"),
        ("${MORE} -tp 1", "${MORE}"),
        ('-tp=1 "$@"', "$@"),
        ("-tp 1 --enforce-eager $MORE | tee $LOG", "$MORE"),
        ("-tp 1 --headless $VLLM_OPTS", "$VLLM_OPTS"),
        ("-tp 1 $(cat flags)", "$(cat flags)"),
        ('--model $MODEL -tp $N --port=$PORT --seed "${SEED}" >$LOG', None),
    ],
)
def test_a_variable_that_may_hold_flags_is_a_warning(line, unread):
    text, deployed = edit(with_script(f"python3 -m dynamo.vllm {line}"), "TP=4")
    expected = [("unread-settings", f"the worker also takes arguments from {unread}, which was not checked")]
    assert [(found.code, found.message) for found in deployed.diagnostics] == (expected if unread else [])
    assert (unread or "$MODEL") in script_of(text)


@pytest.mark.parametrize(
    ("engine", "limits"),
    [
        ("vllm", ["--max-num-seqs", "256", "--max-num-batched-tokens=8192"]),
        ("sglang", ["--max-running-requests", "256", "--chunked-prefill-size", "8192"]),
        ("trtllm", ["--max-batch-size", "256", "--max-num-tokens", "8192"]),
        ("trtllm", ["--trtllm.max_batch_size", "256", "--trtllm.max_num_tokens", "8192"]),
        ("trtllm", ["--override-engine-args", '{"max_batch_size": 256, "max_num_tokens": 8192}']),
    ],
)
def test_limits_that_change_are_told_with_their_values(engine, limits):
    base = document(engine, limits)
    text, deployed = edit(base, "TP=2", "prefill")
    (note,) = deployed.diagnostics
    assert note.code == "limits-changed"
    assert " 256 with 1 and " in note.message
    assert note.message.endswith(" 8192 with 32768")
    (note,) = edit(text, "TP=2", "decode")[1].diagnostics
    assert (note.code, note.message.count("removed")) == ("limits-changed", 2)
    assert edit(text, "TP=2", "prefill")[1].diagnostics == edit(base, "TP=2", "decode")[1].diagnostics == ()


@pytest.mark.parametrize("key", ["pipeline_parallel_size", "context_parallel_size"])
@pytest.mark.parametrize(
    "form", ["--{} 2", "--trtllm.{} 2 --trtllm.cp_config.a b", '--override-engine-args {{"{}":2,"cp_config":{{}}}}']
)
def test_trtllm_loses_pipeline_and_context_sizes(key, form):
    base = document("trtllm", form.format(key).split())
    text, deployed = edit(base, "TP=4")
    assert mapping_of(base, "decode") == (parse_mapping("TP=1,PP=2") if "pipeline" in key else None)
    assert mapping_of(text, "decode").label == "TP=4"
    assert "cp_config" not in text
    assert [found.message for found in deployed.diagnostics] == [f"removed --{key}"]


def test_a_real_shell_passes_the_words_that_were_meant():
    base = with_script("printf '%s\\n' -m dynamo.trtllm --model-path m | cat", "trtllm")
    script = script_of(applied(base, "DEP=2", model_path="it's $(false); a name"))
    lines = subprocess.run(["sh", "-c", script], capture_output=True, text=True, timeout=10).stdout.splitlines()
    assert lines[3] == "it's $(false); a name"
    assert json.loads(lines[5])["enable_attention_dp"] is True


@pytest.mark.parametrize("phase", ["prefill", "decode"])
@pytest.mark.parametrize("names", [("prefill", "decode"), ("VllmPrefillWorker", "VllmWorker")])
def test_workers_without_a_declared_role_are_told_by_name(names, phase):
    base = document(version="v1alpha1", disaggregated=True).replace("first", names[0]).replace("second", names[1])
    base = "".join(line for line in base.splitlines(keepends=True) if "subComponentType" not in line)
    text, deployed = edit(base, "TP=4", phase)
    other = names[phase == "prefill"]
    assert deployed.worker == names[phase == "decode"]
    assert load(text)["spec"]["services"][other] == load(base)["spec"]["services"][other]


def test_requests_and_rdma_follow_the_limit():
    more = '# for one pod\n          custom: {rdma/ib: "1"}\n        requests: {gpu: "1", cpu: "1"}'
    text = applied(document(version="v1alpha1").replace("# for one pod", more), "TP=4")
    resources = load(text)["spec"]["services"]["only"]["resources"]
    assert resources == {"limits": {"gpu": "4", "custom": {"rdma/ib": "4"}}, "requests": {"gpu": "4", "cpu": "1"}}


def test_other_resources_in_the_file_stay():
    before, after = "kind: ConfigMap\ndata:   {a: b}\n---\n", "--- # last\nkind: Service\n"
    assert applied(before + document() + after, "TP=2") == before + applied(document(), "TP=2") + after


def test_another_model_is_a_warning_until_it_is_set():
    base = document("sglang", ["--served-model-name", "acme/model"]).replace("acme/model", "acme/tiny")
    assert [found.code for found in edit(base, "TP=2")[1].diagnostics] == ["other-model"]
    text, deployed = edit(base, "TP=2", model_path="/models/big")
    assert (text.count("/models/big"), deployed.diagnostics) == (2, ())


def test_the_workers_own_arguments_count_in_the_verdict():
    shape, whole = shape_of(configs.DEEPSEEK_V3), ["--moe-dense-tp-size", "1", "--moe-a2a-backend", "deepep"]
    assert pods_of(applied(document("sglang", whole), "DEP=32", shape=shape)) == (4, 8)
    with pytest.raises(ShardplanError, match="leaves 576"):
        applied(document("sglang"), "DEP=32", shape=shape)


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("", "not-a-deployment"),
        (document() + "---\n" + document(), "not-a-deployment"),
        (document(version="v2"), "not-a-deployment"),
        (document().replace("  components:", "\tcomponents:"), "syntax"),
        (document().replace("dynamo.vllm", "other"), "no-worker"),
        (document(disaggregated=True).replace("type: prefill", "type: decode"), "no-worker"),
        (document("vllm", ["--disaggregation-mode", "prefill"]), "no-worker"),
        (document("trtllm", ["--override-engine-args", "$JSON"]), "cannot-edit"),
        (document("trtllm", ["--override-engine-args", '{"a": 1}', "--trtllm.b", "2"]), "cannot-edit"),
        (with_script('python3 -m dynamo.trtllm --override-engine-args "{\\"a\\": \\"$A\\"}"'), "cannot-edit"),
        (with_script("python3 -m dynamo.vllm --model 'open"), "cannot-edit"),
        (with_script("python3 -m dynamo.vllm & python3 -m dynamo.vllm"), "cannot-edit"),
    ],
)
def test_refusals_name_the_file(text, code):
    with pytest.raises(ShardplanError) as raised:
        applied(text, "TP=2")
    assert [(found.code, found.file) for found in raised.value.diagnostics] == [(code, "base.yaml")]
