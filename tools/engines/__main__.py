"""Holds the serving rules against the pinned releases of vLLM and SGLang, and fails on a disagreement."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from shardplan.schemas.diagnostic import ShardplanError
from tools.engines.adapters import exported_adapters, sweep_adapter
from tools.engines.configs import generated_models, regular_models
from tools.engines.environments import ENVIRONMENTS, RELEASES, Release, install
from tools.engines.mappings import sweep_command_lines, sweep_model
from tools.engines.oracle import Oracle
from tools.engines.tally import Tally
from tools.engines.traits import compare_table, recorded_table, updated_table, write_tables

_PARTS = ("given", "generated", "lines", "adapters", "traits")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/test-engines", description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, help="folders with a config.json; files are passed over")
    parser.add_argument("--release", action="append", choices=list(map(str, RELEASES)), help="default: all")
    parser.add_argument("--only", action="append", choices=_PARTS, help="default: all")
    parser.add_argument("--gpus", nargs="+", type=int, default=range(1, 33), help="default: 1 to 32")
    parser.add_argument("--generated", type=int, default=24, help="how many configs to draw")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--update", action="store_true", help="rewrite the table of traits, and stop")
    options = parser.parse_args()
    options.models = [path.resolve() for path in options.models if not path.is_file()]
    if missing := [path for path in options.models if not (path / "config.json").is_file()]:
        parser.error(f"{missing[0]} has no config.json")
    return options


def _sweep(part: str, oracle: Oracle, options: argparse.Namespace) -> Tally:
    tally, inputs = Tally(), ENVIRONMENTS / "inputs"
    match part:
        case "given" | "generated":
            folders = options.models if part == "given" else generated_models(inputs, options.generated, options.seed)
            for folder in folders:
                sweep_model(oracle, folder, options.gpus, tally)
        case "lines":
            for folder in regular_models(inputs):
                sweep_command_lines(oracle, folder, tally)
        case "adapters":
            for export in exported_adapters(inputs):
                sweep_adapter(oracle, export, tally)
        case "traits":
            compare_table(oracle, options.models, tally)
    return tally


def _update(releases: Sequence[Release], folders: Sequence[Path]) -> None:
    tables = {release: recorded_table(release) for release in RELEASES}
    for release in releases:
        install(release)
        with Oracle(release) as oracle:
            tables[release] = updated_table(oracle, folders)
    write_tables(tables)


def main() -> None:
    options = _options()
    releases = [each for each in RELEASES if str(each) in (options.release or [str(each)])]
    if options.update:
        _update(releases, options.models)
        return
    failures = 0
    for release in releases:
        install(release)
        with Oracle(release) as oracle:
            for part in options.only or _PARTS:
                tally = _sweep(part, oracle, options)
                failures += tally.failures
                if tally.counts:
                    tally.report(f"{release}, {part}")
    if failures:
        raise SystemExit(f"{failures} disagreements")


if __name__ == "__main__":
    try:
        main()
    except ShardplanError as error:
        raise SystemExit(str(error)) from None
