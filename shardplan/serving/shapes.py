"""Reads a model's serving shape from config.json, by its keys and never by its name."""

from collections.abc import Mapping
from pathlib import Path

from shardplan.files.paths import under
from shardplan.models.lock_files import lock_in
from shardplan.models.sources import find_model_files, parse_config
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.graph.sources import Source
from shardplan.schemas.serving.shape import (
    Attention,
    CompressedAttention,
    DenseMlp,
    ExpertDesign,
    ExpertSizes,
    GroupedAttention,
    Indexer,
    LatentAttention,
    Recurrent,
    ServingShape,
    Tower,
    WindowHeads,
)
from shardplan.serving.config_reader import ConfigReader, as_list, as_mapping, as_size
from shardplan.serving.layers import Layers, compression_ratios, read_layers
from shardplan.serving.quantization import has_fp8_cache, weight_format

_NESTED = ("thinker_config", "text_config", "llm_config", "language_config", "ffn_config", "attn_config")
_HEADS = ("num_attention_heads", "n_head", "n_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "multi_query_group_num", "num_attention_groups", "kv_n_heads")
_WIDTH = ("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner")
_EXPERTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_ACTIVE_EXPERTS = ("num_experts_per_tok", "top_k_experts", "num_experts_per_token", "moe_top_k", "moe_topk", "moe_k")
_SHARED_WIDTH = (
    "moe_shared_expert_intermediate_size",
    "shared_expert_intermediate_size",
    "shared_intermediate_size",
    "share_expert_dim",
)
_MAMBA_STATE = ("ssm_state_size", "mamba_d_state", "state_size")
_CONTEXT = ("max_position_embeddings", "n_positions", "max_sequence_length", "seq_length", "model_max_length")
# The largest count that a shape can record.
_MAX_PARAMETERS = 2**63 - 1


def _language_model(config: Mapping[str, object]) -> dict[str, object]:
    """The config with the language model's nested sections merged into its top level."""
    values = dict(config)
    for key in _NESTED:
        values |= {name: value for name, value in as_mapping(values.get(key)).items() if value is not None}
    return values


def _indexer(config: ConfigReader) -> Indexer | None:
    if sparse := as_mapping(config.get("sparse_attention_config")):
        config = ConfigReader(sparse, config.unknown)
    if (size := config.size("index_head_dim", "sparse_index_dim")) is None:
        return None
    selected = config.size("index_topk", "sparse_topk_blocks")
    return Indexer(
        heads=config.size("index_n_heads", "sparse_num_index_heads") or 1,
        head_size=size,
        selected=selected and selected * (config.size("sparse_block_size") or 1),
    )


def _tokens_per_entry(config: ConfigReader, layers: int) -> tuple[int, ...]:
    if not (ratios := compression_ratios(config)):
        config.unknown.append("compress_ratios")
    return tuple(ratio for ratio in ratios[:layers] if ratio)


def _kv_heads(config: ConfigReader, heads: int | None) -> int | None:
    if config.get("multi_query") is True and not config.get("new_decoder_architecture"):
        return 1
    return config.size(*_KV_HEADS) if config.get(*_KV_HEADS) else heads


def _attention(config: ConfigReader, layers: Layers, hidden: int | None) -> Attention:
    heads = config.required_size(*_HEADS)
    if output_groups := config.size("o_groups"):
        return CompressedAttention(
            heads=heads,
            head_size=config.required_size("head_dim"),
            query_rank=config.required_size("q_lora_rank"),
            output_groups=output_groups,
            output_rank=config.required_size("o_lora_rank"),
            tokens_per_entry=_tokens_per_entry(config, layers.attention),
            window=config.size("sliding_window") or 0,
            indexer=_indexer(config),
            layers=layers.attention,
        )
    if kv_rank := config.size("kv_lora_rank"):
        return LatentAttention(
            heads=heads,
            query_rank=config.size("q_lora_rank"),
            kv_rank=kv_rank,
            rope_size=config.required_size("qk_rope_head_dim"),
            nope_size=config.required_size("qk_nope_head_dim"),
            value_size=config.required_size("v_head_dim"),
            indexer=_indexer(config),
            layers=layers.attention,
        )
    head_size = config.size("head_dim", "attention_head_dim", "kv_channels")
    if head_size is None and hidden and heads:
        head_size = hidden // heads
    return _grouped_attention(config, layers, heads, head_size)


def _grouped_attention(
    config: ConfigReader, layers: Layers, heads: int | None, head_size: int | None
) -> GroupedAttention:
    """A config gives its windowed layers other sizes with `swa_` keys, or its other layers with `global_` keys."""
    kv_heads, value_size = _kv_heads(config, heads), config.size("v_head_dim")
    full_size = config.size("global_head_dim") or head_size
    full = WindowHeads(
        heads=heads,
        kv_heads=config.size("num_global_key_value_heads") or kv_heads,
        head_size=full_size,
        value_size=value_size or full_size,
    )
    windowed = WindowHeads(
        heads=config.size("swa_num_attention_heads") or heads,
        kv_heads=config.size("swa_num_key_value_heads") or kv_heads,
        head_size=config.size("swa_head_dim") or head_size,
        value_size=config.size("swa_v_head_dim") or value_size or head_size,
    )
    window = config.size("sliding_window", "attention_chunk_size") if layers.window else None
    return GroupedAttention(
        **dict(full),
        has_output_gate=config.get("attn_output_gate") is True,
        layers=layers.attention,
        window_layers=layers.window if window else 0,
        window=window or 0,
        window_heads=windowed if window and windowed != full else None,
        indexer=_indexer(config),
    )


def _recurrent(config: ConfigReader, layers: int) -> Recurrent:
    element_bytes = 4 if config.get("mamba_ssm_cache_dtype", "mamba_ssm_dtype") == "float32" else 2
    if config.get("linear_num_value_heads"):
        return Recurrent(
            kind="delta_net",
            heads=config.required_size("linear_num_value_heads"),
            head_size=config.required_size("linear_value_head_dim"),
            groups=config.required_size("linear_num_key_heads"),
            state_size=config.required_size("linear_key_head_dim"),
            kernel=config.required_size("linear_conv_kernel_dim"),
            state_element_bytes=element_bytes,
            layers=layers,
        )
    return Recurrent(
        kind="mamba",
        heads=config.required_size("mamba_num_heads", "mamba_n_heads", "n_mamba_heads", "num_heads"),
        head_size=config.required_size("mamba_head_dim", "mamba_d_head", "mamba_headdim", "head_dim"),
        groups=config.required_size("n_groups", "mamba_n_groups", "mamba_ngroups"),
        state_size=config.required_size(*_MAMBA_STATE),
        kernel=config.required_size("conv_kernel", "mamba_d_conv"),
        state_element_bytes=element_bytes,
        layers=layers,
    )


def _design(config: ConfigReader, layers: Layers) -> ExpertDesign:
    if config.get("o_groups"):
        return "deepseek_v4"
    if config.get("n_routed_experts") and not layers.recurrent:
        return "deepseek"
    return "qwen" if config.get("moe_intermediate_size") else "mixtral"


def _experts(config: ConfigReader, layers: Layers, hidden: int | None) -> ExpertSizes:
    width = config.required_size("moe_intermediate_size", "expert_intermediate_size", "expert_ffn_hidden_size", *_WIDTH)
    # A config with a separate key for the dense width (Llama 4) has one shared expert that it does not mention.
    implied = 1 if config.get("intermediate_size_mlp") else 0
    shared = config.size("n_shared_experts", "num_shared_experts", "moe_num_shared_experts") or implied
    return ExpertSizes(
        design=_design(config, layers),
        count=config.required_size(*_EXPERTS),
        width=width,
        input_size=config.size("moe_latent_size") or hidden,
        shared_width=config.size(*_SHARED_WIDTH) or (None if width is None else shared * width),
        layers=layers.experts,
        active=as_size(config.get(*_ACTIVE_EXPERTS)) or 1,
    )


def _dense_width(config: ConfigReader, hidden: int | None) -> int | None:
    if hidden and config.get("n_embd") and config.get(*_WIDTH) is None:  # GPT-2's keys, and its default
        return 4 * hidden
    return config.size("intermediate_size_mlp", "dense_intermediate_size") or config.required_size(*_WIDTH)


def _has_gate(config: ConfigReader) -> bool:
    activation = str(
        config.get("mlp_hidden_act", "hidden_act", "activation_function", "hidden_activation", "activation") or "silu"
    )
    # GELU is gated in the models that also use RMS norms, and plain in the older ones.
    return (
        activation in ("silu", "swish")
        or "glu" in activation
        or ("gelu" in activation and "rms_norm_eps" in config.values)
    )


def _tower(config: ConfigReader) -> tuple[Tower | None, int]:
    """The vision encoder, and an estimate of its parameters with those of the layers that merge its patches."""
    given = as_mapping(config.get("vision_config"))
    tower = ConfigReader({key.removeprefix("vt_"): value for key, value in given.items()})
    if (hidden := tower.size("embed_dim", "hidden_size")) is None:
        return None, 0
    width = tower.size("intermediate_size")
    matrices = 3 if "rms_norm_eps" in given or tower.get("hidden_act") == "silu" else 2
    blocks = (tower.size("depth", "num_hidden_layers") or 0) * hidden * (4 * hidden + matrices * (width or 4 * hidden))
    merged = hidden * (tower.size("spatial_merge_size") or 0) ** 2
    mergers = 1 + len(as_list(tower.get("deepstack_visual_indexes")))
    parameters = blocks + mergers * merged * (merged + (tower.size("out_hidden_size") or 0))
    parameters += 2 * (tower.size("position_embedding_size") or 0) * hidden  # a table for rows, and one for columns
    if inner := config.size("projector_hidden_size"):  # two layers project each patch, and two more may merge some
        output = config.size("hidden_size") or 0
        merge = as_size(as_mapping(given.get("img_token_compression_config")).get("spatial_merge_size"))
        parameters += inner * (hidden + output) + (inner * output * (merge**2 + 1) if merge else 0)
    return Tower(heads=tower.size("num_heads", *_HEADS), width=width), min(parameters, _MAX_PARAMETERS)


def _context(config: ConfigReader) -> int | None:
    positions = as_size(config.get(*_CONTEXT))
    scaling = as_mapping(config.get("rope_scaling", "rope_parameters"))
    # This kind's factor only stretches the low frequencies, and the config's own length already counts it.
    if scaling.get("rope_type", scaling.get("type")) == "llama3":
        return positions
    original = as_size(scaling.get("original_max_position_embeddings"))
    factor = as_size(scaling.get("factor"))
    if positions and original and factor:
        return max(positions, original * factor)
    return positions


def shape_of(raw: Mapping[str, object], quantization_file: Mapping[str, object] | None = None) -> ServingShape:
    config = ConfigReader(_language_model(raw))
    hidden = config.required_size("hidden_size", "n_embd", "d_model")
    has_experts = (config.size(*_EXPERTS) or config.size("num_experts_per_tok") or 0) > 1
    has_recurrent = config.get(*_MAMBA_STATE, "linear_num_value_heads", "linear_attn_config") is not None
    layers = read_layers(config, config.get(*_HEADS) is not None, has_recurrent, has_experts)
    described = as_mapping(config.get("quantization_config", "compression_config")) or quantization_file or {}
    tower, tower_parameters = _tower(config)
    return ServingShape(
        hidden_size=hidden,
        vocab_size=config.required_size("vocab_size", "padded_vocab_size"),
        tied_embeddings=config.get("tie_word_embeddings") is True,
        mlp_matrices=3 if _has_gate(config) else 2,
        context=_context(config),
        attention=_attention(config, layers, hidden) if layers.attention else None,
        recurrent=_recurrent(config, layers.recurrent) if layers.recurrent else None,
        dense=DenseMlp(width=_dense_width(config, hidden), layers=layers.dense) if layers.dense else None,
        experts=_experts(config, layers, hidden) if layers.experts else None,
        tower_parameters=tower_parameters,
        quantization=weight_format(config, described, layers.kinds),
        architecture=str(next(iter(as_list(raw.get("architectures"))), "")),
        layer_kinds=" ".join(layers.kinds) if layers.is_depth_known else "",
        tower=tower,
        has_fp8_cache=has_fp8_cache(described),
        unknown=tuple(dict.fromkeys(config.unknown)),  # last: the look-ups above fill it
    )


def load_model(source: str, base: Path, revision: str | None = None) -> tuple[Source, ServingShape]:
    """`source` is a hub id, or a folder, config.json or lock file relative to `base`."""
    files = find_model_files(source, base, revision)
    if lock := lock_in(files, under(base, source)):
        # A lock keeps only the method of a quantisation that is described outside config.json.
        stored = lock.graph.quantization
        found = lock.source
        shape = shape_of(parse_config(lock.graph.config), {"quant_method": stored.method} if stored else None)
    else:
        described = parse_config(files.quantization_config) if files.quantization_config else None
        found = files.source
        shape = shape_of(parse_config(files.config), described)
    if shape.hidden_size is None and shape.vocab_size is None and not (shape.attention and shape.attention.heads):
        message = f"{source} has none of the sizes of a language model"
        raise ShardplanError(codes.MODEL_NOT_FOUND.at("model.source", message, "name a model's config.json"))
    return found, shape


def load_shape(source: str, base: Path, revision: str | None = None) -> ServingShape:
    return load_model(source, base, revision)[1]
