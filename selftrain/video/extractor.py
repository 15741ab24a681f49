"""The frame encoder protocol, and the extractor record that stores and models save."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from selftrain.errors import InputError, PluginError
from selftrain.utils.devices import choose_device
from selftrain.utils.filesystem import PathLike
from selftrain.utils.pretrained import PretrainedModel, is_same_digest, normalize_model_name
from selftrain.utils.registry import list_extensions, load_extension
from selftrain.video.decoding import RGBImage

_STORE_FORMAT = 1
_FPS_RANGE = (0.001, 240)


class Extractor(Protocol):
    """A frame encoder: maps each RGB image to a feature vector, independently of the batch.

    The entry point `extractor.NAME` is called as `factory(model, device)`, where `model=None`
    selects the default. Keep construction cheap and load weights lazily.

    Two optional attributes are recorded in the store. `version` is a string that changes when the
    features change for the same `model`. `revision` is a Hub commit hash, which is later passed
    back to the factory as `model="NAME@REVISION"`. A third, `exact`, is not recorded, since exact
    and approximate features may share a store; `locate` caches them separately.
    """

    @property
    def model(self) -> str:
        """The name that recreates this extractor. Equal names must produce equal features."""

    @property
    def text_encoder(self) -> str | None:
        """The Hugging Face model that embeds text in the same space, or None."""

    @property
    def side(self) -> int:
        """The maximum length of an image's shorter side, in pixels. Larger ones are downscaled."""

    def encode(self, pictures: Sequence[RGBImage]) -> Any:
        """Encode a batch of images.

        Args:
            pictures: N (height, width, 3) uint8 RGB arrays, in display orientation.

        Returns:
            An (N, D) array or tensor of finite values.
        """


def resolve_extractor(
    extractor: Extractor | str,
    model: PathLike | None,
    fps: float,
    device: str | None,
    stored_record: Mapping[str, Any] | None = None,
) -> tuple[Extractor, dict[str, Any]]:
    """Return an extractor instance and the JSON record of the settings that determine features.

    A Hub model that `stored_record` also names is loaded at the revision recorded there.

    Raises:
        InputError: `fps` is out of range, the name is unknown, or `model` accompanies an instance.
        PluginError: The instance lacks a member of `Extractor`.
    """
    if not _FPS_RANGE[0] <= fps <= _FPS_RANGE[1]:
        raise InputError(f"--fps must be from {_FPS_RANGE[0]} to {_FPS_RANGE[1]}, got {fps}.")
    if isinstance(extractor, str):
        extractor_name, factory = extractor.lower(), load_extension("extractor", extractor)
        resolved_device = choose_device(device, allow_any_type=True)
        matching_record = (
            stored_record
            if stored_record and stored_record.get("extractor") == extractor_name
            else {}
        )
        if model is not None and not isinstance(model, str):
            model = normalize_model_name(model)
        # The default model name is available only from an instance.
        instance: Any = factory(None, resolved_device) if model is None else None
        if matching_record.get("revision") and matching_record["model"] == (
            model or instance.model
        ):
            model = matching_record["model"]
            if not Path(model).is_absolute():
                model = f"{model}@{matching_record['revision']}"
        if model is not None:
            instance = factory(model, resolved_device)
    elif model is not None:
        raise InputError(
            f"model={model!r} cannot be combined with an extractor instance, which defines its "
            "model. Omit model, or pass the extractor's name."
        )
    else:
        extractor_name, instance = _get_extractor_name(type(extractor)), extractor
    # dir(), not hasattr(): evaluating the `side` property may load the model.
    missing_members = {"model", "text_encoder", "side", "encode"} - set(dir(instance))
    if missing_members:
        raise PluginError(
            f"Extractor {extractor_name!r} does not define {', '.join(sorted(missing_members))}. "
            "Implement every member of selftrain.Extractor."
        )
    return instance, create_extractor_record(extractor_name, instance, fps)


def create_extractor_record(extractor_name: str, encoder: Any, fps: float) -> dict[str, Any]:
    """Return the record of an `encoder` that has the naming attributes of an `Extractor`."""
    return {
        "format": _STORE_FORMAT,
        "extractor": extractor_name,
        "model": encoder.model,
        "fps": float(fps),
        "text_encoder": encoder.text_encoder,
    } | {key: value for key in ("version", "revision") if (value := getattr(encoder, key, None))}


def _get_extractor_name(extractor_class: type) -> str:
    """Return the entry point name of the class, or "module:Class" if it has none."""
    class_path = f"{extractor_class.__module__}:{extractor_class.__qualname__}"
    extractors = (extension for extension in list_extensions() if extension.kind == "extractor")
    return next(
        (extension.name for extension in extractors if extension.entry_point.value == class_path),
        class_path,
    )


def describe_record_differences(
    stored_record: Mapping[str, Any], requested_record: Mapping[str, Any]
) -> str:
    """Format mismatches as "fps=1.0 (requested: 2.0)". Return "" for compatible records."""
    differing_keys = [
        key
        for key in {**stored_record, **requested_record}
        if stored_record.get(key) != requested_record.get(key)
    ]
    ignored_keys = {"text_encoder", "version", "revision"} if "model" in differing_keys else set()
    # Release 0.1.0 recorded no revision, and a shorter version.
    if "revision" not in stored_record or "revision" not in requested_record:
        ignored_keys.add("revision")
    if PretrainedModel.from_extractor_record(stored_record) and is_same_digest(
        stored_record.get("version", ""), requested_record.get("version", "")
    ):
        ignored_keys.add("version")
    differing_keys = [key for key in differing_keys if key not in ignored_keys]
    return "; ".join(
        f"{key}={stored_record.get(key)!r} (requested: {requested_record.get(key)!r})"
        for key in differing_keys
    )
