"""A module that the caller builds, trained in the caller's loop, against one plain process."""

import copy

import pytest
import torch
import torch.distributed as dist
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.functional import cross_entropy
from transformers import BertConfig, BertForMaskedLM, T5Config, T5ForConditionalGeneration

from shardplan import ShardplanError, apply_plan, compile_module, export_model, load_checkpoint, save_checkpoint
from shardplan.runtime.building.own_module import build_skeleton
from shardplan.runtime.compat.torch import whole
from shardplan.runtime.parallel.control import on_first_rank
from tests.jobs import LORA

IDS = torch.randint(4, 50, (5, 6), generator=torch.Generator().manual_seed(0))
LABELS = IDS.flip(1).masked_fill(IDS % 3 == 0, -100)


class Tagger(nn.Module):
    """With a tie, a scalar, a frozen weight, a drawn buffer and an initialiser that cannot be replayed."""

    def __init__(self, width=16):
        super().__init__()
        self.embed = nn.Embedding(50, width)
        self.register_buffer("positions", torch.randn(6, width), persistent=False)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(width, 2, 24, 0.0, batch_first=True) for _ in range(2))
        self.mix = nn.Sequential(nn.Linear(width, 24), nn.GELU(), nn.Linear(24, width))
        self.temperature = nn.Parameter(torch.tensor(0.3))
        self.head = nn.Linear(width, 50)
        self.head.weight = self.embed.weight
        self.head.bias.requires_grad_(False)
        nn.init.orthogonal_(self.mix[0].weight)

    def forward(self, ids):
        hidden = self.embed(ids) + self.positions
        for layer in self.layers:
            hidden = layer(hidden)
        return self.head(self.mix(hidden)) * self.temperature


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    return T5ForConditionalGeneration(T5Config(vocab_size=50, dropout_rate=0.0, decoder_start_token_id=0, **sizes))


def bert():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return BertForMaskedLM(BertConfig(vocab_size=50, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes))


def summed_loss(module, rows):
    ids = IDS[rows]
    extra = {"decoder_input_ids": ids, "use_cache": False} if hasattr(module, "decoder") else {}
    output = module(ids, **extra)
    logits = getattr(output, "logits", output)
    return cross_entropy(logits.flatten(0, 1).float(), LABELS[rows].flatten(), reduction="sum")


def plan_of(module, parallel=None, **sections):
    train = {"steps": 2, "optimizer": {"name": "sgd", "lr": 0.5, "momentum": 0.9}} | sections.pop("train", {})
    cluster = {"device": "cpu", "devices_per_node": 2}
    spec = {"cluster": cluster, "parallel": parallel or {"shard": 2}, "precision": "fp32", "train": train}
    return compile_module(module, spec | sections).unwrap()


def backward(sharded):
    mine = sharded.share(len(IDS))
    labels = sharded.total((LABELS[mine] != -100).sum())
    for rows in (slice(mine.start, mine.start + 1), slice(mine.start + 1, mine.stop)):
        with sharded.micro_batch(last=rows.stop == mine.stop):
            (summed_loss(sharded.module, rows) / labels).backward()


def wholes(tensors):
    return {name: whole(each, torch.device("cpu")).clone() for name, each in tensors.items()}


def assert_trains_as(sharded, plain):
    trained = {name: each for name, each in plain.named_parameters() if each.requires_grad}
    optimizer = torch.optim.SGD(trained.values(), 0.5, momentum=0.9)
    for step in (1, 2):
        sharded.begin_step(step)
        backward(sharded)
        (summed_loss(plain, slice(None)) / (LABELS != -100).sum()).backward()
        gradients = wholes({name: each.grad for name, each in sharded.trainable.items()})
        torch.testing.assert_close(gradients, {name: each.grad for name, each in trained.items()}, rtol=1e-4, atol=1e-5)
        with sharded.evaluating():  # gathers the weights just before they change
            summed_loss(sharded.module, slice(0, 1))
        assert sharded.step() == pytest.approx(nn.utils.clip_grad_norm_(trained.values(), 1.0).item(), rel=1e-4)
        optimizer.step(), optimizer.zero_grad()
    torch.testing.assert_close(wholes(sharded.trainable), wholes(trained), rtol=1e-4, atol=1e-5)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("factory", "parallel", "sections"),
    [
        (Tagger, {"shard": 2}, {}),
        (Tagger, {"replicate": 2}, {"train": {"activation_checkpointing": True}}),
        (
            Tagger,
            {"tensor": 2},
            {"sharding": {"tensor": {"layers.*.linear1": "colwise", "layers.*.linear2": "rowwise"}}},
        ),
        (t5, {"shard": 2}, {"train": {"activation_checkpointing": True}}),
        (bert, {"shard": 2}, {}),
    ],
)
def test_a_factory_trains_as_in_one_process(factory, parallel, sections):
    torch.manual_seed(dist.get_rank() + 10)
    sharded = apply_plan(plan_of(factory, parallel, **sections), module=factory)
    torch.manual_seed(0)
    assert_trains_as(sharded, factory())


@pytest.mark.ranks(2)
def test_a_module_starts_from_the_first_ranks_values_and_exports_its_state(tmp_path):
    torch.manual_seed(dist.get_rank())
    module = Tagger()
    plain = copy.deepcopy(module) if dist.get_rank() == 0 else (torch.manual_seed(0), Tagger())[1]
    sharded = apply_plan(plan_of(module), module=module)
    assert sharded.module is module and module.head.weight is module.embed.weight
    assert_trains_as(sharded, plain)
    export_model(sharded, tmp_path / "out")
    assert {file.name for file in (tmp_path / "out").iterdir()} == {"model.safetensors", ".shardplan-export"}
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), wholes(dict(plain.named_parameters())))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("factory", [t5, bert])
def test_a_source_gives_the_weights_and_transformers_loads_the_export(tmp_path, factory):
    torch.manual_seed(5)
    plain = factory()
    plain.save_pretrained(tmp_path / "model")
    dist.barrier()
    sharded = apply_plan(plan_of(factory, model={"source": str(tmp_path / "model")}), module=factory)
    assert_trains_as(sharded, plain)
    export_model(sharded, tmp_path / "out")
    torch.testing.assert_close(type(plain).from_pretrained(tmp_path / "out").state_dict(), plain.state_dict())


@pytest.mark.ranks(2)
def test_a_folder_of_weights_needs_no_config(tmp_path):
    torch.manual_seed(5)
    weights = wholes(dict(Tagger().named_parameters()))
    on_first_rank(lambda: save_file(weights, tmp_path / "model.safetensors"))
    sharded = apply_plan(plan_of(Tagger, model={"source": str(tmp_path)}), module=Tagger)
    torch.testing.assert_close(wholes(sharded.parameters), weights, rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_lora_in_bf16_resumes_bit_for_bit_into_a_model_that_has_already_run(tmp_path):
    plan = plan_of(Tagger, precision="bf16", adapter=LORA | {"targets": ["linear1", "mix.2"]})
    first, second = (apply_plan(plan, module=Tagger) for _ in range(2))
    assert load_checkpoint(first, tmp_path).step == 0
    backward(first), first.step()
    save_checkpoint(first, tmp_path, step=1, examples=5)
    with torch.no_grad():
        summed_loss(second.module, slice(0, 1))
    assert load_checkpoint(second, tmp_path).model_dump() == {"step": 1, "examples": 5}
    for each in (first, second):
        backward(each), each.step()
    assert len(first.trainable) == 6 and all(each.any() for each in wholes(first.trainable).values())
    torch.testing.assert_close(wholes(second.trainable), wholes(first.trainable), rtol=0, atol=0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("factory", [Tagger, t5])
def test_stock_peft_loads_the_adapter_of_any_module(tmp_path, factory):
    sharded = apply_plan(plan_of(factory, adapter=LORA), module=factory)
    backward(sharded), sharded.step()
    export_model(sharded, tmp_path / "out")
    torch.manual_seed(0)
    plain, rows = factory(), slice(None)
    with sharded.evaluating():
        before, trained = summed_loss(plain, rows), summed_loss(sharded.module, rows)
        # In eval mode, torch's encoder layer takes a fused path that skips peft's layers.
        loaded = PeftModel.from_pretrained(plain, tmp_path / "out").train()
        torch.testing.assert_close(summed_loss(loaded, rows), trained)
    assert abs(trained - before) > 0.01


@pytest.mark.ranks(2)
def test_the_wrong_module_or_none_is_refused():
    plan = plan_of(Tagger)
    with pytest.raises(ShardplanError, match="differs from the plan"):
        apply_plan(plan, module=Tagger(width=8))
    with pytest.raises(ShardplanError, match="only its own script can build"):
        apply_plan(plan)
    with torch.device("meta"):
        empty = Tagger()
    with pytest.raises(ShardplanError, match="is on the meta device"):
        apply_plan(plan, module=empty)


def test_a_factory_is_compiled_without_its_weights_and_gives_the_modules_plan():
    assert all(each.is_meta for each in build_skeleton(Tagger).parameters())
    plan = plan_of(Tagger)
    assert plan == plan_of(Tagger()) and not plan.diagnostics
    assert [unit.name for unit in plan.layout.units] == ["layers.0", "layers.1", "<root>"]
    assert plan.summary.trainable_parameters == sum(each.numel() for each in Tagger().parameters()) - 50


def test_a_compiled_module_is_refused_since_its_export_would_have_other_names():
    module = Tagger()
    module.layers[1] = torch.compile(module.layers[1])
    with pytest.raises(ShardplanError, match=r"layers\.1 is wrapped by torch\.compile"):
        plan_of(module)


def test_mistakes_in_the_spec_are_reported_with_their_place(tmp_path):
    (tmp_path / "job.yaml").write_text("cluster: {device: cpu}\nadapter: {scheme: lora, targets: [out_proj]}\n")
    (found,) = compile_module(Tagger, tmp_path / "job.yaml").diagnostics
    assert (found.code, found.line) == ("target-unmatched", 2)
    assert [each.path for each in compile_module(Tagger, {"cluster": {"device": "cpu"}, "trian": {}}).diagnostics] == [
        "trian"
    ]
