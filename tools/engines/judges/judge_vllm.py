"""Asks vLLM about a command line: its parser, its config checks, its constructors and its adapter loader.

Kernels, the device query and the process groups are mocks. No base weights load, and no forward pass runs.
"""

import functools
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

import torch
from no_gpu import GPU, Answer, MockedPackages, OnMeta, as_rank, parameter_bytes, pretend_gpu, serve, tensor_bytes

_EXTENSIONS = (
    *("_C", "_C_stable_libtorch", "_moe_C", "_moe_C_stable_libtorch", "_flashmla_C", "_flashmla_extension_C"),
    *("vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"),
)
_OPERATOR_NAMESPACES = ("_C", "_moe_C", "_C_cache_ops")
_TOWER_QUERIES = re.compile(r"(^|\.)vis(ual|ion_tower|ion_model)\..*(qkv|q_proj)")
_WITHOUT_FILES = ("--skip-tokenizer-init", "--enforce-eager", "--load-format", "dummy")


def _pretend_cuda_build() -> None:
    pretend_gpu()
    import_module("torch.fx.experimental._config").meta_nonzero_assume_all_nonzero = True  # for a map of experts
    sys.modules.update({f"vllm.{name}": ModuleType(name) for name in _EXTENSIONS})
    import transformers.utils

    transformers.utils.is_torchvision_available()  # it remembers the answer, and so does not use the mock
    import_module("xgrammar")  # it would take the mock of `cuda` for the real one
    sys.meta_path.append(MockedPackages("torchvision", "cuda", "cutlass", "quack"))
    platforms = import_module("vllm.platforms")
    platforms.resolve_current_platform_cls_qualname = lambda: "vllm.platforms.cuda.NonNvmlCudaPlatform"
    platforms._current_platform = None  # some releases have already looked for a device
    platform = type(platforms.current_platform)
    platform.device_count = classmethod(lambda _: 1024)
    platform.is_pin_memory_available = classmethod(lambda _: False)
    platform.get_device_total_memory = classmethod(lambda *_: GPU.total_memory)
    platform.get_device_name = classmethod(lambda *_: GPU.name)
    platform.get_device_capability = classmethod(
        lambda *_, **__: platforms.interface.DeviceCapability(GPU.major, GPU.minor)
    )
    # These register a fake for each operator that exists, so they come before the mocks.
    import_module("vllm._custom_ops")
    if find_spec("vllm._cpu_ops"):
        import_module("vllm._cpu_ops")
    register_fake = torch.library.register_fake

    def register_unless_mocked(operator: Any, *arguments: Any, **options: Any) -> Any:
        if str(operator).partition("::")[0] in _OPERATOR_NAMESPACES:
            return lambda function: function
        return register_fake(operator, *arguments, **options)

    torch.library.register_fake = register_unless_mocked
    for namespace in _OPERATOR_NAMESPACES:
        setattr(torch.ops, namespace, MagicMock())


def _skip_gpu_work_in_constructors() -> None:
    layers = "vllm.model_executor.layers"
    registry = import_module("vllm.model_executor.models.registry")
    registry._run_in_subprocess = lambda inspect: inspect()
    registry._try_inspect_model_cls = functools.cache(lambda _, model: model.inspect_model_cls())
    import_module(f"{layers}.fused_moe.router.gate_linear").GateLinear._register_sm90_bf16x3_warmup = lambda _: None
    import_module(f"{layers}.sparse_attn_indexer").has_deep_gemm = lambda: True
    import_module(f"{layers}.minimax_rms_norm.rms_norm_tp")._MINIMAX_FUSED_AR_RMS_QK = None
    if find_spec("vllm.v1.attention.ops.cp_common"):
        import_module("vllm.v1.attention.ops.cp_common").symm_mem_available = False


@functools.cache
def _cli_args() -> ModuleType:
    for package in ("common", "launchers", "openai"):  # it has moved twice
        try:
            return import_module(f"vllm.entrypoints.{package}.cli_args")
        except ModuleNotFoundError:
            continue
    raise ModuleNotFoundError("the parser of `vllm serve` has moved")


@functools.cache
def _parser() -> Any:
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return _cli_args().make_arg_parser(FlexibleArgumentParser())


def _configure(words: list[str]) -> tuple[Any, Any]:
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    assert words[:2] == ["vllm", "serve"]
    parsed = _parser().parse_args([*words[2:], *_WITHOUT_FILES, "--distributed-executor-backend", "mp"])
    parsed.model = parsed.model_tag
    _cli_args().validate_parsed_serve_args(parsed)
    return parsed, AsyncEngineArgs.from_cli_args(parsed).create_engine_config(UsageContext.OPENAI_API_SERVER)


def _request_bytes(config: Any) -> int:
    """What vLLM reserves on this rank for one request of the longest length."""
    from vllm.platforms import current_platform
    from vllm.v1.worker.gpu import attn_utils

    current_platform.update_block_size_for_backend(config)
    layers = getattr(attn_utils, "get_kv_cache_layer_configs", None) or attn_utils.get_kv_cache_spec
    return sum(layer.max_memory_usage_bytes(config) for layer in layers(config).values())


def _slot_bytes(manager: Any) -> int:
    # A layer of experts also lists views of its slots, which count once. A scoring head is too small to estimate.
    slots = {
        id(value): tensor_bytes(value)
        for layer_name, layer in manager.modules.items()
        for name, value in vars(layer).items()
        if name.endswith("_stacked") and layer_name != "score"
        if name.startswith("w") or "w2_lora_a_stacked" not in vars(layer)
    }
    return sum(slots.values())


def _unapplied(manager: Any, number: int) -> int:
    """vLLM drops the weights that match none of its adapted layers, at most with a warning."""
    adapter = manager.get_adapter(number)
    applied = {id(manager._get_lora_layer_weights(adapter, name)) for name in manager.modules}
    return sum(id(each) not in applied and not name.endswith(".base_layer") for name, each in adapter.loras.items())


def _load_adapters(model: torch.nn.Module, config: Any, modules: list[Any]) -> Answer:
    """Copies each adapter into a slot, as a request for it would."""
    from vllm.lora import model_manager
    from vllm.lora.layers import FusedMoEWithLoRA
    from vllm.lora.request import LoRARequest
    from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernelModularImpl
    from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin

    model_manager.get_punica_wrapper = FusedMoEWithLoRA.set_mapping = MagicMock()
    for layer in model.modules():  # experts get their kernel only once weights have loaded
        if method := getattr(getattr(layer, "routed_experts", None), "quant_method", None):
            method.moe_kernel = MagicMock(is_monolithic=False, impl=MagicMock(FusedMoEKernelModularImpl))
    runner = LoRAModelRunnerMixin()
    with OnMeta():
        with torch.device("meta"):
            runner.load_lora_model(model, config, torch.device("meta"))
        for number, module in enumerate(modules, 1):
            request = LoRARequest(module.name, number, module.path, is_3d_lora_weight=module.is_3d_lora_weight)
            runner.lora_manager.add_adapter(request)
    manager = runner.lora_manager._adapter_manager
    is_whole = config.parallel_config.pipeline_parallel_size == 1
    unapplied = sum(_unapplied(manager, number) for number in range(1, len(modules) + 1)) if is_whole else 0
    return {"adapter_bytes": _slot_bytes(manager), "unapplied_layers": unapplied}


@contextmanager
def _built(config: Any, stage: int) -> Iterator[torch.nn.Module]:
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.model_executor.layers import rotary_embedding
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    sizes = config.parallel_config
    stages = sizes.pipeline_parallel_size
    if not config.model_config.is_moe:  # the engine starts such replicas as worlds of their own
        sizes.data_parallel_size = sizes.data_parallel_size_local = 1
    world = sizes.tensor_parallel_size * stages * sizes.data_parallel_size
    rotary_embedding._ROPE_DICT.clear()
    with set_current_vllm_config(config), as_rank(parallel_state, stage * sizes.tensor_parallel_size, world):
        parallel_state.initialize_model_parallel(sizes.tensor_parallel_size, stages, backend="gloo")
        with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"), OnMeta():
            model = initialize_model(config)
        yield model


def _build_stage(words: list[str], stage: int) -> Answer:
    parsed, config = _configure(words)
    with _built(config, stage) as model:
        return {
            "stages": config.parallel_config.pipeline_parallel_size,
            "context": config.model_config.max_model_len,
            "weight_bytes": parameter_bytes(model),
            "request_bytes": _request_bytes(config),
            **(_load_adapters(model, config, parsed.lora_modules or []) if config.lora_config else {}),
        }


def _paths_in_transformers(folder: str) -> list[str]:
    """The layers as an adapter names them. An architecture that transformers lacks has no such adapters."""
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            model = getattr(transformers, config.architectures[0])(config)
    except Exception:
        return []
    return [path for path, _ in model.named_modules()]


def _owners_of_experts(paths: Iterable[str]) -> set[str]:
    return {path.split(".")[-2] for path in paths if path.endswith(".experts")}


def _is_sharded(layer: Any) -> bool:
    from vllm.model_executor.layers.linear import ColumnParallelLinear

    return isinstance(layer, ColumnParallelLinear) and layer.tp_size > 1


def _describe_middle_stage(config: Any) -> Answer:
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

    with _built(config, 1) as model:
        tables = [layer for layer in model.modules() if isinstance(layer, VocabParallelEmbedding)]
    return {
        "embedding_in_every_stage": any(not isinstance(each, ParallelLMHead) for each in tables),
        "head_in_every_stage": any(isinstance(each, ParallelLMHead) for each in tables),
    }


def _describe(words: list[str]) -> Answer:
    """Which traits show depends on the layout that the command line asks for."""
    from vllm.model_executor.models.interfaces import supports_lora
    from vllm.model_executor.utils import get_packed_modules_mapping

    parsed, config = _configure(words)
    if config.parallel_config.pipeline_parallel_size > 2:
        return _describe_middle_stage(config)
    with _built(config, 0) as model:
        layers, packed = dict(model.named_modules()), get_packed_modules_mapping(model)
    if config.parallel_config.data_parallel_size > 1:
        shared = [layer for path, layer in layers.items() if re.search(r"\.shared?_(expert|mlp)", path)]
        dense = [layer for path, layer in layers.items() if re.search(r"layers\.\d+\.mlp\.gate_up_proj$", path)]
        return {
            "shards_shared_expert": any(map(_is_sharded, shared)),
            "replicates_dense_mlp": bool(dense) and not any(map(_is_sharded, dense)),
        }
    tower_heads = [layer for path, layer in layers.items() if _TOWER_QUERIES.search(path)]
    shards_tower = any(map(_is_sharded, tower_heads))
    routers = [value for path, value in model.named_parameters() if re.search(r"\.(gate|router)\.weight$", path)]
    trained = _paths_in_transformers(parsed.model) if supports_lora(model) else []
    leaves = {path.rpartition(".")[2] for path in trained}
    mapper = getattr(model, "hf_to_vllm_mapper", None)
    renamed = [f"{path}." for path in trained if path.endswith(".experts")]
    wanted = _owners_of_experts(path.rstrip(".") for path in (mapper.apply_list(renamed) if mapper else renamed))
    split = {name for name, parts in packed.items() if len(parts) > 1 and name != "experts"}
    return {
        "fp32_router": any(each.dtype == torch.float32 for each in routers),
        "fp32_state": config.cache_config.mamba_ssm_cache_dtype == "float32",
        "shards_tower": shards_tower,
        "whole_tower": bool(tower_heads) and not shards_tower,
        "renames_experts": bool(wanted) and wanted.isdisjoint(_owners_of_experts(layers)),
        "splits_qkv": "qkv_proj" in leaves & split,
        "splits_mlp": "gate_up_proj" in leaves & split,
        "fuses_projection_adapters": supports_lora(model) and not split,
    }


def _classes() -> Answer:
    """Of each architecture that generates text and that can be imported here."""
    from vllm.model_executor.models.interfaces import supports_lora
    from vllm.model_executor.models.registry import ModelRegistry

    found = {}
    for name, model in ModelRegistry.models.items():
        try:
            info, loaded = model.inspect_model_cls(), model.load_model_cls()
        except Exception:  # it needs a library that is left out
            continue
        if info.is_text_generation_model:
            found[name] = {
                "no_pipeline": not info.supports_pp,
                "no_lora": not supports_lora(loaded),
                "adapts_tower": getattr(loaded, "supports_tower_connector_lora", False) is True,
                "wraps_transformers": loaded.__name__.startswith("Transformers"),
                "fuses_expert_adapters": getattr(loaded, "is_3d_moe_weight", False),
            }
    return found


if __name__ == "__main__":
    _pretend_cuda_build()
    _skip_gpu_work_in_constructors()
    serve(_configure, _build_stage, _describe, _classes)
