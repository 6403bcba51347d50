"""Installs each pinned engine release in an environment of its own, with CPU torch and no GPU library."""

import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from email import message_from_bytes
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ENVIRONMENTS = Path(__file__).parents[2] / ".venv-engines"
_TORCH = "torch==2.13.0"
# Kernels, compilers and media decoders, by the start of their names. A model's constructor runs none of them.
_LEFT_OUT = (
    *("torch", "cuda-", "nvidia-", "nvshmem", "nvtx", "pynv", "flash", "sgl-", "sglang-", "humming", "quack"),
    *("tilelang", "tokenspeed", "fastsafetensors", "instanttensor", "timm", "outlines", "modelscope", "smg-", "py-spy"),
    "tml-",
)


@dataclass(frozen=True)
class Release:
    engine: str
    version: str

    def __str__(self) -> str:
        return f"{self.engine}-{self.version}"

    @property
    def folder(self) -> Path:
        return ENVIRONMENTS / str(self)

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"


RELEASES = (
    Release("vllm", "0.36.0"),
    Release("vllm", "0.31.0"),
    Release("sglang", "1.0.1"),
    Release("sglang", "0.5.21"),
)


def _pip(release: Release, *arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--python", str(release.python), *arguments], check=True)


def _requirements(wheel: zipfile.ZipFile) -> list[str]:
    metadata = next(name for name in wheel.namelist() if name.endswith(".dist-info/METADATA"))
    listed = map(Requirement, message_from_bytes(wheel.read(metadata)).get_all("Requires-Dist", []))
    return [
        str(each)
        for each in listed
        if (each.marker is None or each.marker.evaluate({"extra": ""}))
        and not canonicalize_name(each.name).startswith(_LEFT_OUT)
    ]


def install(release: Release) -> None:
    done = release.folder / "installed"
    if done.exists():
        return
    print(f"installing {release} in {release.folder}", file=sys.stderr)
    subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", str(release.folder)], check=True)
    _pip(release, "install", "--quiet", "--no-compile", _TORCH)
    with tempfile.TemporaryDirectory() as downloads:
        pinned = f"{release.engine}=={release.version}"
        _pip(release, "download", "--quiet", "--no-deps", "--only-binary", ":all:", "--dest", downloads, pinned)
        with zipfile.ZipFile(next(Path(downloads).glob("*.whl"))) as wheel:
            _pip(release, "install", "--quiet", "--no-compile", _TORCH, "triton", *_requirements(wheel))
            packages = next(release.folder.glob("lib/python*/site-packages"))
            wheel.extractall(packages, [name for name in wheel.namelist() if not name.endswith(".so")])
    done.touch()
