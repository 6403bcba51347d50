from importlib.metadata import PackageNotFoundError

from shardplan.files.text import write_text
from shardplan.models import cache


def test_a_graph_is_kept_for_each_torch_and_any_serves_without_torch(tmp_path, monkeypatch):
    def entry(config="{}", **installed):
        def version(package):
            if package not in installed:
                raise PackageNotFoundError(package)
            return installed[package]

        monkeypatch.setattr(cache, "version", version)
        return cache.graph_entry(config)

    monkeypatch.setenv("SHARDPLAN_CACHE", str(tmp_path))
    assert not entry(transformers="5.0").exists()
    kept = entry(transformers="5.0", torch="2.11.0+cpu")
    write_text(kept, "{}")
    assert not entry(transformers="5.0", torch="2.12.0").exists()
    assert entry(transformers="5.0") == kept
    assert not entry("another config", transformers="5.0").exists()
