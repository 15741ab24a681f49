"""Identifying a Hugging Face model, and finding its files without unnecessary requests."""

import contextlib
import functools
import hashlib
import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from selftrain.errors import InputError
from selftrain.utils.filesystem import PathLike, expand_home
from selftrain.utils.registry import optional_module

MODULES_FILE = "modules.json"  # marks a model published for sentence-transformers
_WEIGHT_PATTERNS = [f"{prefix}model*.safetensors" for prefix in ("", "*/")]
_CONFIG_PATTERNS = ["*.json", "*.txt", "*.model", "*.spm", "*.codes", "*.jinja"]
# Narrower than the above: a local directory may also hold logs and results, which change.
_DIGEST_PATTERNS = [
    *("*config.json", "config_sentence_transformers.json", MODULES_FILE),
    *("tokenizer.json", "*tokens*.json", "vocab.*", "merges.txt", "*.model", "*.jinja"),
]
_MIN_MEMOIZED_BYTES = 2**26


def normalize_model_name(name: PathLike) -> str:
    """Normalize a model name so that it does not depend on the working directory.

    Args:
        name: A Hub id or a local path. A string is a path if it is absolute, starts with "." or
            "~", or names an existing directory.

    Returns:
        The absolute path of a local model, or the Hub id unchanged.

    Raises:
        InputError: `name` is neither a string nor a path.
    """
    if not isinstance(name, str | os.PathLike):
        raise InputError(
            f"Expected a model's name or path, not a {type(name).__name__}. Pass an encoder "
            "object as SelfTrainer(text_encoder=...)."
        )
    path = expand_home(name)
    is_path = not isinstance(name, str) or name.startswith((".", "~")) or path.is_absolute()
    return str(path.resolve()) if is_path or path.is_dir() else os.fspath(name)


@attrs.frozen
class PretrainedModel:
    """A reference to one version of a Hugging Face model. Create it with `from_name`.

    Attributes:
        name: An absolute directory, or a Hub id with an optional `@revision`.
        revision: The commit hash of a Hub model, if known.
        digest: The hash of a local model's weights and configuration, if known.
        uses_modules: Whether sentence-transformers loads the model. If None, the presence of
            modules.json decides at load time.
    """

    name: str
    revision: str | None = None
    digest: str | None = None
    uses_modules: bool | None = None

    @classmethod
    def from_name(cls, name: PathLike, *, offline: bool = False) -> PretrainedModel:
        """Pin `name` to its current version. A cached Hub model needs no request.

        Args:
            name: A Hub id with an optional `@revision`, or a local directory.
            offline: Resolve a Hub id from the local cache only.

        Returns:
            The reference, with `revision` or `digest` set. A model that cannot be found has
            neither, and raises only when it is loaded.
        """
        model = cls(normalize_model_name(name))
        if model.is_local:
            directory = Path(model.name)
            if not directory.is_dir():
                return model
            uses_modules = (directory / MODULES_FILE).is_file()
            return cls(
                model.name, digest=_compute_model_digest(directory), uses_modules=uses_modules
            )
        with contextlib.suppress(Exception):  # the Hub client's errors share no base class
            revision = model._get_revision() or "main"
            if (reference_path := model._get_cache_path("refs", revision)).is_file():
                revision = reference_path.read_text().strip()
            elif not model._get_cache_path("snapshots", revision).is_dir():
                resolution = _import_hub().resolve_revision(
                    model.repository, revision=revision, local_files_only=offline
                )
                revision = str(resolution.resolved)
            model = cls(model.name, revision)
            if not offline:
                model = attrs.evolve(model, uses_modules=model._has_modules_file())
        return model

    @classmethod
    def from_extractor_record(cls, record: Mapping[str, Any] | None) -> PretrainedModel | None:
        """Return the model in a store's extractor `record`, or None for a custom extractor."""
        if not record or record.get("extractor") not in ("huggingface", "speech"):
            return None
        uses_modules = None if record["extractor"] == "speech" else False
        return cls(record["model"], record.get("revision"), record.get("version"), uses_modules)

    @property
    def is_local(self) -> bool:
        """Whether `name` is a directory path and not a Hub id."""
        return Path(self.name).is_absolute()

    @property
    def repository(self) -> str:
        """`name` without `@revision`."""
        return self.name if self.is_local else self.name.partition("@")[0]

    def has_same_weights(self, other: PretrainedModel) -> bool | None:
        """Return whether `other` has the same weights, or None if that cannot be verified."""
        if self.revision and other.revision:
            return self.revision == other.revision
        if self.digest and other.digest:
            return is_same_digest(self.digest, other.digest)
        if not (self.is_local or other.is_local):
            return self.repository.lower() == other.repository.lower()
        for local_model, hub_model in ((self, other), (other, self)):
            if (
                local_model.digest
                and not hub_model.is_local
                and (snapshot_directory := hub_model._find_snapshot())
            ):
                return is_same_digest(
                    local_model.digest, _compute_legacy_digest(snapshot_directory)
                )
        return None

    def is_same_model(self, other: PretrainedModel) -> bool:
        """Return `has_same_weights(other)`, or if None, whether the base names are equal."""
        if (is_same := self.has_same_weights(other)) is not None:
            return is_same
        return Path(self.repository).name.lower() == Path(other.repository).name.lower()

    def describe(self) -> str:
        """Return the name and version, for error messages."""
        version = self.revision or self.digest
        return f"{self.repository} (version {version})" if version else self.name

    def fetch_directory(self, *required_patterns: str) -> Path:
        """Return the directory with this version's files, downloading only if some are missing.

        Args:
            required_patterns: Globs of the files that the caller needs besides the weights.

        Raises:
            InputError: A local model's directory is missing or no longer matches `digest`.
                Download errors propagate from `huggingface_hub`.
        """
        if not self.is_local:
            patterns = (*required_patterns, *[MODULES_FILE] * bool(self.uses_modules))
            if snapshot_directory := self._find_snapshot(*patterns):
                return snapshot_directory
            # Weights last, so that their presence implies a complete snapshot.
            self._download_snapshot(_CONFIG_PATTERNS)
            return self._download_snapshot(_WEIGHT_PATTERNS)
        directory = Path(self.name)
        if not directory.is_dir():
            raise InputError(
                f"The encoder directory {directory} does not exist. If it has moved, pass its new "
                "path as --text-encoder, or as text_encoder= to Grounder.load."
            )
        if self.digest and not is_same_digest(self.digest, _compute_model_digest(directory)):
            raise InputError(
                f"The weights or configuration in {directory} have changed since the encoder was "
                f"recorded (version {self.digest}), so its embeddings no longer match. Restore "
                "the directory, or extract the features and train again."
            )
        return directory

    def find_matching_directory(self, file_digests: Mapping[str, str | None]) -> Path | None:
        """Return the directory of this version if it has the expected files, or else None.

        A missing file of a Hub model is downloaded if all earlier ones match.

        Args:
            file_digests: By relative path, the first 16 hexadecimal digits of the file's SHA-256,
                or None for any content. Of a safetensors file, only the header is hashed.
        """
        with contextlib.suppress(Exception):  # `fetch_directory` reports it to the next caller
            if self.is_local or not self.revision:
                directory = self.fetch_directory()
            else:
                directory = self._get_cache_path("snapshots", self.revision)
            for name, digest in file_digests.items():
                if not (directory / name).is_file():
                    directory = self.fetch_directory(name)
                with (directory / name).open("rb") as file:
                    hashed_byte_count = (
                        int.from_bytes(file.read(8), "little") if "safetensors" in name else -1
                    )
                    if (
                        digest
                        and digest != hashlib.sha256(file.read(hashed_byte_count)).hexdigest()[:16]
                    ):
                        return None
            return directory
        return None

    def _get_cache_path(self, *parts: str) -> Path:
        """Return a path in this repository's cache, without importing the Hub's HTTP client."""
        cache = optional_module("huggingface_hub.constants", "text").HF_HUB_CACHE
        return Path(cache, f"models--{self.repository.replace('/', '--')}", *parts)

    def _find_snapshot(self, *required_patterns: str) -> Path | None:
        with contextlib.suppress(Exception):  # the download reports any persistent error
            directory = self._download_snapshot(_WEIGHT_PATTERNS, local_files_only=True)
            # Another program may have cached only the files that it needed.
            patterns = (*required_patterns, "*.safetensors")
            if all(any(directory.rglob(pattern)) for pattern in patterns):
                return directory
        return None

    def _get_revision(self) -> str | None:
        return self.revision or self.name.partition("@")[2] or None

    def _download_snapshot(self, patterns: list[str], local_files_only: bool = False) -> Path:
        directory = _import_hub().snapshot_download(
            self.repository,
            revision=self._get_revision(),
            allow_patterns=patterns,
            ignore_patterns=["onnx/*", "openvino/*"],
            local_files_only=local_files_only,
            max_workers=1,  # one connection, as transformers uses; the weights are one file
        )
        return Path(directory)

    def _has_modules_file(self) -> bool | None:
        """Whether the Hub revision has modules.json. A cache miss is inconclusive."""
        hub, snapshot = _import_hub(), self._get_cache_path("snapshots", str(self.revision))
        if (snapshot / MODULES_FILE).is_file():
            return True
        has_config = (config_path := snapshot / "config.json").is_file()
        if has_config and "vision_config" in json.loads(config_path.read_bytes()):
            return False
        if hub.try_to_load_from_cache(self.repository, MODULES_FILE, revision=self.revision):
            return False  # the marker of a file that does not exist
        with contextlib.suppress(hub.errors.CachedRepoTreeNotFoundError):
            files = hub.get_cached_repo_tree(self.repository, revision=self.revision)
            return any(file.path == MODULES_FILE for file in files)
        try:
            return MODULES_FILE in hub.list_repo_files(self.repository, revision=self.revision)
        except Exception:  # the HTTP client's errors share no base class with the Hub's
            if not has_config:
                return None
        warnings.warn(
            f"The Hub cannot be reached and no {MODULES_FILE} of {self.repository} is cached, so "
            "its token embeddings are mean-pooled. If it is a sentence-transformers model, train "
            "with network access once.",
            stacklevel=2,
        )
        return False


def is_same_digest(first_digest: str, second_digest: str) -> bool:
    """Return whether two digests match. Release 0.1.0 recorded only the part before "+"."""
    return (
        first_digest in (second_digest, second_digest.partition("+")[0])
        or second_digest == first_digest.partition("+")[0]
    )


def _import_hub() -> Any:
    return optional_module("huggingface_hub", "text")


def _compute_model_digest(directory: Path) -> str:
    module_directories = []
    # An unreadable modules.json is reported when the model is loaded.
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        modules = json.loads((directory / MODULES_FILE).read_bytes())
        module_directories = [directory / module["path"] for module in modules if module["path"]]
    paths = {path for pattern in _DIGEST_PATTERNS for path in directory.glob(pattern)}
    for module_directory in module_directories:
        for pattern in (*_DIGEST_PATTERNS, "*.safetensors"):
            paths.update(module_directory.rglob(pattern))
    return f"{_compute_legacy_digest(directory)}+{_hash_files(sorted(paths))}"


def _compute_legacy_digest(directory: Path) -> str:
    """Hash the weights and the image processor configuration, as release 0.1.0 did."""
    patterns = ("*.safetensors", "preprocessor_config.json")
    return _hash_files(sorted(path for pattern in patterns for path in directory.glob(pattern)))


def _hash_files(paths: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in filter(Path.is_file, paths):
        file_stat = path.stat()
        # A small file can be rewritten within the file system's timestamp resolution.
        hash_file = (
            _hash_file if file_stat.st_size >= _MIN_MEMOIZED_BYTES else _hash_file.__wrapped__
        )
        digest.update(
            hash_file(path, (file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns))
        )
    return digest.hexdigest()[:16]


@functools.lru_cache(maxsize=64)
def _hash_file(path: Path, _cache_key: tuple[int, ...]) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
