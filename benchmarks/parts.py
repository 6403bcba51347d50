"""Runs commands under time limits, and keeps a Markdown report of what they have printed so far."""

import os
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

_ERROR_CHARACTERS = 8000


@dataclass
class Part:
    title: str
    command: Sequence[object]
    until: float
    """It is ended this many seconds after the report began, so it may use the time that earlier parts left."""
    prints_markdown: bool = True
    variables: dict[str, str] = field(default_factory=dict)
    state: str = "not run"
    seconds: float = 0.0
    output: str = ""
    errors: str = ""

    def section(self) -> str:
        output = self.output.strip()
        pieces = [f"## {self.title}: {self.state}", output if self.prints_markdown else _fenced(output)]
        if self.state != "passed":
            pieces.append(_fenced(self.errors[-_ERROR_CHARACTERS:].strip()))
        return "\n\n".join(filter(None, pieces))


def _fenced(text: str) -> str:
    return text and f"````\n{text}\n````"


class _Running:
    def __init__(self, part: Part, logs: Path) -> None:
        self.part, self._started = part, time.monotonic()
        self._output, self._errors = logs.with_suffix(".out"), logs.with_suffix(".err")
        variables = os.environ | {"PYTHONUNBUFFERED": "1"} | part.variables
        with self._output.open("w") as output, self._errors.open("w") as errors:
            self._process = subprocess.Popen(list(map(str, part.command)), stdout=output, stderr=errors, env=variables)
        part.state = "running"

    def update(self) -> None:
        part, status = self.part, self._process.poll()
        part.seconds = time.monotonic() - self._started
        part.output, part.errors = (each.read_text(errors="replace") for each in (self._output, self._errors))
        if status is not None:
            part.state = "failed" if status else "passed"

    def end(self, state: str) -> None:
        """With every process below it. torchrun's ranks are in sessions of their own, and would keep the GPU."""
        own = psutil.Process(self._process.pid)
        for process in (own, *own.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        self.update()
        self.part.state = state


class Report:
    def __init__(self, title: str, file: Path, logs: Path) -> None:
        self._title, self._file, self._logs, self._began = title, file, logs, time.monotonic()
        self.parts: list[Part] = []

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def write(self) -> None:
        rows = [f"| {each.title} | {each.state} | {each.seconds:.0f} | {each.until:.0f} |" for each in self.parts]
        summary = "\n".join(["| Part | State | Seconds | Limit, s from the start |", "|---|---|---|---|", *rows])
        sections = [f"# {self._title}", f"After {self.seconds:.0f} s.", summary, *map(Part.section, self.parts)]
        self._file.write_text("\n\n".join(sections) + "\n")

    def run(self, *parts: Part) -> None:
        """All at once. One that fails or passes its limit does not stop the others."""
        running = []
        for part in parts:
            self.parts.append(part)
            if self.seconds < part.until:
                running.append(_Running(part, self._logs / str(len(self.parts))))
        try:
            while running:
                time.sleep(0.25)
                for each in running:
                    each.update()
                    if each.part.state == "running" and self.seconds > each.part.until:
                        each.end("timed out")
                    if each.part.state != "running":
                        print(f"{self.seconds:4.0f} s  {each.part.title}: {each.part.state}", flush=True)
                running = [each for each in running if each.part.state == "running"]
                self.write()
        finally:
            for each in running:
                if each.part.state == "running":
                    each.end("interrupted")
            self.write()
