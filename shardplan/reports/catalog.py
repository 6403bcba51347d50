"""Every diagnostic code."""

from shardplan.schemas import codes
from shardplan.schemas.codes import serving
from shardplan.schemas.diagnostic import Code


def codes_by_topic() -> dict[str, list[Code]]:
    modules = {"training": codes, "serving": serving}
    return {
        topic: [each for each in vars(module).values() if isinstance(each, Code)] for topic, module in modules.items()
    }


def all_codes() -> dict[str, Code]:
    return {code.slug: code for codes in codes_by_topic().values() for code in codes}
