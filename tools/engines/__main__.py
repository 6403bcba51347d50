"""Holds the serving rules against the pinned releases of vLLM and SGLang, and fails on a disagreement."""

import argparse
from pathlib import Path

from shardplan.compiler.serving.engines.lacking import LACKING
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.serving.versions import parse_version
from tools.engines.adapters import exported_adapters, sweep_adapter
from tools.engines.configs import generated_models, regular_models
from tools.engines.environments import ENVIRONMENTS, RELEASES, install
from tools.engines.features import lacking_in, write_table
from tools.engines.mappings import sweep_command_lines, sweep_model
from tools.engines.oracle import Oracle
from tools.engines.tally import Tally

_PARTS = ("given", "generated", "lines", "adapters", "features")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/test-engines", description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, help="folders with a config.json; files are passed over")
    parser.add_argument("--release", action="append", choices=list(map(str, RELEASES)), help="default: all")
    parser.add_argument("--only", action="append", choices=_PARTS, help="default: all")
    parser.add_argument("--gpus", nargs="+", type=int, default=range(1, 33), help="default: 1 to 32")
    parser.add_argument("--generated", type=int, default=24, help="how many configs to draw")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--update", action="store_true", help="rewrite the table of architectures, and stop")
    options = parser.parse_args()
    options.models = [path.resolve() for path in options.models if not path.is_file()]
    if missing := [path for path in options.models if not (path / "config.json").is_file()]:
        parser.error(f"{missing[0]} has no config.json")
    return options


def _compare_features(oracle: Oracle, tally: Tally) -> None:
    recorded = LACKING[oracle.release.engine].get(parse_version(oracle.release.version) or (0, 0, 0), {})
    for feature, names in lacking_in(oracle).items():
        tally.counts[f"architectures without {feature}"] = len(names)
        if differing := set(names) ^ set(recorded.get(feature, "").split()):
            tally.fail("OUTDATED TABLE", feature, f"{', '.join(sorted(differing))}: run with --update")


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
        case "features":
            _compare_features(oracle, tally)
    return tally


def _update() -> None:
    lacking = {}
    for release in RELEASES:
        install(release)
        with Oracle(release) as oracle:
            lacking[release] = lacking_in(oracle)
    write_table(lacking)


def main() -> None:
    options = _options()
    if options.update:
        _update()
        return
    failures = 0
    for release in (each for each in RELEASES if str(each) in (options.release or [str(each)])):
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
