"""Puts questions to an engine, which runs in its own environment. Answers are kept, so a second sweep is quick."""

import hashlib
import json
import os
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

from shardplan.compiler.devices import GPUS
from shardplan.schemas.base import GIB
from tools.engines.environments import Release

_JUDGES = Path(__file__).parent / "judges"
_SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",
    # The engines must reach no other host, not even to learn their own address.
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "ERROR",
}


@dataclass(frozen=True)
class EngineAnswer:
    """The byte counts are for the GPU that needs the most. Only vLLM gives that of a request."""

    refusal: str | None = None
    stages: int = 1
    context: int | None = None
    weight_bytes: int | None = None
    request_bytes: int | None = None
    adapter_bytes: int | None = None
    unapplied_layers: int = 0
    """Layers of an adapter that loaded, and that the engine would not use."""
    traits: dict[str, bool] = field(default_factory=dict)
    """Of the model that was built."""
    classes: dict[str, dict[str, bool]] = field(default_factory=dict)
    """For each architecture, the traits that show in its class."""


def _gpu(device: str) -> dict[str, object]:
    hardware = GPUS[device]
    major, minor = map(int, str(hardware.compute_capability).split("."))
    return {"name": device, "major": major, "minor": minor, "total_memory": int((hardware.memory_gib or 0) * GIB)}


def _fingerprint(file: Path) -> bytes:
    """The engines read a config whole. Of weights, only the names and shapes matter."""
    return file.read_bytes() if file.suffix == ".json" else f"{file.name} {file.stat().st_size}".encode()


class Oracle(ExitStack):
    def __init__(self, release: Release) -> None:
        super().__init__()
        self.release = release
        self.log = release.folder / "log.txt"
        self._script = _JUDGES / f"judge_{release.engine}.py"
        self._processes: dict[str, subprocess.Popen[str]] = {}
        judge = hashlib.sha256(self._script.read_bytes() + (_JUDGES / "no_gpu.py").read_bytes()).hexdigest()
        self._file = release.folder / f"answers-{judge[:12]}.jsonl"
        self._file.touch()
        self.log.unlink(missing_ok=True)
        self._answers = dict(map(json.loads, self._file.read_text().splitlines()))

    def __enter__(self) -> Self:
        return self

    def _started(self, device: str) -> subprocess.Popen[str]:
        """One process for each device, since an engine remembers what it has learnt of its GPU."""
        if device not in self._processes:
            self._processes[device] = self.enter_context(
                subprocess.Popen(
                    [self.release.python, self._script],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self.enter_context(self.log.open("a")),
                    env=os.environ | _SETTINGS,
                    text=True,
                )
            )
        return self._processes[device]

    def ask(
        self,
        ask: Literal["parse", "build", "describe", "classes"],
        words: Sequence[str] = (),
        folders: Sequence[Path] = (),
        device: str = "h100-80gb",
    ) -> EngineAnswer:
        """`words` is a command line, and `folders` are those that it names."""
        question = json.dumps({"ask": ask, "words": list(words), "gpu": _gpu(device)})
        digest = hashlib.sha256(question.encode())
        for file in sorted(file for folder in folders for file in folder.iterdir() if file.is_file()):
            digest.update(_fingerprint(file))
        key = digest.hexdigest()
        if key not in self._answers:
            process = self._started(device)
            assert process.stdin is not None and process.stdout is not None
            print(question, file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                raise SystemExit(f"{self.release} ended without an answer: see {self.log}")
            self._answers[key] = json.loads(line)
            with self._file.open("a") as file:
                print(json.dumps([key, self._answers[key]]), file=file)
        return EngineAnswer(**self._answers[key])
