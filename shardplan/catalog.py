"""Every diagnostic code, gathered from the `*codes` modules of the schemas."""

import pkgutil
from importlib import import_module

from shardplan import schemas
from shardplan.schemas.diagnostic import Code


def codes_by_topic() -> dict[str, list[Code]]:
    """`codes` is about training, and `TOPIC_codes` about that topic."""
    names = [module.name for module in pkgutil.iter_modules(schemas.__path__) if module.name.endswith("codes")]
    return {
        name.removesuffix("codes").strip("_") or "training": [
            each for each in vars(import_module(f"{schemas.__name__}.{name}")).values() if isinstance(each, Code)
        ]
        for name in sorted(names, key=lambda name: (name != "codes", name))
    }


def all_codes() -> dict[str, Code]:
    return {code.slug: code for codes in codes_by_topic().values() for code in codes}
