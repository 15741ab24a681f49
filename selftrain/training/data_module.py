"""Loading the training data, and building a backbone for it."""

import functools
import hashlib
import weakref
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.utils.data import DataLoader

from selftrain.core.backbone import PREPROCESSING_VERSION
from selftrain.core.hooks import HookDispatcher
from selftrain.core.presets import DEFAULT_PRESET, Schedule
from selftrain.data import batching
from selftrain.data.adapters import (
    CustomDatasetAdapter,
    convert_to_grounding_dataset,
    restore_padding,
    unwrap_dataset,
)
from selftrain.data.batching import Batcher, FrameCaches
from selftrain.data.dataset import GroundingDataset
from selftrain.data.metadata import DatasetMetadata, scan_dataset
from selftrain.data.preprocessing import Preparation, WordVectors
from selftrain.data.provenance import (
    Provenance,
    check_text_encoder,
    get_store_encoder,
    inspect_dataset_features,
    inspect_scanned_features,
)
from selftrain.data.sampler_rows import restrict_to_sampler_rows
from selftrain.data.samplers import EpochBatchSampler, get_custom_batch_sampler
from selftrain.data.text_space import TextSpace
from selftrain.data.workers import WorkerPool
from selftrain.errors import InputError, PluginError
from selftrain.io.text_files import pluralize_count
from selftrain.metrics.scoring import require_labels
from selftrain.models.grounder import get_trained_preparation
from selftrain.models.serialization import serialize_tensors
from selftrain.models.vocabulary_growth import resize_trained_modules
from selftrain.training.distributed import DistributedContext
from selftrain.training.text_features import (
    TrainingText,
    discard_text_features,
    load_training_text,
    reads_text_features,
)
from selftrain.utils.config import change_settings
from selftrain.utils.filesystem import PathLike
from selftrain.utils.pretrained import PretrainedModel, normalize_model_name
from selftrain.utils.rng import fork_seeded_rng

_MAX_AUXILIARY_BATCH_ELEMENT_COUNT = 2**26


@attrs.frozen(eq=False)
class TrainingData:
    """The validated data of a run, and the DataLoader's options."""

    metadata: DatasetMetadata
    validation: GroundingDataset | None
    validation_metadata: DatasetMetadata | None
    device: torch.device
    word_vector_path: PathLike | None
    encoder: PretrainedModel | None
    preprocessing_version: int
    workers: WorkerPool
    drop_last: bool
    custom_batch_sampler: Any
    warnings: list[str]
    fingerprint: dict[str, Any]
    frame_caches: FrameCaches = attrs.field(factory=weakref.WeakValueDictionary)
    training_text: TrainingText | None = None

    @property
    def has_frame_space_text(self) -> bool:
        """Whether sentences have frozen encodings in the embedding space of the frames."""
        return (
            self.encoder is not None
            if self.training_text is None
            else self.training_text.record.offset is not None
        )

    @property
    def text_encoder(self) -> str | None:
        return None if self.encoder is None else self.encoder.name

    @functools.cached_property
    def word_vectors(self) -> WordVectors | None:
        path = self.word_vector_path
        return None if path is None else WordVectors(path, self.metadata.sentences)


def load_training_data(
    loader: Any,
    validation: Any,
    device: torch.device,
    word_vectors: PathLike | None,
    text_encoder: Any,
    workers: int,
    *,
    cache_frames: bool = True,
    backbone: nn.Module | None = None,
    checkpoint_record: Mapping[str, Any] | None = None,
    is_ordered: bool = False,
    text_space: TextSpace = "auto",
) -> TrainingData:
    """Validate and scan the rows in one pass. With `cache_frames`, it also fills the frame cache.

    A trained `backbone` keeps its text encoder's version. So does a run that resumes from
    `checkpoint_record`, which also keeps its preprocessing version.
    """
    recorded_fingerprint = {} if checkpoint_record is None else checkpoint_record["data"]
    preprocessing_version = recorded_fingerprint.get("preprocessing_version", PREPROCESSING_VERSION)
    loader, warnings = restrict_to_sampler_rows(
        loader, checkpoint_record, use_dataset_order=is_ordered
    )
    is_loader = isinstance(loader, DataLoader)
    dataset = (
        unwrap_dataset(loader)
        if preprocessing_version > 1
        else restore_padding(unwrap_dataset(loader))
    )
    worker_count = loader.num_workers if is_loader else workers
    if isinstance(dataset, CustomDatasetAdapter):
        worker_pool = WorkerPool(dataset, loader, worker_count)
        metadata = attrs.evolve(worker_pool.run_task(_scan_custom_dataset), source=dataset)
    else:
        worker_pool = WorkerPool(dataset.features, loader, worker_count)
        metadata = scan_dataset(dataset, batching.CACHE_BYTES if cache_frames else 0)
        warnings += metadata.warnings
    if preprocessing_version == 1:
        metadata = attrs.evolve(metadata, text_features=None)
    elif text_encoder:
        metadata = discard_text_features(metadata, dataset)
    trained_preparation = None if backbone is None else get_trained_preparation(backbone)
    training_text = load_training_text(metadata, text_encoder, trained_preparation, text_space)
    validation_dataset = None if validation is None else convert_to_grounding_dataset(validation)
    fingerprint, validation_metadata = dict(metadata.fingerprint, validation=None), None
    if validation_dataset is not None:
        validation_metadata = scan_labeled_dataset(validation_dataset, metadata, training_text)
        if overlapping_videos := set(validation_metadata.video_ids).intersection(
            metadata.video_ids
        ):
            warnings.append(
                f"{len(overlapping_videos):,} validation videos are also in the training rows."
            )
        row_bytes = repr(validation_dataset.annotations.rows).encode(errors="replace")
        fingerprint["validation"] = hashlib.sha256(row_bytes).hexdigest()[:16]
    encoder = None
    if training_text is None:
        revision = recorded_fingerprint.get("encoder_revision")
        encoder = _select_encoder(text_encoder, metadata, trained_preparation, revision)
    else:
        fingerprint["text_features"] = training_text.digest
        if text_space != "auto":
            fingerprint["text_space"] = text_space
        warnings.append(training_text.record.describe())
    fingerprint["preprocessing_version"] = preprocessing_version
    if encoder is not None and preprocessing_version == 1:
        encoder = attrs.evolve(encoder, uses_modules=False)
    elif encoder is not None:
        fingerprint |= {"encoder_revision": encoder.revision, "encoder_digest": encoder.digest}
    return TrainingData(
        metadata=metadata,
        validation=validation_dataset,
        validation_metadata=validation_metadata,
        device=device,
        word_vector_path=word_vectors,
        encoder=encoder,
        preprocessing_version=preprocessing_version,
        workers=worker_pool,
        drop_last=is_loader and getattr(loader.batch_sampler, "drop_last", False),
        custom_batch_sampler=get_custom_batch_sampler(loader) if is_loader else None,
        warnings=warnings,
        fingerprint=fingerprint,
        training_text=training_text,
    )


def _select_encoder(
    name: PathLike | None,
    metadata: DatasetMetadata,
    preparation: Preparation | None,
    revision: str | None,
) -> PretrainedModel | None:
    """Return the named text encoder, or else the store's, at the version already in use."""
    store_encoder = get_store_encoder(metadata.extractor)
    trained_encoder = None if preparation is None else preparation.provenance.encoder
    encoder = store_encoder
    if name:
        name = normalize_model_name(name)
        matching_encoders = (
            candidate
            for candidate in (trained_encoder, store_encoder)
            if candidate and candidate.name == name
        )
        encoder = next(matching_encoders, None) or PretrainedModel.from_name(name)
    if encoder is None:
        return None
    if not (encoder.is_local or encoder.revision):  # release 0.1.0 recorded none
        cached_encoder = PretrainedModel.from_name(encoder.name, offline=True)
        encoder = attrs.evolve(encoder, revision=cached_encoder.revision)
    if revision and not encoder.is_local and encoder.revision != revision:
        pinned_encoder = PretrainedModel.from_name(f"{encoder.repository}@{revision}")
        encoder = attrs.evolve(pinned_encoder, name=encoder.name)
    if encoder is not store_encoder:
        check_text_encoder(encoder, metadata.extractor, inspect_scanned_features(metadata).name)
    return encoder


@fork_seeded_rng("survey")
def _scan_custom_dataset(source: CustomDatasetAdapter) -> DatasetMetadata:
    """Return the scan without its source, which a worker could not pickle after reading it."""
    return attrs.evolve(scan_dataset(source), source=CustomDatasetAdapter(()))


def scan_labeled_dataset(
    dataset: GroundingDataset, metadata: DatasetMetadata, training_text: TrainingText | None = None
) -> DatasetMetadata:
    """Scan labeled rows. Raise if a model trained on `metadata` cannot be scored on them."""
    labeled_metadata = scan_dataset(dataset)
    Provenance.from_metadata(metadata).match_feature_streams(inspect_dataset_features(dataset))
    if training_text is not None:
        training_text.validate_labeled_rows(metadata, labeled_metadata)
    require_labels(dataset.annotations)
    dataset.durations()
    return labeled_metadata


@attrs.frozen(eq=False)
class BuiltModel:
    """A built backbone, and everything that is constant while it is trained."""

    backbone: nn.Module
    schedule: Schedule
    seed: int
    data: TrainingData
    distributed: DistributedContext
    batcher: Batcher
    sampler: EpochBatchSampler
    warnings: list[str]
    word_vector_digest: str | None


def build_model(
    backbone: nn.Module,
    data: TrainingData,
    schedule_changes: Mapping[str, Any],
    seed: int,
    distributed: DistributedContext,
    suggested_preset: str = DEFAULT_PRESET,
) -> BuiltModel:
    """Build the backbone in place, and its input pipeline."""
    model, metadata = HookDispatcher(backbone), data.metadata
    schedule = change_settings(model.schedule(suggested_preset), schedule_changes)
    preparation, warnings = _prepare_backbone(model, data, seed)
    if coverage_message := preparation.describe_word_coverage(metadata.sentences):
        hint = " The settings vocabulary and min_word_count select the known words."
        warnings.append(coverage_message + hint * ("min_word_count" in model.arguments()))
    validation_sentences = data.validation_metadata.sentences if data.validation_metadata else ()
    model.prefetch_sentences(metadata.sentences + validation_sentences)
    backbone.to(data.device)
    distributed.broadcast_tensors([*backbone.parameters(), *backbone.buffers()])
    if not all(update.parameters for phase in model.phases() for update in phase.updates):
        raise PluginError(
            f"{type(backbone).__name__} has an update with no parameter to train. "
            "Create its layers in __init__ or in build(spec)."
        )
    inputs, vector_digest = preparation.inputs, None
    group_ids = metadata.videos if inputs.group_by_video else np.arange(len(metadata))
    frame_counts = (
        None if inputs.frames else metadata.lengths.clip(max=inputs.max_frames)[metadata.videos]
    )
    if (vectors := preparation.word_vectors) is not None:
        vector_digest = hashlib.sha256(serialize_tensors({"vectors": vectors})).hexdigest()[:16]
    batcher = Batcher(metadata, preparation, data.device, data.workers, data.frame_caches)
    sampler = EpochBatchSampler(
        group_ids, schedule.batch_size, data.drop_last, data.custom_batch_sampler, frame_counts
    )
    return BuiltModel(
        backbone, schedule, seed, data, distributed, batcher, sampler, warnings, vector_digest
    )


def build_auxiliary_model(
    backbone: nn.Module,
    parent: BuiltModel,
    schedule_changes: Mapping[str, Any],
    seed: int,
    row_mask: NDArray[np.bool_] | None = None,
) -> BuiltModel:
    """Build a backbone that trains on the rows of `parent` that the (N,) `row_mask` selects."""
    model = build_model(backbone, parent.data, schedule_changes, seed, parent.distributed)
    inputs, metadata = model.batcher.preparation.inputs, parent.data.metadata
    batch_size = model.sampler.batch_size
    # It keeps its own batch size, for the negatives, unless long videos need the parent's.
    if "batch_size" not in schedule_changes:
        frame_count = inputs.frames or min(int(metadata.lengths.max()), inputs.max_frames)
        max_batch_size = _MAX_AUXILIARY_BATCH_ELEMENT_COUNT // (
            frame_count * sum(metadata.feature_dims)
        )
        batch_size = min(batch_size, max(max_batch_size, parent.sampler.batch_size, 2))
    return attrs.evolve(model, sampler=model.sampler.change_batch_size(batch_size, row_mask))


def _prepare_backbone(
    model: HookDispatcher, data: TrainingData, seed: int
) -> tuple[Preparation, list[str]]:
    """Fit or extend the preparation, and build the backbone unless it is trained already."""
    metadata, trained_preparation = data.metadata, get_trained_preparation(model.backbone)
    warnings: list[str] = []
    preparation = trained_preparation or model.inputs()
    if isinstance(preparation, Preparation):
        preparation = preparation.align_streams(inspect_scanned_features(metadata))
        provenance = preparation.provenance.add_extractor(metadata.extractor)
        if data.preprocessing_version > 1:
            with fork_seeded_rng(seed, "vocabulary"):
                preparation, warnings = _grow_vocabulary(model.backbone, preparation, data)
    else:
        version = data.preprocessing_version
        preparation = Preparation.fit(preparation, metadata, data.word_vectors, version)
        provenance = preparation.provenance
    encoder = _select_backbone_encoder(model, data, trained_preparation)
    provenance = attrs.evolve(
        provenance.add_videos("training", metadata).add_videos(
            "validation", data.validation_metadata
        ),
        encoder=encoder,
        is_untrained=provenance.is_untrained if trained_preparation else model.implements("build"),
    )
    preparation = attrs.evolve(preparation, provenance=provenance)
    if trained_preparation is None:
        if data.training_text is not None:
            preparation = data.training_text.add_to_preparation(preparation)
        with fork_seeded_rng(seed, "build"):
            model.hook.build(spec=preparation.create_data_spec(metadata.sentences))
        if data.training_text is not None and not reads_text_features(
            model.backbone, preparation, data.training_text
        ):
            preparation = data.training_text.add_to_preparation(preparation, is_required=False)
    elif data.training_text is not None and data.training_text.encoder is not None:
        preparation = attrs.evolve(preparation, custom_encoder=data.training_text.encoder)
    if preparation.provenance.finetuning is not None:
        warnings.append(
            "The model is fine-tuned on timestamps, and the result keeps its span head. Fine-tune "
            "the result again to recalibrate its confidence."
        )
    text_record = preparation.provenance.text_features
    if data.training_text is not None and not (text_record and text_record.is_required):
        warnings.append(
            f"{type(model.backbone).__name__} does not use the text features. A teacher may."
        )
    return preparation, warnings


def _grow_vocabulary(
    backbone: nn.Module, preparation: Preparation, data: TrainingData
) -> tuple[Preparation, list[str]]:
    extended_preparation = preparation.add_words(data.metadata.sentences, data.word_vectors)
    added_count = len(extended_preparation.vocabulary) - len(preparation.vocabulary)
    if not added_count:
        return preparation, []
    if resize_trained_modules(backbone, preparation, extended_preparation):
        return extended_preparation, [
            f"Added {pluralize_count(added_count, 'new word')} to the model's vocabulary."
        ]
    return preparation, [
        f"The vocabulary cannot grow: {type(backbone).__name__} has no build(spec) that creates "
        "its word tables from spec.vocabulary_size."
    ]


def _select_backbone_encoder(
    model: HookDispatcher, data: TrainingData, trained_preparation: Preparation | None
) -> PretrainedModel | None:
    """Return the backbone's `text_encoder` argument if it has one, otherwise the run's."""
    encoder = data.encoder
    recorded_encoder = trained_preparation.provenance.encoder if trained_preparation else None
    if not (name := model.get_text_encoder_name()):
        return encoder or recorded_encoder
    if recorded_encoder is not None:
        if encoder is not None and not recorded_encoder.is_same_model(encoder):
            raise InputError(
                f"The model was trained with the text encoder {recorded_encoder.describe()}, and "
                f"cannot continue with {encoder.describe()}. Omit text_encoder, or train a new "
                "model."
            )
        return recorded_encoder
    if encoder is None or encoder.name != normalize_model_name(name):
        encoder = PretrainedModel.from_name(name)
        check_text_encoder(
            encoder, data.metadata.extractor, inspect_scanned_features(data.metadata).name
        )
    return encoder
