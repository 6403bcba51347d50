"""Finds a model's config.json, on disk or on the hub. Nothing here imports torch."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

from shardplan.compiler.identity import digest
from shardplan.files.cache import cache_folder, cached
from shardplan.files.four_bit_headers import four_bit_settings, state_keys
from shardplan.files.model_files import INDEX_FILE, SINGLE_FILE
from shardplan.files.paths import under
from shardplan.files.text import read_text
from shardplan.schemas import codes
from shardplan.schemas.base import Frozen
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.graph.sources import PIPELINE_INDEX, UNET_CONFIG, UNET_WEIGHTS, FolderSource, HubSource, Source
from shardplan.schemas.spec import Model

HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_WEIGHT_FILES = (SINGLE_FILE, INDEX_FILE, UNET_WEIGHTS, f"{UNET_WEIGHTS}.index.json")
# NVIDIA's ModelOpt describes its quantisation here, and not always in config.json.
_QUANTIZATION_FILE = "hf_quant_config.json"


class ModelFiles(Frozen):
    source: Source
    config: str
    """The text of config.json."""
    quantization_config: str | None
    """The text of hf_quant_config.json, if there is one."""
    config_file: str | None = None
    """Its path in a source that is a folder."""
    four_bit_keys: tuple[str, ...] | None = None
    """For a checkpoint in bitsandbytes' 4 bits, the weights that are. None: it is not one, or its files did not say."""

    @property
    def quantization_text(self) -> str:
        """All that the files say about their quantisation outside config.json."""
        return json.dumps(self.four_bit_keys) if four_bit_settings(self.config) else self.quantization_config or ""


def _not_found(message: str, hint: str) -> ShardplanError:
    return ShardplanError(codes.MODEL_NOT_FOUND.at("model.source", message, hint))


def _has_weights(files: Collection[str]) -> bool:
    return any(name in files for name in _WEIGHT_FILES)


def _has_all_parts(folder: Path) -> bool:
    """An index may be there without the files that it names, as after a partial download."""
    names = set(re.findall(r'"([^"]+\.safetensors)"', read_text(folder / INDEX_FILE)))
    return bool(names) and all((folder / name).is_file() for name in names)


def _four_bit_keys(config: str, source: Source, base: Path) -> tuple[str, ...] | None:
    """The config's list of skipped modules has meant other layers in other releases, and says nothing of experts."""
    if not source.has_weights or four_bit_settings(config) is None:
        return None
    from shardplan.files.safetensors_rows import stored_keys  # which imports numpy

    try:
        return tuple(sorted(state_keys(stored_keys(source, base))))
    except (OSError, ValueError, KeyError, TypeError, RecursionError):  # the preflight says what is wrong with them
        return None


def _from_disk(written: Path, base: Path) -> ModelFiles:
    is_folder = (base / written).is_dir()
    folder = written if is_folder else written.parent
    config = base / (written / "config.json" if is_folder else written)
    if is_folder and (base / folder / PIPELINE_INDEX).is_file() and (base / folder / UNET_CONFIG).is_file():
        config = base / folder / UNET_CONFIG
    if not config.is_file():
        raise _not_found(f"{base / folder} has no config.json", "name the folder that save_pretrained wrote")
    files = [name for name in (*_WEIGHT_FILES, _QUANTIZATION_FILE) if (base / folder / name).is_file()]
    if SINGLE_FILE not in files and INDEX_FILE in files and not _has_all_parts(base / folder):
        files.remove(INDEX_FILE)
    source, text = FolderSource(path=folder.as_posix(), has_weights=_has_weights(files)), read_text(config)
    return ModelFiles(
        source=source,
        config=text,
        four_bit_keys=_four_bit_keys(text, source, base),
        config_file=config.relative_to(base / folder).as_posix(),
        quantization_config=read_text(base / folder / _QUANTIZATION_FILE) if _QUANTIZATION_FILE in files else None,
    )


def _from_hub(repository: str, revision: str | None) -> ModelFiles:
    from huggingface_hub import errors, file_exists, hf_hub_download, try_to_load_from_cache

    def download_config() -> tuple[Path, str]:
        """The model's config, or that of a pipeline's UNet, and the commit that it came from."""
        try:
            file = Path(hf_hub_download(repository, "config.json", revision=revision))
            return file, file.parent.name
        except errors.EntryNotFoundError as missing:
            with suppress(Exception):
                file = Path(hf_hub_download(repository, UNET_CONFIG, revision=revision))
                return file, file.parent.parent.name
            raise missing

    def exists(name: str) -> bool:
        if isinstance(try_to_load_from_cache(repository, name, revision=commit), str):
            return True
        # A mirror's 404 is not the error that `file_exists` expects. Offline, only the cache counts.
        with suppress(Exception):
            return file_exists(repository, name, revision=commit)
        return False

    try:
        config, commit = download_config()
        files = [name for name in (*_WEIGHT_FILES, _QUANTIZATION_FILE) if exists(name)]
        quantization = None
        if _QUANTIZATION_FILE in files:
            quantization = read_text(Path(hf_hub_download(repository, _QUANTIZATION_FILE, revision=commit)))
    except errors.GatedRepoError:
        hint = f"accept its terms at huggingface.co/{repository}, then run `hf auth login`"
        raise _not_found(f"{repository} is gated", hint) from None
    except errors.RevisionNotFoundError:
        raise _not_found(f"{repository} has no revision {revision}", "name a branch, tag or commit") from None
    except (errors.RepositoryNotFoundError, errors.RemoteEntryNotFoundError, errors.HFValidationError):
        hint = "check the spelling; for a private model, run `hf auth login`"
        raise _not_found(f"{repository} is neither a path nor a hub model with a config.json", hint) from None
    except Exception as error:  # the hub's HTTP client has an exception tree of its own
        cause = str(error.__cause__ or error).partition("\n")[0]
        message = f"{repository} is not a path, and the hub is unreachable or refused it: {cause}"
        raise _not_found(message, "check the name and the network, or use a folder or a lock file") from None
    source = HubSource(id=repository, revision=commit, has_weights=_has_weights(files))
    text = read_text(config)
    keys = _four_bit_keys(text, source, Path())
    return ModelFiles(source=source, config=text, quantization_config=quantization, four_bit_keys=keys)


def _from_hub_or_cache(repository: str, revision: str | None, refresh: bool) -> ModelFiles:
    entry = cache_folder() / "hub" / f"{digest([repository, revision])}.json"
    download = partial(_from_hub, repository, revision)
    # Offline, weights that exist look absent, so that answer is not kept.
    files = cached(entry, ModelFiles, download, refresh, keep_if=lambda files: files.source.has_weights)
    if files.four_bit_keys is None and (keys := _four_bit_keys(files.config, files.source, Path())) is not None:
        # The entry was written while the weights' headers could not be read.
        completed = ModelFiles(**files.fields_except("four_bit_keys"), four_bit_keys=keys)
        return cached(entry, ModelFiles, lambda: completed, refresh=True)
    return files


def find_model_files(source: str, base: Path, revision: str | None = None, refresh: bool = False) -> ModelFiles:
    """`source` is a folder or config.json, relative to `base`, or a hub id.

    A hub id keeps meaning the commit that was first seen, until `refresh`.
    """
    written = under(Path(), source)
    with suppress(OSError):
        if (base / written).exists():
            return _from_disk(written, base)
    if source.endswith(".json") or not HUB_ID.fullmatch(source):
        raise _not_found(f"{base / written} does not exist", "a relative path starts at the spec's folder")
    return _from_hub_or_cache(source, revision, refresh)


def find_weights(model: Model, base: Path) -> Source:
    """The source of the weights for a module that the caller builds. A folder then needs no config.json."""
    folder = under(Path(), model.source)
    if not (base / folder).is_dir():
        return find_model_files(model.source, base, model.revision).source
    files = [name for name in _WEIGHT_FILES if (base / folder / name).is_file()]
    return FolderSource(path=folder.as_posix(), has_weights=model.init == "pretrained" and _has_weights(files))


def parse_config(text: str) -> dict[str, object]:
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        message = f"the model's config is not valid JSON: {error}"
        raise ShardplanError(codes.MODEL_UNBUILDABLE.at("model.source", message, "fix the file")) from None
    if not isinstance(config, dict):
        message = "the model's config is not a JSON object"
        raise ShardplanError(codes.MODEL_UNBUILDABLE.at("model.source", message, "name a model's config.json"))
    return config
