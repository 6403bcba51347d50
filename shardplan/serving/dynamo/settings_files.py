"""Reads a worker's settings file, where a ConfigMap beside the deployment holds it."""

from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from shardplan.compiler.serving.arguments import Arguments
from shardplan.files.document import parse_document
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.serving.dynamo.resources import pod_spec_of
from shardplan.serving.dynamo.workers import Worker, entries_of, section_at
from shardplan.serving.writer import ArgumentWriter

CONFIG_MAP = "ConfigMap"
# For each ConfigMap's name, its files.
ConfigMaps = Mapping[str, Mapping[str, object]]


def _mounted_files(worker: Worker, config_maps: ConfigMaps) -> Iterator[tuple[PurePosixPath, object]]:
    """Each file's path in the worker's container, and its text."""
    volumes = {
        str(each.get("name")): section_at(each, "configMap")
        for _, each in entries_of(pod_spec_of(worker).get("volumes"))
    }
    for _, mount in entries_of(worker.container.get("volumeMounts")):
        volume, place = volumes.get(str(mount.get("name")), {}), PurePosixPath(str(mount.get("mountPath")))
        paths = {str(item.get("key")): str(item.get("path")) for _, item in entries_of(volume.get("items"))}
        for key, text in config_maps.get(str(volume.get("name")), {}).items():
            name = paths.get(key) if paths else str(key)
            if name and mount.get("subPath") in (None, name):
                yield place if "subPath" in mount else place / name, text


def with_settings_file(
    arguments: Arguments, writer: ArgumentWriter, worker: Worker, config_maps: ConfigMaps
) -> Arguments:
    """With the file's settings in place of its flag, if the worker mounts the file from one of these ConfigMaps."""
    path = PurePosixPath(arguments.value(writer.worker_file_flag) or "")
    if (text := dict(_mounted_files(worker, config_maps)).get(path)) is None:
        return arguments
    try:
        settings = parse_document(Path(path), str(text)).content
    except ShardplanError:  # it may be a template, and then counts as unread
        return arguments
    return writer.with_settings(arguments.without(writer.worker_file_flag), section_at(settings))
