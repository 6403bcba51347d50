"""Reads a worker's settings file, where a ConfigMap beside the deployment holds it."""

from collections.abc import Mapping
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


def with_settings_file(
    arguments: Arguments, writer: ArgumentWriter, worker: Worker, config_maps: ConfigMaps
) -> Arguments:
    """With the file's settings in place of its flag, if exactly one of the worker's ConfigMaps has such a file."""
    name = PurePosixPath(arguments.value(writer.worker_file_flag) or "").name
    volumes = entries_of(pod_spec_of(worker).get("volumes"))
    mounted = (config_maps.get(str(section_at(volume, "configMap").get("name")), {}) for _, volume in volumes)
    texts = {str(files[name]) for files in mounted if name in files}
    if len(texts) != 1:
        return arguments
    try:
        settings = parse_document(Path(name), texts.pop()).content
    except ShardplanError:  # it may be a template, and then counts as unread
        return arguments
    return writer.with_settings(arguments.without(writer.worker_file_flag), section_at(settings))
