import shutil

import pytest

from tests.data.projects import Project
from tests.jobs import save_model
from tests.training.conftest import one_process  # noqa: F401


@pytest.fixture(scope="module")
def saved_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("saved")).with_tokenizer()
    model = save_model(project.folder / "unsharded", "llama", **Project.CONFIG)
    model.save_pretrained(project.model, max_shard_size="60KB")
    return project.folder


@pytest.fixture
def project(saved_project, tmp_path):
    """A pretrained model in several weight files, with a tokenizer."""
    project = Project(tmp_path)
    shutil.copytree(saved_project / "model", project.model, dirs_exist_ok=True)
    project.init = "pretrained"
    return project
