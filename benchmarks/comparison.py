"""Runs the contenders of one job in turn, and prints their speeds, our ratio to the best peer and the target."""

import math
import statistics
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from benchmarks.contenders import Run, RunFailed
from benchmarks.measure import header, row, write_spec
from benchmarks.work import Work, flops_per_token
from shardplan import load_plan

_LOSS_TOLERANCE = {"fp32": 1e-4, "bf16": 1e-2}


def target_speed(best_peer: float, speed_of_matmuls: float) -> float:
    """Twice the best peer or, where that would pass the matmul rate, 85% of the rate."""
    return 2 * best_peer if 2 * best_peer <= speed_of_matmuls else 0.85 * speed_of_matmuls


@dataclass
class Comparison:
    work: Work
    matmul_rate: float
    warm_up: int

    def __post_init__(self) -> None:
        timed = self.work.steps()[self.warm_up :]
        self._tokens = [sum(len(each["input_ids"]) for each in step) for step in timed]
        plan = load_plan(write_spec(Path(self.work.data).with_name("flops.json"), **self.work.spec()))
        self._flops, self._usual_flops = flops_per_token(self.work, plan, [each for step in timed for each in step])
        self._speed_of_matmuls = self.matmul_rate / self._flops
        self._first_loss: float | None = None

    def _checked(self, start: Callable[[], Run]) -> Run:
        run = start()
        if self._first_loss is None:
            self._first_loss = run.first_loss
        if not math.isclose(run.first_loss, self._first_loss, rel_tol=_LOSS_TOLERANCE[self.work.precision]):
            raise RunFailed(f"its first loss is {run.first_loss}, and the first contender's {self._first_loss}")
        return run

    def _print_row(self, name: str, runs: list[Run]) -> float:
        """Returns the speed."""
        timed = (zip(self._tokens, run.step_seconds[self.warm_up :], strict=True) for run in runs)
        speeds = [tokens / seconds for steps in timed for tokens, seconds in steps]
        speed = statistics.median(speeds)
        row(
            name,
            f"{speed:,.0f}",
            f"{min(speeds):,.0f} to {max(speeds):,.0f}",
            f"{speed / self._speed_of_matmuls:.0%}",
            f"{runs[0].first_loss:.4f}",
            f"{statistics.median(run.through_first_step for run in runs):.1f}",
            f"{max(run.peak_gib for run in runs):.2f}",
            "; ".join(runs[0].notes),
        )
        return speed

    def _print_verdict(self, ours: dict[str, float], peers: dict[str, float]) -> None:
        if not peers:
            return
        best = max(peers, key=peers.get)
        target = target_speed(peers[best], self._speed_of_matmuls)
        reason = "twice that peer" if target == 2 * peers[best] else "85% of the matmul rate"
        print(f"\nThe best peer is `{best}`. The target is {target:,.0f} tokens/s, {reason}.\n")
        for name, speed in ours.items():
            print(f"- `{name}`: **{speed / peers[best]:.2f}x** the best peer, and {speed / target:.0%} of the target")

    def run(self, ours: Mapping[str, Callable[[], Run]], peers: Mapping[str, Callable[[], Run]], repeats: int) -> bool:
        """Returns whether every contender ran. One that fails does not stop the others."""
        print(
            f"\n{len(self._tokens)} timed steps of {statistics.mean(self._tokens):,.0f} tokens on average. "
            f"A token needs {self._flops / 1e9:.4g} GFLOP ({self._usual_flops / 1e9:.4g} by the usual count), "
            f"so the matmul rate allows {self._speed_of_matmuls:,.0f} tokens/s."
        )
        columns = ("Tokens/s", "Range", "Of the matmul rate", "First loss", "Through step 1, s", "Peak, GiB", "Notes")
        header("Contender", *columns)
        contenders, speeds = {**ours, **peers}, {}
        runs: dict[str, list[Run]] = {name: [] for name in contenders}
        for _ in range(repeats):
            for name in list(runs):
                try:
                    runs[name].append(self._checked(contenders[name]))
                except RunFailed as failure:
                    print(f"{name} failed:\n{str(failure)[-6000:]}", file=sys.stderr)
                    row(name, "failed", *[""] * (len(columns) - 1))
                    del runs[name]
                    continue
                if len(runs[name]) == repeats:
                    speeds[name] = self._print_row(name, runs[name])
        self._print_verdict(*({name: speeds[name] for name in side if name in speeds} for side in (ours, peers)))
        return len(speeds) == len(contenders)
