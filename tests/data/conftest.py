import pytest

from tests.data.projects import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path).with_tokenizer()
