"""Has Inductor lower graphs for an H100 that is only described. It needs a CUDA build of torch, and no driver.

Tensors are fake, so no kernel runs. This changes torch for the rest of the process.
"""

import ast
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._subclasses import fake_tensor

from benchmarks.no_driver import deny_contexts

H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    gcnArchName="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
)
DEVICE = torch.device("cuda", 0)


def describe_gpu() -> None:
    """Call it once a plan is compiled: libraries look for a GPU as they are imported."""
    import triton
    from triton.backends.compiler import GPUTarget

    if not torch.version.cuda or torch.cuda.is_available():
        raise SystemExit("this needs a CUDA build of torch that sees no GPU: set CUDA_VISIBLE_DEVICES to nothing")
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    deny_contexts()
    torch.autograd.set_multithreading_enabled(False)
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_properties": H100,
        "get_device_capability": (H100.major, H100.minor),
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "is_current_stream_capturing": False,
        "_exchange_device": 0,
        "_maybe_exchange_device": 0,
        "set_rng_state": None,
        "_lazy_init": None,
    }
    for name, answer in answers.items():
        for owner in (torch.cuda, CudaInterface):
            setattr(owner, name, staticmethod(lambda *_, answer=answer, **__: answer))
    torch.accelerator.is_available = lambda: False
    torch.cuda.Event = MagicMock(return_value=MagicMock(query=lambda: False))
    torch.Tensor.pin_memory = lambda tensor: tensor
    fake_tensor.init_gpu_context = lambda device: None
    fake_tensor.FakeTensorMode.avoid_device_init = True
    target = GPUTarget("cuda", 10 * H100.major + H100.minor, H100.warp_size)
    triton.runtime.driver.set_active(MagicMock(get_current_target=lambda: target))
    torch.utils._triton.has_triton.cache_clear()
    config.force_disable_caches = True
    config.joint_graph_constant_folding = False  # it computes on the device
    config.compile_threads = 1
    config.use_static_cuda_launcher = config.use_static_triton_launcher = False
    triton_helpers.set_driver_to_gpu = lambda: None


@dataclass
class Lowered:
    """A forward or a backward graph."""

    lowering: GraphLowering
    code: str
    """Inductor's Python module, with the source of each Triton kernel."""
    calls: int = 0

    def compile_kernels(self) -> dict[str, int]:
        """Compiles each Triton kernel to machine code, in its first configuration. Returns its shared memory."""
        shared_bytes = {}
        for node in ast.walk(ast.parse(self.code)):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "async_compile.triton":
                name, source = map(ast.literal_eval, node.args)
                kernel = getattr(PyCodeCache.load(source), name)
                shared_bytes[name] = kernel._precompile_config(kernel.configs[0]).kernel.metadata.shared
        return shared_bytes


@dataclass
class Lowerings:
    graphs: list[Lowered] = field(default_factory=list)
    is_in_graph: bool = False

    def _codegen(self, lowering: GraphLowering) -> Any:
        self.graphs.append(Lowered(lowering, lowering.codegen()[0].value))
        lowering.cache_key, lowering.cache_path, lowering.cache_linemap = "", __file__, []
        return SimpleNamespace(call=lambda arguments: None, key="", __file__=__file__)

    def _compile(self, real: Callable[..., Any], graph: torch.fx.GraphModule, *inputs: Any, **options: Any) -> Any:
        shapes_of = torch.fx.GraphModule(graph, graph.graph.__deepcopy__())
        compiled = real(graph, *inputs, **options)
        lowered = self.graphs[-1]

        def run(arguments: list[Any]) -> Any:
            lowered.calls += 1
            with patch.object(self, "is_in_graph", True):
                return shapes_of(*arguments)

        compiled.current_callable = run
        return compiled


@contextmanager
def lowering_only() -> Iterator[Lowerings]:
    """Inside, tensors are fake. `torch.compile` stops at Triton's source, and a call only gives the results' shapes."""
    lowerings, real = Lowerings(), compile_fx._compile_fx_inner
    with (
        patch.object(GraphLowering, "compile_to_module", lambda lowering: lowerings._codegen(lowering)),
        patch.object(
            compile_fx, "_compile_fx_inner", lambda *args, **kwargs: lowerings._compile(real, *args, **kwargs)
        ),
        fake_tensor.FakeTensorMode(allow_non_fake_inputs=True),
    ):
        yield lowerings
