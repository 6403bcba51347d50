import json
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from shardplan import ShardplanError
from shardplan.checking.recipes import read_recipe
from shardplan.cli.output import with_devices


class Workspace:
    """A working folder in which recipes are imported."""

    def write(self, name, content):
        file = Path(name)
        file.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str) or file.suffix == ".json":
            file.write_text(content if isinstance(content, str) else json.dumps(content))
        else:
            YAML().dump(content, file)
        return file

    def read(self, recipe, *overrides, gpus=4):
        return read_recipe(self.write("recipe.yaml", recipe), with_devices(overrides, gpus, "h100-80gb"), Path())

    def spec(self, recipe, *overrides, gpus=4):
        return self.read(recipe, *overrides, gpus=gpus).content

    def remarks(self, recipe, severity):
        return [each.message for each in self.read(recipe).remarks if each.severity == severity]

    def errors(self, recipe, *overrides):
        with pytest.raises(ShardplanError) as raised:
            self.read(recipe, *overrides)
        return raised.value.diagnostics


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Workspace()
