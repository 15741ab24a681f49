"""The saved model: model.json and weights.safetensors. Nothing in either can run code."""

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from selftrain import __version__
from selftrain.core.backbone import Inputs
from selftrain.core.hooks import HookDispatcher
from selftrain.core.span_head import FinetuningState
from selftrain.data.custom_encoder import (
    is_custom_encoder,
    load_custom_encoder,
    save_custom_encoder,
)
from selftrain.data.preprocessing import Preparation
from selftrain.data.provenance import Provenance
from selftrain.data.stream_order import StreamRecord
from selftrain.data.text_inputs import TextFeatureRecord
from selftrain.data.tokenization import Vocabulary
from selftrain.errors import InputError, PluginError, SelftrainError
from selftrain.models.bundling import bundle_encoder, is_bundled, use_bundled_encoder
from selftrain.models.embedded import find_checkpoint_file, read_embedded_files
from selftrain.models.factory import describe_backbone, resolve_backbone_factory
from selftrain.models.migration import (
    deduplicate_encoder_names,
    instantiate_saved_backbone,
    resolve_encoder_names,
    upgrade_description,
)
from selftrain.utils.config import change_settings, to_builtin
from selftrain.utils.filesystem import PathLike, get_process_rank, write_atomically
from selftrain.utils.pretrained import PretrainedModel
from selftrain.utils.registry import find_backbone_extension, list_extension_names, load_extension
from selftrain.utils.rng import fork_seeded_rng

FORMAT_VERSION = 2
DESCRIPTION_FILE, WEIGHTS_FILE = "model.json", "weights.safetensors"
_STAGED_WEIGHTS_TEMPLATE = ".weights.{}.staged"
_PREPARATION_TENSOR_NAMES = ("word_vectors", "mean", "scale")
_TENSOR_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)
_ALLOCATION_MARGIN_ELEMENT_COUNT = 2**24


class _AllocationLimitExceeded(BaseException):
    """A BaseException, so that `except Exception` in a backbone does not catch it."""


class _AllocationLimit(TorchFunctionMode):
    """Counts the elements of new tensors before they are allocated."""

    def __init__(self, max_element_count: int) -> None:
        super().__init__()
        self._remaining_count = max_element_count

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _TENSOR_FACTORIES:
            size = kwargs.get("size", args[0] if args and isinstance(args[0], Sequence) else args)
            self._remaining_count -= abs(math.prod(size))
            if self._remaining_count < 0:
                raise _AllocationLimitExceeded
        return func(*args, **kwargs)


def build_with_weights(
    create_module: Callable[[], nn.Module], weights: Mapping[str, Tensor]
) -> nn.Module:
    """Return the result of `create_module`, with `weights` loaded.

    A module much larger than `weights` is first validated on the meta device, which allocates
    nothing. Smaller ones are not, because the meta device costs a second of imports.
    """
    try:
        with _AllocationLimit(
            2 * sum(map(torch.numel, weights.values())) + _ALLOCATION_MARGIN_ELEMENT_COUNT
        ):
            module = create_module()
    except _AllocationLimitExceeded:
        with torch.device("meta"):
            _validate_shapes(create_module(), weights)
        module = create_module()
    _validate_shapes(module, weights)
    module.load_state_dict(weights)
    return module


def _validate_shapes(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    expected_shapes, saved_shapes = (
        {name: tuple(value.shape) for name, value in state.items()}
        for state in (module.state_dict(), weights)
    )
    for name in expected_shapes | saved_shapes:
        if expected_shapes.get(name) != saved_shapes.get(name):
            raise InputError(
                f"the saved weights do not match {type(module).__name__}: {name} is "
                f"{saved_shapes.get(name, 'absent')} in the file and "
                f"{expected_shapes.get(name, 'absent')} in the backbone. Load it with the class "
                "and settings that it was trained with."
            )


def check_format_version(version: Any, path: Path) -> None:
    """Raise ValueError if `version` is malformed, and InputError if it is too new."""
    if type(version) is not int or version < 1:
        raise ValueError(f"format must be a positive integer, not {version!r}")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and selftrain {__version__} reads up to "
            f"{FORMAT_VERSION}. Upgrade selftrain."
        )


def serialize_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    """Return `tensors` in the safetensors format. They may share memory."""
    unshared_tensors: dict[str, Tensor] = {}
    storage_pointers = set()
    for name, value in tensors.items():
        tensor = value.detach().cpu().contiguous()
        # safetensors rejects tensors that share memory, as tied weights do.
        storage_pointer = tensor.untyped_storage().data_ptr()
        unshared_tensors[name] = tensor.clone() if storage_pointer in storage_pointers else tensor
        storage_pointers.add(storage_pointer)
    return safetensors.torch.save(unshared_tensors)


def hash_tensors(tensors: Mapping[str, Tensor]) -> str:
    """Return the hexadecimal SHA-256 of the tensors' names, dtypes, shapes and values."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
        if tensor.numel():
            flat_tensor = tensor.detach().cpu().contiguous().flatten()
            digest.update(
                flat_tensor.as_strided(flat_tensor.shape, (1,)).view(torch.uint8).numpy().data
            )
    return digest.hexdigest()


def serialize_model(
    backbone: nn.Module,
    preparation: Preparation,
    record: Mapping[str, Any],
    extra_entries: Mapping[str, Any] | None = None,
) -> dict[str, bytes]:
    """Return the content of model.json and weights.safetensors, by file name."""
    tensors = {f"backbone.{name}": value for name, value in backbone.state_dict().items()}
    tensors |= {
        name: tensor
        for name in _PREPARATION_TENSOR_NAMES
        if (tensor := getattr(preparation, name)) is not None
    }
    if invalid_names := [name for name, value in tensors.items() if not isinstance(value, Tensor)]:
        raise PluginError(
            f"A saved model can contain only tensors, but {invalid_names[0]} is a "
            f"{type(tensors[invalid_names[0]]).__name__}. Store it with register_buffer."
        )
    serialized_weights = serialize_tensors(tensors)
    arguments = HookDispatcher(backbone).arguments()
    description = {
        "format": FORMAT_VERSION,
        "selftrain": __version__,
        "backbone": describe_backbone(backbone) | {"arguments": arguments},
        "inputs": attrs.asdict(preparation.inputs),
        "preprocessing_version": preparation.version,
        "provenance": attrs.asdict(preparation.provenance),
        "record": record,
        "weights_sha256": hashlib.sha256(serialized_weights).hexdigest(),
        "unknown_word": preparation.vocabulary.has_unknown_id,
        "vocabulary": preparation.vocabulary.words,
        **(extra_entries or {}),
    }
    description = deduplicate_encoder_names(json.loads(serialize_json(description)))
    text = serialize_json({"sha256": _compute_checksum(description), **description})
    return {DESCRIPTION_FILE: text.encode(), WEIGHTS_FILE: serialized_weights}


def save_model(
    directory: Path,
    backbone: nn.Module,
    preparation: Preparation,
    record: Mapping[str, Any],
    include_encoder: bool = False,
) -> None:
    """Write model.json and weights.safetensors. An interrupted save leaves a loadable model."""
    _reject_overwriting(directory)
    encoder = preparation.provenance.encoder
    # A reference to another model's copy would break when that model is replaced.
    included_encoder = encoder if include_encoder or is_bundled(encoder) else None
    text_record = preparation.provenance.text_features
    with (
        save_custom_encoder(directory, text_record, preparation.custom_encoder, include_encoder),
        bundle_encoder(directory, included_encoder) as bundle_entries,
    ):
        _write_model_files(
            directory, serialize_model(backbone, preparation, record, bundle_entries)
        )


def _write_model_files(directory: Path, files: Mapping[str, bytes]) -> None:
    # Two files cannot be replaced atomically. Replacing the description is the commit point: the
    # new weights are staged first, where loading finds them if the process is killed after it.
    rank = get_process_rank()
    staged_path = directory / _STAGED_WEIGHTS_TEMPLATE.format(
        f"{hashlib.sha256(files[WEIGHTS_FILE]).hexdigest()}.{rank}"
    )
    with write_atomically(directory / DESCRIPTION_FILE) as description_path:
        description_path.write_bytes(files[DESCRIPTION_FILE])
        with write_atomically(
            staged_path, permissions_from=directory / WEIGHTS_FILE
        ) as weights_path:
            weights_path.write_bytes(files[WEIGHTS_FILE])
    staged_path.replace(directory / WEIGHTS_FILE)
    for stale_path in directory.glob(f"*{_STAGED_WEIGHTS_TEMPLATE.format(f'*.{rank}')}*"):
        stale_path.unlink()


def serialize_json(value: Mapping[str, Any]) -> str:
    """Serialize `value` as indented JSON, converting paths and NumPy values."""
    try:
        return json.dumps(value, indent=1, default=_to_json_value) + "\n"
    except TypeError as error:
        raise PluginError(
            f"{error}. A backbone's arguments() and a model's record must contain only JSON values."
        ) from error


def _to_json_value(value: Any) -> Any:
    converted_value = os.fspath(value) if isinstance(value, os.PathLike) else to_builtin(value)
    if converted_value is value:
        raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
    return converted_value


def _compute_checksum(description: Mapping[str, Any]) -> str:
    """Hash the parsed content, so that line endings and indentation do not matter."""
    return hashlib.sha256(serialize_json(description).encode()).hexdigest()


def _reject_overwriting(directory: Path) -> None:
    """Only a selftrain model may be replaced. Other programs use these file names too."""
    # Checked first, since another process of the run may save at any moment.
    existing_paths = [
        path for path in (directory / DESCRIPTION_FILE, directory / WEIGHTS_FILE) if path.exists()
    ]
    with contextlib.suppress(OSError):
        if b'"weights_sha256"' in (directory / DESCRIPTION_FILE).read_bytes():
            return
    if existing_paths:
        raise InputError(
            f"Saving would overwrite {existing_paths[0]}, which is not part of a saved model. "
            "Choose another directory."
        )


def contains_model(directory: Path) -> bool:
    """Return whether `directory` is a saved model or a run's output directory, finished or not."""
    names = (DESCRIPTION_FILE, f"model/{DESCRIPTION_FILE}", "run.json")
    return any((directory / name).is_file() for name in names)


def load_model(
    directory: Path, backbone: Any, text_encoder: Any = None
) -> tuple[nn.Module, Preparation, dict[str, Any]]:
    """Read a saved model, or the one in a run's directory or in a checkpoint."""
    if not (directory / DESCRIPTION_FILE).is_file() and (directory / "model").is_dir():
        directory /= "model"
    path = directory / DESCRIPTION_FILE
    embedded_files = None
    if not path.is_file():
        if (checkpoint_path := find_checkpoint_file(directory)) is None:
            raise InputError(
                f"{directory} contains no saved model. Pass the directory that contains "
                f"{DESCRIPTION_FILE}, the --out of a run, or a checkpoint file."
            )
        path = checkpoint_path
        embedded_files = read_embedded_files(path, (DESCRIPTION_FILE, WEIGHTS_FILE))
    try:
        description = json.loads(embedded_files[0] if embedded_files else path.read_bytes())
        check_format_version(description["format"], path)
        tensors = _read_weights(path, description["weights_sha256"], embedded_files)
        encoder_name = None if is_custom_encoder(text_encoder) else text_encoder
        resolved_description = (
            description if encoder_name else use_bundled_encoder(description, path.parent)
        )
        module, preparation, record = _deserialize_model(
            tensors, resolved_description, backbone, encoder_name
        )
        # An edited word or setting would load, and silently change the predictions.
        saved_checksum = description.pop("sha256", None)
        if saved_checksum is not None and saved_checksum != _compute_checksum(description):
            raise InputError(
                f"{path} has changed since it was saved: its checksum does not match. Copy the "
                'model directory again or, if the edit is intentional, delete its "sha256" line.'
            )
        encoder = load_custom_encoder(
            path.parent, preparation.provenance.text_features, text_encoder
        )
        return module, attrs.evolve(preparation, custom_encoder=encoder), record
    except SelftrainError as error:
        raise error if str(directory) in str(error) else type(error)(f"{path}: {error}") from None
    except Exception as error:  # a corrupted description can fail anywhere in a backbone's own code
        raise InputError(
            f"{path} is corrupted or incompatible with its backbone ({type(error).__name__}: "
            f"{str(error)[:300]}). Copy the model directory again."
        ) from error


def _deserialize_model(
    tensors: dict[str, Any],
    description: dict[str, Any],
    backbone_override: Any,
    text_encoder: PathLike | None,
) -> tuple[nn.Module, Preparation, dict[str, Any]]:
    if description["format"] == 1:
        description = upgrade_description(description, tensors.get("mean"), tensors.get("scale"))
    description = resolve_encoder_names(description, text_encoder)
    provenance = _deserialize_provenance(description["provenance"])
    preparation = Preparation(
        inputs=change_settings(Inputs(), description["inputs"]),
        widths=tuple(stream.width for stream in provenance.streams),
        vocabulary=Vocabulary(description["vocabulary"], bool(description["unknown_word"])),
        provenance=provenance,
        version=int(description["preprocessing_version"]),
        **{name: tensors.pop(name) for name in _PREPARATION_TENSOR_NAMES if name in tensors},
    )
    _validate_preparation(preparation)
    backbone_record = description["backbone"]
    # Imported before taking the RNG lock, which a module that another thread imports may need.
    factory = _select_backbone_factory(backbone_record, backbone_override)

    def create_module() -> nn.Module:
        arguments = {} if isinstance(backbone_override, nn.Module) else backbone_record["arguments"]
        model = HookDispatcher(instantiate_saved_backbone(factory, arguments))
        model.hook.build(spec=preparation.create_data_spec())
        model.hook.export()
        return model.backbone

    weights = {name.removeprefix("backbone."): value for name, value in tensors.items()}
    with (
        _wrap_class_mismatch_errors(backbone_record, backbone_override, factory),
        fork_seeded_rng("load"),
    ):
        return build_with_weights(create_module, weights), preparation, dict(description["record"])


def _deserialize_provenance(provenance_record: Mapping[str, Any]) -> Provenance:
    return Provenance(
        tuple(StreamRecord(**stream) for stream in provenance_record["streams"]),
        PretrainedModel(**provenance_record["encoder"]) if provenance_record["encoder"] else None,
        dict(provenance_record["video_hashes"]),
        bool(provenance_record["is_untrained"]),
        float(provenance_record.get("rows_per_second") or 0) or None,
        TextFeatureRecord(**provenance_record["text_features"])
        if provenance_record.get("text_features")
        else None,
        FinetuningState.from_json(provenance_record["finetuning"])
        if provenance_record.get("finetuning")
        else None,
    )


@contextlib.contextmanager
def _wrap_class_mismatch_errors(
    backbone_record: Any, backbone_override: Any, factory: Any
) -> Iterator[None]:
    """Reject another installed backbone, and name the saved class if the override fails to load."""
    factory = type(factory) if isinstance(factory, nn.Module) else factory
    saved_name = backbone_record["class"].rpartition(":")[2]
    actual_name = getattr(factory, "__name__", factory)
    message = f"the model was saved by {saved_name}, and cannot be loaded as {actual_name}"
    extension = find_backbone_extension(factory) if isinstance(factory, type) else None
    if (
        backbone_override is not None
        and extension
        and backbone_record["name"] not in (None, extension.name)
    ):
        raise InputError(f"{message}. Omit --backbone (backbone=).")
    try:
        yield
    except InputError as error:
        if backbone_override is None or saved_name == actual_name:
            raise
        raise InputError(f"{message}: {error}") from error


def _read_weights(path: Path, sha256: str, embedded_files: list[bytes] | None) -> dict[str, Any]:
    """Read the weights that belong to the model.json or the checkpoint at `path`."""
    paths = (path.with_name(WEIGHTS_FILE), *path.parent.glob(_STAGED_WEIGHTS_TEMPLATE.format("*")))
    for content in embedded_files or map(Path.read_bytes, filter(Path.is_file, paths)):
        if hashlib.sha256(content).hexdigest() == sha256:
            return safetensors.torch.load(content)
    raise InputError(
        f"{path if embedded_files else paths[0]} is missing, corrupted or belongs to another "
        "model. Copy the directory again."
    )


def _validate_preparation(preparation: Preparation) -> None:
    """Raise ValueError if the loaded feature dimensions, vocabulary and tables are inconsistent."""
    feature_dims, vocabulary = preparation.widths, preparation.vocabulary
    if not feature_dims or not all(
        type(feature_dim) is int and feature_dim > 0 for feature_dim in feature_dims
    ):
        raise ValueError(f"the stream widths must be positive integers, not {feature_dims}")
    if not all(isinstance(word, str) for word in vocabulary.words):
        raise ValueError("vocabulary must contain only strings")
    if len(vocabulary.ids) != len(vocabulary.words):
        raise ValueError("vocabulary must not contain duplicate words")
    for name, expected_length in zip(
        _PREPARATION_TENSOR_NAMES,
        (len(vocabulary), sum(feature_dims), sum(feature_dims)),
        strict=True,
    ):
        if (tensor := getattr(preparation, name)) is not None and len(tensor) != expected_length:
            raise ValueError(f"{name} has {len(tensor)} rows, expected {expected_length}")


def _select_backbone_factory(backbone_record: Mapping[str, Any], backbone_override: Any) -> Any:
    if backbone_override is not None:
        return resolve_backbone_factory(backbone_override)
    if backbone_record["name"] is None:
        # Importing a module that a file names would let the file run code.
        raise PluginError(
            f"the model was saved by {backbone_record['class']}, which is not an installed "
            "plugin. If you trust that class, pass it as --backbone module:Class or "
            "Grounder.load(path, backbone=)."
        )
    if backbone_record["name"] not in list_extension_names("backbone"):
        raise PluginError(
            f"the model needs the backbone {backbone_record['name']!r}. "
            f"Install the package that provides it, {backbone_record['package']}."
        )
    return load_extension("backbone", backbone_record["name"])
