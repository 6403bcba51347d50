"""Models named by hub id, against a stand-in hub on the loopback interface."""

import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.jobs import save_model
from tests.ranks import run
from tests.runs import column, write_project

ANSWERS = {"unknown": (404, "RepoNotFound"), "gated": (403, "GatedRepo"), "moved": (404, "RevisionNotFound")}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, code = ANSWERS.get(self.path.split("/")[2], (407, ""))
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *arguments):
        pass


@pytest.fixture
def shardplan(tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1", "HF_HUB_OFFLINE": "0"}
        hub |= {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_CACHE": str(tmp_path / "hub")}
        command = [sys.executable, "-m", "shardplan"]
        yield lambda *arguments, **more: run([*command, *arguments], timeout=120, cwd=tmp_path, **hub | more)
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("unknown", "neither a path nor a hub model"),
        ("gated", "is gated"),
        ("moved", "has no revision v2"),
        ("behind-a-proxy", "the hub is unreachable"),
    ],
)
def test_a_model_that_cannot_be_had_says_why(shardplan, name, cause):
    result = shardplan("inspect", f"owner/{name}", "--revision", "v2")
    assert result.returncode == 1 and cause in result.stderr and "Traceback" not in result.stderr


@pytest.mark.slow
def test_a_pinned_revision_runs_offline_from_the_cache(shardplan, tmp_path):
    commit = "a1" * 20
    save_model(tmp_path / "hub" / "models--owner--name" / "snapshots" / commit, "llama")
    (write_project(tmp_path) / "job.yaml").write_text(
        f"model: {{source: owner/name, revision: {commit}}}\ncluster: {{device: cpu}}\n"
        "data: {path: train.jsonl}\noutput: out\n"
    )
    result = shardplan("run", "job.yaml", HF_HUB_OFFLINE="1")
    assert result.returncode == 0, result.stderr
    assert column(tmp_path / "out", "step") == [1]


@pytest.mark.slow
def test_a_diffusion_pipeline_is_found_by_its_hub_id(shardplan, tmp_path):
    from tests.adapters.pipelines import save_pipeline, write_images

    commit = "b2" * 20
    save_pipeline(tmp_path / "hub" / "models--owner--name" / "snapshots" / commit, xl=True)
    write_images(tmp_path / "photos")
    (tmp_path / "job.yaml").write_text(
        f"model: {{source: owner/name, revision: {commit}}}\ncluster: {{device: cpu}}\n"
        "adapter: {scheme: sdlora}\ndata: {path: photos}\noutput: out\n"
    )
    result = shardplan("run", "job.yaml", HF_HUB_OFFLINE="1")
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "out/model/pytorch_lora_weights.safetensors").is_file()
