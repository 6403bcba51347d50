"""What lets an engine's constructors run with no GPU, as one rank of a world that does not exist.

The files in this folder run in an engine's environment, so they import nothing of shardplan.
"""

import importlib.abc
import importlib.machinery
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

import torch
from torch.overrides import TorchFunctionMode

Answer = dict[str, Any]

GPU = SimpleNamespace(
    name="NVIDIA H100",
    major=9,
    minor=0,
    total_memory=80 * 2**30,
    multi_processor_count=132,
    is_integrated=False,
    shared_memory_per_block_optin=227 * 2**10,
)


class _Inert:
    def __init__(self, *arguments: object, **options: object) -> None:
        pass


def pretend_gpu() -> None:
    torch.cuda.get_device_properties = lambda *_, **__: GPU
    torch.cuda.get_device_capability = lambda *_, **__: (GPU.major, GPU.minor)
    torch.cuda.get_device_name = lambda *_, **__: GPU.name
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0
    torch.cuda.Stream = torch.cuda.Event = _Inert


class MockedPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Importing one of these packages, or anything in them, gives a mock."""

    def __init__(self, *names: str) -> None:
        self.names = names

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        is_mocked = any(f"{name}.".startswith(f"{each}.") for each in self.names)
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_mocked else None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> Any:
        return MagicMock(name=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module: ModuleType) -> None:
        pass


def _meta_for_cuda(device: object) -> object:
    is_cuda = type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))
    return "meta" if is_cuda else device


class OnMeta(TorchFunctionMode):
    """Puts on the meta device whatever a constructor asks to have on a GPU."""

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "device" in kwargs:
            kwargs["device"] = _meta_for_cuda(kwargs["device"])
        kwargs.pop("pin_memory", None)
        match getattr(function, "__name__", ""):
            case "cuda" | "pin_memory" | "cpu":
                return args[0]
            case "item" if args[0].is_meta:
                return 1.0
            case "to" if len(args) > 1:
                args = (args[0], _meta_for_cuda(args[1]), *args[2:])
        return function(*args, **kwargs)


class Group:
    """Takes the place of an engine's process group. It knows its ranks, and sends nothing."""

    rank = 0

    def __init__(self, group_ranks: list[list[int]], *arguments: object, **options: object) -> None:
        self.ranks = next(ranks for ranks in group_ranks if self.rank in ranks)
        self.world_size = len(self.ranks)
        self.rank_in_group = self.ranks.index(self.rank)
        self.local_rank = 0
        self.first_rank, self.last_rank = self.ranks[0], self.ranks[-1]
        self.is_first_rank, self.is_last_rank = self.rank == self.first_rank, self.rank == self.last_rank
        self.device = torch.device("meta")
        self.unique_name = "group"
        self.device_group = self.cpu_group = MagicMock(rank=lambda: self.rank_in_group, size=self.ranks.__len__)
        self.device_communicator = MagicMock()
        self.ca_comm = self.pynccl_comm = None


@contextmanager
def as_rank(parallel_state: ModuleType, rank: int, size: int) -> Iterator[Group]:
    """Forgets the last case's groups, and yields the group of the new world."""
    for name, value in list(vars(parallel_state).items()):
        if isinstance(value, Group):
            setattr(parallel_state, name, None)
    Group.rank = rank
    world = Group([list(range(size))])
    vars(parallel_state).update(_WORLD=world, _NODE_COUNT=1, init_model_parallel_group=Group)
    with patch.multiple(
        torch.distributed,
        is_initialized=lambda: True,
        get_world_size=lambda *_: size,
        get_rank=lambda *_: rank,
        get_backend=lambda *_: "gloo",
    ):
        yield world


def parameter_bytes(model: torch.nn.Module) -> int:
    return tensor_bytes(list(model.parameters()))


def tensor_bytes(value: object) -> int:
    """Of a tensor, or of all those in nested lists and dicts."""
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    if isinstance(value, dict):
        value = list(value.values())
    return sum(map(tensor_bytes, value)) if isinstance(value, tuple | list) else 0


def _refusal(error: BaseException) -> Answer:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{frame.filename.rpartition('site-packages/')[2]}:{frame.lineno}"
    return {"refusal": f"{type(error).__name__}: {' '.join(str(error).split())[:400]} ({place})"}


def _most_of_any_stage(build_stage: Callable[[list[str], int], Answer], words: list[str]) -> Answer:
    first = build_stage(words, 0)
    built = [first, *(build_stage(words, stage) for stage in range(1, first["stages"]))]
    return {key: max(stage[key] for stage in built) for key in first}


def serve(
    configure: Callable[[list[str]], object],
    build_stage: Callable[[list[str], int], Answer],
    describe: Callable[[list[str]], Answer],
    classes: Callable[[], Answer],
) -> None:
    """Answers one line of JSON with another. What the engine prints goes to standard error."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for question in map(json.loads, sys.stdin):
        vars(GPU).update(question["gpu"])
        answer: Answer = {}
        try:
            match question["ask"]:
                case "parse":
                    configure(question["words"])
                case "build":
                    answer = _most_of_any_stage(build_stage, question["words"])
                case "describe":
                    answer = {"traits": describe(question["words"])}
                case "classes":
                    answer = {"classes": classes()}
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            answer = _refusal(error)
        print(json.dumps(answer), file=answers)
