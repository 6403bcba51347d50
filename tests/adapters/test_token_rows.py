"""Token rows and an extended vocabulary at run time: against one plain process, stock peft and stock transformers."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
import torch.distributed as dist
from peft import AutoPeftModelForCausalLM, AutoPeftModelForSequenceClassification, LoraConfig, get_peft_model
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.functional import cross_entropy, linear
from transformers import AutoModelForCausalLM

from shardplan import ShardplanError, apply_plan, export_model, load_adapted
from shardplan.data.examples import Example, StepBatch
from shardplan.files.importers.adapters import with_adapter_read
from shardplan.files.saved_adapters import init_from_errors
from shardplan.runtime.adapters.token_rows import HeadRows
from shardplan.runtime.compat.torch import whole
from shardplan.runtime.tensors import slices
from shardplan.runtime.weights.vocabulary import extended_part
from shardplan.schemas.graph.probe import LogitTransform
from shardplan.schemas.plan.adapters import token_rows_in
from shardplan.schemas.plan.forward import ChunkedLoss
from shardplan.training.kernels.cross_entropy import ChunkedHead
from shardplan.training.objectives import objective_for
from shardplan.training.step import accumulate_gradients
from shardplan.training.token_rows import optional_token_ids
from shardplan.verification.case import prepare_case
from shardplan.verification.compare import compare_case
from shardplan.verification.deep import check_deep
from tests.adapters.models import HEAD, IA3, MODELS, PTUNING, QLORA, bottleneck, label_of, lora
from tests.jobs import CONFIGS, share_model, spec_for, write_config
from tests.token_records import new_tokens, plan_with_record, save_tokenizer_of_size, share_model_and_tokenizer

SHARD, REPLICATE, TENSOR = {"shard": 2}, {"replicate": 2}, {"tensor": 2}
MERGE = {"merge": True}
ON_HEAD = lora(targets=["attention", "lm_head"])
ALL_MODELS = MODELS | {
    "biased_head": {**CONFIGS["qwen3"], "model_type": "phi"},
    "padded_llama": {**CONFIGS["tied_llama"], "pad_token_id": 9},
}
# Old tokens in both halves of the vocabulary, and two new ones.
TOKENIZER = new_tokens(2, train=[9, 200])
ROWS = [9, 200, 256, 257]
IDS = torch.tensor([[5, 9, 256, 200, 17, 257, 4, 256]])
EXAMPLES = [IDS[0].tolist(), [257, 9, 30, 200, 200]]
TRAIN = {"optimizer": {"lr": 0.01}}


def label(value):
    if isinstance(value, list) or (isinstance(value, dict) and "scheme" in value):
        return label_of(value)
    return "-".join(value) if isinstance(value, dict) else None


def start(folder, parallel, adapter=None, tokenizer=TOKENIZER, **sections):
    plan = plan_with_record(folder, parallel, adapter=adapter, tokenizer=tokenizer, train=TRAIN, **sections)
    return apply_plan(plan, folder)


def backward(sharded):
    score = 1.0 if sharded.plan.objective.name == "scoring" else None
    batch = StepBatch.of([Example(ids, ids, score) for ids in EXAMPLES])
    return accumulate_gradients(sharded, objective_for(sharded), batch).sum().item()


def train(sharded):
    for _ in range(2):
        backward(sharded)
        sharded.step()
    return sharded


def whole_weights(sharded):
    sharded.reshard()
    return {name: whole(each, sharded.ranks.device) for name, each in sharded.parameters.items()}


def logits_of(sharded):
    with sharded.evaluating():
        return sharded.module(input_ids=IDS).logits


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("model", "parallel", "adapter"),
    [
        ("tied_llama", SHARD, lora()),
        ("llama", REPLICATE, QLORA),
        ("tied_llama", TENSOR, [PTUNING, IA3]),
        ("biased_head", TENSOR, {"scheme": "selective", "targets": ["bias"]}),
        ("biased_head", TENSOR, ON_HEAD),
        ("llama", SHARD, {"scheme": "selective", "targets": ["embedding"]}),
        ("gemma2", SHARD, [HEAD, lora()]),
        ("tied_llama", {"pipeline": 2}, lora()),
        ("llama", {"pipeline": 2}, lora()),
    ],
    ids=label,
)
def test_verify_covers_the_rows(model, parallel, adapter):
    with TemporaryDirectory() as name:
        folder = write_config(Path(name, "model"), ALL_MODELS[model]).parent
        sections = {"adapter": adapter, "tokenizer": TOKENIZER}
        spec, plan = spec_for(parallel, **sections), plan_with_record(folder, parallel, **sections)
        case = prepare_case(spec, plan, folder, spec.degrees, spec.cluster, folder / "case")
        found = compare_case(case, folder / "case")
    if found is not None:
        assert set(token_rows_in(plan.adapters).weights) <= {each.name for each in found}
        assert [each for each in found if not each.ok] == []


def stock_peft_like(sharded, stock):
    """peft's own LoRA and trainable tokens, with the sharded model's values. Returns it, and its trained weights."""
    weights, rows = whole_weights(sharded), token_rows_in(sharded.plan.adapters)
    stock.resize_token_embeddings(258)
    indices = {matrix.module: ROWS for matrix in rows.untied_matrices}
    config = LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj"], trainable_token_indices=indices)
    model = get_peft_model(stock, config).base_model.model
    names = {name: name for name in sharded.trainable}
    names |= {each.rows: f"{each.module}.token_adapter.trainable_tokens_delta.default" for each in rows.untied_matrices}
    trained = {ours: model.get_parameter(theirs) for ours, theirs in names.items()}
    for name, parameter in trained.items():
        parameter.data.copy_(weights[name])
    return model, trained


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("model", "parallel"),
    [("llama", TENSOR), ("padded_llama", TENSOR), ("gemma2", SHARD), ("biased_head", REPLICATE)],
    ids=label,
)
def test_gradients_equal_those_of_stock_peft(tmp_path, model, parallel):
    stock = share_model(tmp_path / "model", ALL_MODELS[model])
    sharded = train(start(tmp_path, parallel, lora(targets=["q_proj"])))
    assert sharded.plan.forward.loss.kind == "chunked"
    reference, trained = stock_peft_like(sharded, stock)
    losses = [
        cross_entropy(reference(ids[None]).logits[0, :-1], ids[1:], reduction="sum")
        for ids in map(torch.tensor, EXAMPLES)
    ]
    expected = sum(losses) / sum(len(ids) - 1 for ids in EXAMPLES)
    expected.backward()

    assert backward(sharded) == pytest.approx(expected.item(), rel=1e-5)
    gradients = {name: whole(each.grad, sharded.ranks.device) for name, each in sharded.trainable.items()}
    torch.testing.assert_close(gradients, {name: each.grad for name, each in trained.items()}, rtol=1e-4, atol=1e-6)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_split", [False, True])
def test_log_probs_with_rows_equal_those_of_the_changed_matrix(is_split):
    torch.manual_seed(0)
    head, ids, targets = nn.Linear(8, 12), (0, 5, 6, 11), torch.tensor([5, 1, 11, 6, 7])
    hidden, table, scales = torch.randn(5, 8, requires_grad=True), torch.randn(4, 8, requires_grad=True), torch.randn(5)
    logits = linear(hidden, head.weight.index_copy(0, torch.tensor(ids), table), head.bias)
    expected = -cross_entropy(logits, targets, reduction="none")
    head.requires_grad_(False)
    if is_split:
        mesh = init_device_mesh("cpu", (2,))
        head.weight, head.bias = (nn.Parameter(distribute_tensor(each, mesh, [Shard(0)])) for each in head.parameters())

    settings = ChunkedLoss(head="", transform=LogitTransform(), chunk_tokens=2)
    found = ChunkedHead.of(head, settings, HeadRows(table, ids, torch.tensor(ids))).log_probs(hidden, targets)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each @ scales, (hidden, table)) for each in (found, expected)))


@pytest.mark.ranks(2)
def test_new_rows_are_the_mean_and_the_same_on_every_layout(tmp_path):
    stock = share_model(tmp_path / "model", ALL_MODELS["biased_head"]).state_dict()
    first, *others = (whole_weights(start(tmp_path, each)) for each in (SHARD, REPLICATE, TENSOR))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    for name in ("model.embed_tokens.weight", "lm_head.weight", "lm_head.bias"):
        assert first[name][:256].equal(stock[name])
        torch.testing.assert_close(first[name][256:], torch.stack([stock[name].mean(0)] * 2))
    adapted = whole_weights(start(tmp_path, SHARD, lora()))
    assert adapted["token_rows.embedding"].equal(first["model.embed_tokens.weight"][ROWS])
    assert adapted["token_rows.head"].equal(first["lm_head.weight"][ROWS])


def test_a_rank_reads_little_more_than_its_shard_of_a_large_matrix():
    matrix, boxes = torch.randn(100_000, 4) + 1, []

    def read(box):
        boxes.append(box)
        return matrix[slices(box)]

    part = extended_part(read, matrix.shape, (range(99_000, 100_003), range(2, 4)))
    assert sum(len(box[0]) for box in boxes) < 6000
    assert part[:1000].equal(matrix[99_000:, 2:])
    assert part[1000:].equal(extended_part(read, matrix.shape, (range(100_001, 100_004), range(4)))[:, 2:])
    torch.testing.assert_close(part[-1], matrix.mean(0)[2:], rtol=0, atol=0.05)


@pytest.mark.ranks(2)
def test_in_bf16_the_rows_start_as_the_base_and_are_trained_in_fp32(tmp_path):
    share_model(tmp_path / "model", "gemma2")
    sharded = start(tmp_path, SHARD, lora(), precision="bf16")
    assert logits_of(sharded).equal(logits_of(start(tmp_path, SHARD, precision="bf16")))
    before = whole_weights(sharded)["token_rows.embedding"].clone()
    after = whole_weights(train(sharded))["token_rows.embedding"]
    assert after.dtype == torch.float32
    assert (after != before).any(dim=1).all()


def loaded(out, outputs):
    adapter = out / "adapter" if (out / "config.json").exists() else out
    if adapter != out:
        yield "whole", AutoModelForCausalLM.from_pretrained(out)
    if adapter.exists():
        yield "ours", load_adapted(adapter)
    if (adapter / "adapter_config.json").exists():
        save_tokenizer_of_size(adapter, 258)
        if json.loads((adapter / "adapter_config.json").read_text())["task_type"] == "SEQ_CLS":
            yield "peft", AutoPeftModelForSequenceClassification.from_pretrained(adapter, num_labels=outputs)
        else:
            yield "peft", AutoPeftModelForCausalLM.from_pretrained(adapter)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("model", "parallel", "adapter", "ways"),
    [
        ("biased_head", TENSOR, None, {"whole"}),
        ("biased_head", SHARD, lora() | MERGE, {"ours", "peft", "whole"}),
        ("gemma2", REPLICATE, lora() | MERGE, {"ours", "peft", "whole"}),
        ("llama", TENSOR, IA3 | MERGE, {"ours", "peft", "whole"}),
        ("gpt2", SHARD, IA3, {"ours", "peft"}),
        ("llama", SHARD, PTUNING, {"ours", "peft"}),
        ("llama", SHARD, ON_HEAD | {"dora": True} | MERGE, {"ours", "peft", "whole"}),
        ("tied_llama", SHARD, ON_HEAD, {"ours", "peft"}),
        ("tied_llama", SHARD, [HEAD, lora()], {"ours", "peft"}),
        ("tied_llama", SHARD, {"scheme": "selective", "targets": ["embedding"]}, {"ours"}),
        ("llama", SHARD, bottleneck(), {"ours"}),
    ],
    ids=lambda value: "ways" if isinstance(value, set) else label(value),
)
def test_every_way_to_load_the_export_gives_the_same_logits(tmp_path, model, parallel, adapter, ways):
    share_model_and_tokenizer(tmp_path / "model", ALL_MODELS[model])
    sharded = train(start(tmp_path, parallel, adapter))
    export_model(sharded, tmp_path / "out", tmp_path)
    expected = logits_of(sharded)
    if dist.get_rank() > 0:
        return
    found = {way: each(input_ids=IDS).logits.detach() for way, each in loaded(tmp_path / "out", expected.shape[-1])}
    assert found.keys() == ways
    for way, logits in found.items():
        # A classifier gives only the last position, and peft also gives those of a prompt.
        logits = logits[:, None] if logits.ndim == 2 else logits[:, -IDS.shape[1] :]
        assert (logits - expected[:, -logits.shape[1] :]).abs().max() < 1e-4, way


@pytest.mark.ranks(2)
def test_a_random_model_is_built_with_the_extended_vocabulary(tmp_path):
    share_model_and_tokenizer(tmp_path / "model", "tied_llama")
    sharded = start(tmp_path, SHARD, init="random")
    export_model(sharded, tmp_path / "out", tmp_path)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert exported.config.vocab_size == 258
    torch.testing.assert_close(exported(IDS).logits, logits_of(sharded))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("adapter", [lora(), IA3], ids=label)
def test_init_from_continues_saved_rows_and_starts_the_others_from_the_base(tmp_path, adapter):
    share_model_and_tokenizer(tmp_path / "model", "llama")
    first = train(start(tmp_path, SHARD, adapter, new_tokens(2, train=[200])))
    export_model(first, tmp_path / "with", tmp_path)
    export_model(start(tmp_path, SHARD, adapter, {}), tmp_path / "without", tmp_path)
    saved, fresh = whole_weights(first), whole_weights(start(tmp_path, SHARD, adapter))

    for folder, expected in (("with", saved), ("without", {name: each[1:] for name, each in fresh.items()})):
        again = start(tmp_path, REPLICATE, adapter | {"init_from": folder})
        assert list(init_from_errors(again.plan, tmp_path)) == []
        for name in ("token_rows.embedding", "token_rows.head"):
            assert whole_weights(again)[name].equal(torch.cat([fresh[name][:1], expected[name]]))

    dropping = plan_with_record(tmp_path, SHARD, adapter=adapter | {"init_from": "with"}, tokenizer=new_tokens(2))
    (error,) = init_from_errors(dropping, tmp_path)
    assert "for the tokens 200, which would be lost" in error.message
    with pytest.raises(ShardplanError, match="would be lost"):
        apply_plan(dropping, tmp_path)


@pytest.mark.ranks(2)
def test_automatic_rows_are_optional_unless_the_earlier_adapter_has_them(tmp_path):
    share_model(tmp_path / "model", "llama")
    first = start(tmp_path, SHARD, lora(), {}, untrained=(9,))
    export_model(first, tmp_path / "out", tmp_path)
    assert optional_token_ids(first.plan, tmp_path) == (9,)
    assert optional_token_ids(plan_with_record(tmp_path, adapter=lora(), tokenizer=TOKENIZER), tmp_path) == ()

    spec, notes = with_adapter_read(spec_for(adapter={"file": "out", "init_from": "out"}), tmp_path)
    assert [note.code for note in notes] == ["option-without-effect"]
    again = plan_with_record(tmp_path, adapter=spec.adapter, untrained=(9,))
    assert list(init_from_errors(again, tmp_path)) == []
    assert optional_token_ids(again, tmp_path) == ()


@pytest.mark.ranks(2)
def test_a_job_goes_on_from_the_rows_that_peft_trained(tmp_path):
    stock = share_model(tmp_path / "model", "tied_llama")
    torch.manual_seed(0)
    theirs = get_peft_model(stock, LoraConfig(target_modules=["q_proj"], trainable_token_indices=[200, 9]))
    for parameter in (each for each in theirs.parameters() if each.requires_grad):
        parameter.data.normal_(std=0.1)
    folder = f"peft{dist.get_rank()}"
    theirs.save_pretrained(tmp_path / folder)
    dist.barrier()

    adapter, tokenizer = {"file": "peft0", "init_from": "peft0"}, new_tokens(0, train=[9, 200])
    with pytest.raises(ShardplanError, match="trainable_token_indices"):
        with_adapter_read(spec_for(adapter=adapter), tmp_path)
    spec, _ = with_adapter_read(spec_for(adapter=adapter, tokenizer=tokenizer), tmp_path)
    sharded, ids = start(tmp_path, SHARD, spec.adapter, tokenizer), IDS % 256
    assert list(init_from_errors(sharded.plan, tmp_path)) == []
    with sharded.evaluating():
        torch.testing.assert_close(sharded.module(input_ids=ids).logits, theirs(ids).logits, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("parallel", [SHARD, TENSOR], ids=label)
def test_a_deep_check_runs_the_rows_on_fake_tensors(tmp_path, parallel):
    write_config(tmp_path / "model", "llama")
    plan = plan_with_record(tmp_path, parallel, adapter=lora(), tokenizer=TOKENIZER)
    assert [found.code for found in check_deep(plan, tmp_path)] == ["deep-peak"]
