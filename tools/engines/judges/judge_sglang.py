"""Asks SGLang about a command line: its parser, its checks of the arguments and its constructors.

Its GPU libraries are mocks, so it takes the code paths that hold for any platform. No weights load.
"""

import argparse
import functools
import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest.mock import MagicMock

import torch
from no_gpu import GPU, Answer, MockedPackages, OnMeta, as_rank, parameter_bytes, pretend_gpu, serve, tensor_bytes

_WITHOUT_KERNELS = (
    *("--skip-tokenizer-init", "--device", "cuda", "--attention-backend", "triton"),
    *("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph", "--disable-radix-cache"),
    "--lora-strict-loading",  # without it, weights that match no layer are dropped with a warning
)


def _pretend_cuda_formats() -> None:
    """SGLang offers MXFP4 and NVFP4 only where it has found a CUDA device."""
    quantization = import_module("sglang.srt.layers.quantization")
    quantization.QUANTIZATION_METHODS["mxfp4"] = quantization.Mxfp4Config
    modelopt = import_module("sglang.srt.layers.quantization.modelopt_quant")
    modelopt.is_blackwell_supported = lambda: GPU.major >= 10
    modelopt.get_platform = lambda: MagicMock(is_blackwell=GPU.major >= 10)


def _pretend_gpu_libraries() -> None:
    import transformers.utils

    transformers.utils.is_torchvision_available()  # it remembers the answer, and so does not use the mock
    sys.meta_path.append(MockedPackages("sgl_kernel", "torchvision", "timm"))
    # Without torchvision, `AutoImageProcessor` may be a placeholder that raises when SGLang registers a processor.
    placeholder = import_module("transformers.utils.import_utils").DummyObject
    placeholder.__getattribute__ = type.__getattribute__
    placeholder.register = lambda *_, **__: None
    import_module("sglang.srt.server_args")
    import_module("sglang.srt.model_loader.loader")
    pretend_gpu()
    type(import_module("sglang.srt.platforms").current_platform).get_device = lambda *_, **__: "meta"
    import_module("sglang.srt.models.registry")
    _pretend_cuda_formats()
    # Only now: off CUDA, the rotary embedding borrows a kernel from vLLM, but the imports above must not find it.
    sys.meta_path.append(MockedPackages("vllm"))


@functools.cache
def _parser() -> argparse.ArgumentParser:
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return parser


def _configure(words: list[str]) -> Any:
    from sglang.srt import runtime_context
    from sglang.srt.server_args import ServerArgs

    assert words[:3] == ["python3", "-m", "sglang.launch_server"]
    runtime_context.reset_context()
    arguments = ServerArgs.from_cli_args(_parser().parse_args([*words[3:], *_WITHOUT_KERNELS]))
    arguments.resolve_once()
    arguments.check_server_args()
    return arguments


@contextmanager
def _model_settings(model_config: Any, load_config: Any) -> Iterator[None]:
    """Since 1.0, a constructor reads its MoE backends from the runtime context."""
    if not find_spec("sglang.srt.configs.model_execution"):
        yield
        return
    from sglang.srt.configs import model_execution as execution
    from sglang.srt.model_loader.loader import resolve_model_shared_experts
    from sglang.srt.runtime_context import get_model

    backends = execution.build_moe_backends(execution.ModelRole.TARGET)
    with get_model().override(moe_backends=backends):
        shared = resolve_model_shared_experts(model_config, load_config)
    settings = execution.ModelExecutionConfig(
        moe_backends=backends, shared_experts=shared, quantization=model_config.quantization
    )
    with get_model().override(**execution.entry_leaf_values(settings)):
        yield


def _has_pipeline(model: Any) -> bool:
    """The test that SGLang's model runner makes."""
    return "pp_proxy_tensors" in inspect.signature(model.forward).parameters


def _load_adapters(model: torch.nn.Module, config: Any, load_config: Any, arguments: Any) -> int:
    """Reads each adapter and copies it into the pool, as a request for it would. Returns the pool's bytes."""
    from sglang.srt.lora.lora_manager import LoRAManager
    from sglang.srt.runtime_context import get_lora

    settings = get_lora()
    slots = "max_device_loras" if hasattr(settings, "max_device_loras") else "max_loras_per_batch"
    with OnMeta():
        manager = LoRAManager(
            base_model=model,
            base_hf_config=config.hf_config,
            load_config=load_config,
            dtype=config.dtype,
            server_args=arguments,
            lora_backend=settings.lora_backend,
            max_lora_rank=settings.max_lora_rank,
            target_modules=settings.lora_target_modules,
            lora_paths=settings.lora_paths,
            **{slots: getattr(settings, slots)},
        )
        manager.fetch_new_loras({each.lora_id for each in settings.lora_paths})
    return tensor_bytes([value for name, value in vars(manager.memory_pool).items() if name.endswith("_buffer")])


@contextmanager
def _built(arguments: Any, stage: int) -> Iterator[tuple[torch.nn.Module, Any, Any]]:
    """Yields the model, its config and the settings of its loader."""
    from sglang.srt import runtime_context
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers.dp_attention import initialize_dp_attention
    from sglang.srt.layers.moe import initialize_moe_config
    from sglang.srt.layers.quantization.fp4_utils import initialize_fp4_gemm_config
    from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config
    from sglang.srt.model_executor.model_runner_components.moe_ep_setup import check_quantized_moe_compatibility
    from sglang.srt.model_loader import loader

    rank = stage * arguments.tp_size
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=rank, gpu_id=0))
    config, load_config = ModelConfig.from_server_args(arguments), LoadConfig()
    sizes = runtime_context.get_parallel()
    with as_rank(parallel_state, rank, sizes.tp_size * sizes.pp_size) as world:
        sizes.override_permanently(world_group=world)
        parallel_state.initialize_model_parallel()
        initialize_dp_attention(server_args=arguments)
        initialize_moe_config()
        initialize_fp8_gemm_config()
        initialize_fp4_gemm_config()
        check_quantized_moe_compatibility(
            model_config=config, tp_size=sizes.tp_size, moe_ep_size=sizes.moe_ep_size, moe_dp_size=sizes.moe_dp_size
        )
        with _model_settings(config, load_config):
            quantization = loader._get_quantization_config(config, load_config)
            with loader.set_default_torch_dtype(config.dtype), torch.device("meta"), OnMeta():
                model = loader._initialize_model(config, load_config, quantization)
            yield model, config, load_config


def _build_stage(words: list[str], stage: int) -> Answer:
    from sglang.srt import runtime_context

    arguments = _configure(words)
    with _built(arguments, stage) as (model, config, load_config):
        stages, has_adapters = runtime_context.get_parallel().pp_size, runtime_context.get_lora().enable_lora
        assert stages == 1 or _has_pipeline(model), "the model has no pipeline parallelism"
        return {
            "stages": stages,
            "weight_bytes": parameter_bytes(model),
            "adapter_bytes": _load_adapters(model, config, load_config, arguments) if has_adapters else 0,
        }


def _describe(words: list[str]) -> Answer:
    """Which traits show depends on whether the command line asks for data-parallel attention."""
    from sglang.srt.layers.linear import QKVParallelLinear

    with _built(_configure(words), 0) as (model, _, _):
        layers = dict(model.named_modules())
    is_sharded = {
        path: isinstance(each, QKVParallelLinear) and each.num_heads < each.total_num_heads
        for path, each in layers.items()
        if re.search(r"(qkv|qkv_proj|q_proj)$", path)
    }
    in_tower = [flag for path, flag in is_sharded.items() if "vis" in path]
    in_model = [flag for path, flag in is_sharded.items() if "vis" not in path]
    if not any("dp-size" in word for word in words):
        return {"whole_tower": bool(in_tower) and not any(in_tower)}
    has_experts = any(path.endswith(".experts") for path in layers)  # only such a model is given DP attention
    return {"no_dp_attention": has_experts and bool(in_model) and all(in_model)}


def _classes() -> Answer:
    """Of each architecture that can be imported here."""
    from sglang.srt.models.registry import ModelRegistry

    classes = ModelRegistry.models.items()
    return {name: {"no_pipeline": not _has_pipeline(each)} for name, each in classes if hasattr(each, "forward")}


if __name__ == "__main__":
    _pretend_gpu_libraries()
    serve(_configure, _build_stage, _describe, _classes)
