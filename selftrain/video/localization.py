"""Localizing a sentence in a video file."""

import warnings
from pathlib import Path
from typing import Any

import h5py

from selftrain.core.hooks import HookDispatcher
from selftrain.data.provenance import get_store_encoder
from selftrain.errors import InputError
from selftrain.io.predictions import Moment
from selftrain.models.grounder import Grounder
from selftrain.models.serialization import contains_model
from selftrain.models.zero_shot import create_zero_shot_model
from selftrain.utils.filesystem import PathLike
from selftrain.utils.registry import list_extension_names
from selftrain.video import DEFAULT_EXTRACTOR, DEFAULT_FPS
from selftrain.video.container import require_file
from selftrain.video.extraction import load_cached_features
from selftrain.video.extractor import Extractor, resolve_extractor
from selftrain.video.plotting import compute_frame_scores, get_image_format, save_plot

_FEATURE_SUFFIXES = (".npy", ".npz", ".pt")


def locate(
    video: PathLike,
    sentence: str,
    model: Grounder | PathLike | None = None,
    *,
    top: int = 5,
    picture: PathLike | None = None,
    fps: float | None = None,
    extractor: Extractor | str | None = None,
    cache: PathLike | None = None,
    device: str | None = None,
    quiet: bool = False,
) -> list[Moment]:
    """Predict the moments of a video file that a sentence describes.

    Args:
        video: Path of a local video file.
        sentence: The query.
        model: A `Grounder` or its directory, which determines the extractor and default `fps`.
            Any other value names the extractor's model (None: its default), whose frame-text
            similarity is used zero-shot.
        top: Maximum number of moments to return.
        picture: Output path (PNG, JPEG, SVG or PDF) of a plot of the frame scores, with
            thumbnails of the moments.
        fps: Frames sampled per second. Defaults to the trained model's rate, or 1.
        extractor: The name of an installed extractor, or an `Extractor` instance.
        cache: The feature cache directory. Defaults to `$XDG_CACHE_HOME/selftrain`, or
            `~/.cache/selftrain`.
        device: The PyTorch device. None selects a GPU if one is available.
        quiet: Suppress progress output.

    Returns:
        Moments in rank order, with `start` and `end` in seconds. If their `presence` is below 0.5,
            it also warns that the sentence is probably absent.

    Raises:
        InputError: An argument is invalid, the video cannot be decoded, or the extractor does not
            match the model's training features.
        PluginError: The extractor violates the `Extractor` protocol.
    """
    video_path = Path(video)
    require_file(video_path)
    _reject_feature_file(video_path)
    if not sentence.strip():
        raise InputError("sentence is empty. Pass a description of the moment to find.")
    if top < 1:
        raise InputError(f"top (--top) must be at least 1, got {top}.")
    if picture is not None:
        get_image_format(Path(picture))

    if model is not None and not isinstance(model, Grounder):
        _reject_feature_file(Path(model))
        if contains_model(Path(model)):
            model = Grounder.load(model, device=device)
    if isinstance(model, Grounder):
        frame_extractor, extractor_record = _choose_model_extractor(model, extractor, fps, device)
    else:
        sampling_fps = DEFAULT_FPS if fps is None else fps
        frame_extractor, extractor_record = resolve_extractor(
            extractor or DEFAULT_EXTRACTOR, model, sampling_fps, device
        )
        if frame_extractor.text_encoder is None:
            raise InputError(
                f"The extractor model {frame_extractor.model!r} has no text encoder, which "
                "zero-shot prediction requires. Train a model on its features and pass it as "
                "--model."
            )

    encoded_video = load_cached_features(
        video_path, frame_extractor, extractor_record, cache, quiet
    )
    if not isinstance(model, Grounder):
        feature_dim = encoded_video.features.shape[1]
        model = create_zero_shot_model(get_store_encoder(extractor_record), feature_dim, device)
    if depends_on_vocabulary(model) and (coverage_warning := model.coverage([sentence])):
        warnings.warn(coverage_warning, stacklevel=2)
    moments = model.predict(encoded_video.features, sentence, encoded_video.duration, top)
    if picture is not None:
        scores = compute_frame_scores(model, encoded_video.features, sentence)
        save_plot(Path(picture), video_path, sentence, scores, moments)
    return moments


def depends_on_vocabulary(model: Grounder) -> bool:
    """Return whether unknown words matter, as they do to a model without a text encoder."""
    return not HookDispatcher(model.backbone).get_text_encoder_name()


def _reject_feature_file(path: Path) -> None:
    if path.is_file() and (path.suffix.lower() in _FEATURE_SUFFIXES or h5py.is_hdf5(path)):
        raise InputError(
            f"{path} is a feature file, but `locate` expects a video file and a model. Pass those, "
            f"or run `selftrain predict MODEL --features {path} --annotations FILE --out FILE`."
        )


def _choose_model_extractor(
    model: Grounder, extractor: Extractor | str | None, fps: float | None, device: str | None
) -> tuple[Extractor, dict[str, Any]]:
    """Return the extractor of the model's training features, or of its encoder if it has none."""
    provenance = model.preparation.provenance
    stored_record, encoder = provenance.extractor, provenance.encoder
    if stored_record is None and encoder is not None and "data" not in model.record:
        encoder_name = encoder.repository
        extractor = extractor or DEFAULT_EXTRACTOR
    elif stored_record is not None:
        encoder_name = stored_record["model"]
        extractor = extractor or str(stored_record["extractor"])
        if extractor == stored_record["extractor"] and extractor not in list_extension_names(
            "extractor"
        ):
            raise InputError(
                f"The model requires extractor={extractor!r}, which is not installed. Install its "
                "package, or pass an instance: locate(..., extractor=)."
            )
    else:
        raise InputError(
            "The model was not trained on a store from `selftrain extract`, so its extractor is "
            "unknown. Use `selftrain predict` with features from the encoder used in training."
        )
    if encoder is not None and encoder.revision and encoder_name == encoder.repository:
        encoder_name = f"{encoder_name}@{encoder.revision}"
    if fps is None:
        fps = DEFAULT_FPS if stored_record is None else stored_record["fps"]
    model_name = encoder_name if isinstance(extractor, str) else None
    extractor_instance, extractor_record = resolve_extractor(
        extractor, model_name, fps, device, stored_record
    )
    provenance.check_extractor(extractor_record, "The video")
    return extractor_instance, extractor_record
