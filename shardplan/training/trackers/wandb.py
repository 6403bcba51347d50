"""Metrics and settings in Weights & Biases."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import wandb

from shardplan.schemas.diagnostic import in_brief
from shardplan.training.trackers.settings import Setting
from shardplan.training.trackers.tracker import SECONDS_TO_FINISH, LoggedStep, Status, cannot_start

# 255 is what wandb itself reports after Ctrl-C.
_EXIT_CODES: Mapping[Status, int] = {"finished": 0, "failed": 1, "killed": 255}
_MODES_WITHOUT_LOGIN = ("offline", "dryrun", "disabled")


def _start(folder: Path, run_id: str | None) -> wandb.Run:
    configured = wandb.setup().settings
    # `init` would ask for a key at a prompt.
    if configured.mode not in _MODES_WITHOUT_LOGIN and not wandb.login(prompt=False):
        raise PermissionError("this machine is not logged in")
    only_metrics = wandb.Settings(
        console="off",
        disable_code=True,
        disable_git=True,
        host="",
        save_code=False,
        x_disable_machine_info=True,
        x_disable_meta=True,
        x_disable_stats=True,
        x_save_requirements=False,
        finish_timeout=SECONDS_TO_FINISH * 0.75,
        quiet=True,
    )
    return wandb.init(
        dir=wandb.env.get_dir(str(folder)),
        project=configured.project or "shardplan",
        name=configured.run_name or (None if run_id else folder.resolve().name),
        id=run_id,
        resume="allow" if run_id else None,
        settings=only_metrics,
    )


class WandbTracker:
    name = "Weights & Biases"

    def __init__(self, folder: Path, settings: Mapping[str, Setting], run_id: str | None) -> None:
        try:
            self._run = _start(folder, run_id)
            self._run.config.update(dict(settings), allow_val_change=True)
            # wandb's own step cannot go back, so it would drop the steps that a resumed run repeats.
            self._run.define_metric("*", step_metric="step")
        except Exception as error:  # its own errors, pydantic's for its settings, and the system's
            hint = "run `wandb login` and check the WANDB_ variables, or set WANDB_MODE=offline"
            raise cannot_start("train.wandb", self.name, in_brief(error), hint) from None
        self.run_id = self._run.id

    def log(self, steps: Sequence[LoggedStep]) -> None:
        for each in steps:
            self._run.log({"step": each.step, **each.values})

    def finish(self, status: Status) -> None:
        self._run.finish(exit_code=_EXIT_CODES[status])
