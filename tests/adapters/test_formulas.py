"""Each scheme's forward pass against its formula, written out here on the stock model."""

import copy
import math

import pytest
import torch
from torch.nn.functional import gelu, layer_norm, silu

from shardplan.runtime.adapters import attach_trained
from tests.adapters.models import HEAD, IA3, MODELS, NEMO, PTUNING, QLORA, STRATEGIES, bottleneck, lora, tied
from tests.jobs import plan_for, save_model, untraced

IDS = torch.tensor([[5, 9, 200, 17, 33, 4, 81], [7, 7, 120, 64, 3, 250, 11]])
BLOCKS = ("model.layers.0", "model.layers.1")
QKV, FC1 = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), ("mlp.gate_proj", "mlp.up_proj")


class Case:
    """`ours` has the adapter, with random weights. The test does the same to `stock` by hand."""

    def __init__(self, folder, model, adapter):
        self.stock = save_model(folder / "model", MODELS[model])
        with untraced():
            self.plan = plan_for(folder, adapter=adapter)
        trained = (each for each in self.plan.layout.parameters if each.trainable)
        self.weights = {each.name: 0.3 * torch.randn(each.shape) for each in trained}
        self.ours = copy.deepcopy(self.stock)
        attach_trained(self.ours, self.plan.adapters, self.weights)
        self.ours.eval()
        self._base_logits = self.stock(IDS).logits

    def pair(self, a, b=None):
        return self.weights[f"{a}.lora_A.default.weight"], self.weights[f"{b or a}.lora_B.default.weight"]

    def weight(self, name):
        return self.stock.get_submodule(name).weight.data

    def add_to_output(self, name, update):
        self.stock.get_submodule(name).register_forward_hook(lambda _, inputs, out: out + update(inputs[0], out))

    def assert_same_logits(self, expected=None):
        expected = self.stock(IDS).logits if expected is None else expected
        assert (expected - self._base_logits).abs().max() > 0.01
        torch.testing.assert_close(self.ours(IDS).logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "scale"), [({}, 8 / 4), ({"rslora": True}, 8 / math.sqrt(4)), ({"alpha": None}, 1)]
)
def test_canonical_lora(tmp_path, options, scale):
    case = Case(tmp_path, "llama", lora(layers=[1], **options))
    for name in (*QKV, *FC1, "self_attn.o_proj", "mlp.down_proj"):
        a, b = case.pair(f"{BLOCKS[1]}.{name}")
        case.weight(f"{BLOCKS[1]}.{name}").add_(scale * b @ a)
    case.assert_same_logits()


def test_nemo_lora_has_one_a_for_each_fused_projection(tmp_path):
    case = Case(tmp_path, "llama", NEMO | {"targets": ["attention_qkv", "mlp_fc1"]})
    for block in BLOCKS:
        for group in (QKV, FC1):
            for name in group:
                a, b = case.pair(f"{block}.{group[0]}", f"{block}.{name}")
                case.weight(f"{block}.{name}").add_(2 * b @ a)
    case.assert_same_logits()


def test_dora(tmp_path):
    case = Case(tmp_path, "llama", lora(dora=True, targets=["v_proj"]))
    for name in (f"{block}.self_attn.v_proj" for block in BLOCKS):
        a, b = case.pair(name)
        direction = case.weight(name) + 2 * b @ a
        magnitude = case.weights[f"{name}.lora_magnitude_vector.default.weight"]
        case.weight(name).copy_(magnitude[:, None] * direction / direction.norm(dim=1, keepdim=True))
    case.assert_same_logits()


# For each fused projection, which of query (0), key (1) and value (2) each row is.
FUSED = {
    "gpt2": ("transformer.h.{}.attn.c_attn", [0] * 32 + [1] * 32 + [2] * 32),
    "phi3": ("model.layers.{}.self_attn.qkv_proj", [0] * 32 + [1] * 16 + [2] * 16),
    "neox": ("gpt_neox.layers.{}.attention.query_key_value", ([0] * 8 + [1] * 8 + [2] * 8) * 4),
    "falcon": ("transformer.h.{}.self_attention.query_key_value", ([0] * 16 + [1] * 8 + [2] * 8) * 2),
}


@pytest.mark.parametrize("model", FUSED)
def test_fused_projections_are_adapted_part_by_part(tmp_path, model):
    case = Case(tmp_path, model, [lora(targets=["attention_qkv"]), IA3])
    pattern, parts = FUSED[model][0], torch.tensor(FUSED[model][1])
    for name in map(pattern.format, range(2)):
        a, b = case.pair(name)
        update = torch.stack([b[row] @ a[4 * part : 4 * part + 4] for row, part in enumerate(parts)])
        scales = torch.ones(len(parts)).masked_scatter(parts > 0, case.weights.pop(f"{name}.ia3.weight"))
        case.add_to_output(name, lambda x, y, update=update, scales=scales: (y + 2 * x @ update.T) * scales - y)
    for key in (key for key in case.weights if key.endswith(".ia3.weight")):
        weight = case.weight(key.removesuffix(".ia3.weight"))
        weight.mul_(case.weights[key][:, None] if model == "gpt2" else case.weights[key])
    case.assert_same_logits()


@pytest.mark.parametrize("model", ["qwen3_moe", "gpt_oss", "llama4"])
def test_each_expert_has_its_own_pair(tmp_path, model):
    case = Case(tmp_path, model, lora(rank=3, targets=["experts.gate_up_proj", "experts.down_proj"]))
    assert len(case.weights) == 8
    for name in (key.removesuffix("_lora_A") for key in case.weights if key.endswith("_A")):
        pairs = zip(case.weights[f"{name}_lora_A"], case.weights[f"{name}_lora_B"], strict=True)
        for weight, (a, b) in zip(case.stock.get_parameter(name).data, pairs, strict=True):
            weight.add_(8 / 3 * ((b @ a).T if model == "gpt_oss" else b @ a))
    case.assert_same_logits()


def with_position(strategy, chain, x, p, mlp):
    if strategy == "mlpconcat":
        p = mlp("second") @ gelu(mlp("first") @ p)
    if strategy in ("concat", "mlpconcat"):
        return chain(torch.cat([x, p.expand(*x.shape[:-1], -1)], dim=-1))
    return chain(x + p) if strategy == "add" else chain(x) + p if strategy == "biasadd" else chain(x)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_tied_lora(tmp_path, strategy):
    case = Case(tmp_path, "llama", tied(strategy, alpha=None, variant="nemo", targets=["attention_qkv"]))
    weights, first = case.weights, f"{BLOCKS[0]}.{QKV[0]}"
    for block in BLOCKS:
        for name in QKV:
            a, b = case.pair(first, f"{BLOCKS[0]}.{name}")
            a = torch.cat([a, weights.get(f"{first}.lora_position.columns.weight", a[:, :0])], dim=1)
            p = weights.get(f"{block}.{name if strategy == 'biasadd' else QKV[0]}.lora_position.weight")

            def update(x, _, a=a, b=b, p=p):
                mlp = lambda part: weights[f"{first}.lora_position.{part}.weight"]  # noqa: E731
                return with_position(strategy, lambda x: x @ a.T @ b.T, x, p, mlp)

            case.add_to_output(f"{block}.{name}", update)
    case.assert_same_logits()


@pytest.mark.parametrize(
    ("norm", "is_tied", "strategy"),
    [
        (None, False, None),
        ("post", False, None),
        ("post", True, "concat"),
        *(("pre", True, each) for each in STRATEGIES),
    ],
)
def test_bottleneck(tmp_path, norm, is_tied, strategy):
    case = Case(tmp_path, "llama", bottleneck(norm_position=norm, weight_tying=is_tied, position_strategy=strategy))

    def update(block, slot, z):
        def own(part):
            return case.weights[f"{BLOCKS[0] if is_tied else block}.{slot}.{part}"]

        def normed(x, position):
            return layer_norm(x, x.shape[-1:], own("norm.weight"), own("norm.bias"), 1e-5) if norm == position else x

        def chain(x):
            return normed(silu(normed(x, "pre") @ own("down.weight").T) @ own("up.weight").T, "post")

        p = case.weights.get(f"{block}.{slot}.position.weight")
        return with_position(strategy, chain, z, p, lambda part: own(f"position.{part}.weight"))

    for block in BLOCKS:
        unbiased = case.weight(f"{block}.self_attn.o_proj").T
        case.add_to_output(f"{block}.self_attn.o_proj", lambda x, _, b=block, w=unbiased: update(b, "adapter_1", x @ w))
        case.add_to_output(f"{block}.mlp", lambda _, z, b=block: update(b, "adapter_2", z))
    case.assert_same_logits()


@pytest.mark.parametrize(("model", "keys_and_values"), [("llama", ("k_proj", "v_proj")), ("deepseek", ("kv_b_proj",))])
def test_ia3(tmp_path, model, keys_and_values):
    case = Case(tmp_path, model, IA3 | {"layers": [0]})
    for name in (f"{BLOCKS[0]}.self_attn.{leaf}" for leaf in keys_and_values):
        case.add_to_output(name, lambda _, y, name=name: y * case.weights[f"{name}.ia3.weight"] - y)
    case.weight(f"{BLOCKS[0]}.mlp.down_proj").mul_(case.weights[f"{BLOCKS[0]}.mlp.down_proj.ia3.weight"])
    case.assert_same_logits()


@pytest.mark.parametrize("model", ["llama", "gpt2"])
def test_ptuning(tmp_path, model):
    case = Case(tmp_path, model, PTUNING)
    table, w1, b1, w2, b2 = case.weights.values()
    prompt = gelu(table @ w1.T + b1, approximate="tanh") @ w2.T + b2

    def logits(ids):
        embedded = torch.cat([prompt.expand(2, -1, -1), case.stock.get_input_embeddings()(ids)], dim=1)
        return case.stock(inputs_embeds=embedded).logits[:, 3:]

    case.assert_same_logits(logits(IDS))
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    generated = case.ours.generate(IDS, attention_mask=torch.ones_like(IDS), do_sample=False, **options)
    expected = logits(generated.sequences)[:, -4:-1]
    torch.testing.assert_close(torch.stack(generated.logits, dim=1), expected, rtol=1e-4, atol=1e-4)


def test_mlp_head_is_not_scaled_like_logits(tmp_path):
    case = Case(tmp_path, "granitemoe", HEAD)
    expected = case.stock.model(IDS).last_hidden_state @ case.weights["score.weight"].T
    torch.testing.assert_close(case.ours(IDS).logits, expected)


@pytest.mark.parametrize("model", ["wide_llama", "gpt2"])
def test_qlora_is_lora_on_the_weights_that_bitsandbytes_gives(tmp_path, model):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    case = Case(tmp_path, model, QLORA | {"targets": ["mlp_fc2"]})
    (adapter,) = case.plan.adapters
    assert len(adapter.quantized) == {"wide_llama": 14, "gpt2": 8}[model]
    for name in adapter.quantized:
        rows = case.weight(name).T if model == "gpt2" else case.weight(name)
        rounded = dequantize_4bit(*quantize_4bit(rows.flatten(), compress_statistics=True, quant_type="nf4"))
        assert 0.05 < (rounded.view_as(rows) - rows).norm() / rows.norm() < 0.15
        rows.copy_(rounded.view_as(rows))
        if name in adapter.modules:
            a, b = case.pair(name)
            rows.add_(2 * b @ a)
    case.assert_same_logits()


@pytest.mark.parametrize("position", ["pre", "post"])
def test_dropout_position(tmp_path, position):
    case = Case(tmp_path, "tied_llama", NEMO | {"dropout": 0.5, "dropout_position": position})
    layers, x = [case.ours.get_submodule(f"{BLOCKS[0]}.{name}").train() for name in QKV], torch.randn(50, 32)
    torch.manual_seed(1)
    updates = [layer(x) - layer.base_layer(x) for layer in layers]
    torch.manual_seed(1)
    dropped = torch.dropout(x, 0.5, train=True) if position == "pre" else x
    for name, update in zip(QKV, updates, strict=True):
        a, b = case.pair(f"{BLOCKS[0]}.{QKV[0]}", f"{BLOCKS[0]}.{name}")
        expected = torch.dropout(2 * dropped @ a.T @ b.T, 0.5, train=position == "post")
        torch.testing.assert_close(update, expected, rtol=1e-4, atol=1e-4)
