"""Selecting a run's text features, and recording which of them a backbone needs."""

import copy
import warnings
from typing import Any

import attrs
import torch
from torch import nn

from selftrain.core.batch import Batch
from selftrain.core.hooks import HookDispatcher
from selftrain.data.custom_encoder import CustomEncoder, is_custom_encoder
from selftrain.data.dataset import GroundingDataset
from selftrain.data.metadata import DatasetMetadata
from selftrain.data.preprocessing import Preparation
from selftrain.data.text_inputs import TextFeatureRecord, hash_text_features
from selftrain.data.text_space import TextSpace
from selftrain.errors import InputError
from selftrain.io.text_features import TextFeature, stack_sentence_vectors
from selftrain.models.input_batches import create_probe_batch
from selftrain.utils.rng import fork_seeded_rng


@attrs.frozen(eq=False)
class TrainingText:
    """The text features of the training rows, from the dataset or from `encoder`."""

    features: list[TextFeature]
    record: TextFeatureRecord
    digest: str
    encoder: CustomEncoder | None

    def add_to_preparation(self, preparation: Preparation, is_required: bool = True) -> Preparation:
        """Return the preparation of a new backbone, with the record and the encoder."""
        has_tokens = preparation.inputs.token_features
        token_dim = self.features[0].read_token_features().shape[1] if has_tokens else None
        record = attrs.evolve(self.record, token_dim=token_dim, is_required=is_required)
        provenance = attrs.evolve(preparation.provenance, text_features=record)
        return attrs.evolve(preparation, provenance=provenance, custom_encoder=self.encoder)

    def require_features(self, labeled_metadata: DatasetMetadata) -> None:
        """Raise if validation or test rows lack text features and no encoder computes them."""
        if self.encoder is None and labeled_metadata.text_features is None:
            raise InputError(
                "The training rows have text features, but the validation or test rows have none. "
                "Pass text_features to every GroundingDataset."
            )

    def validate_labeled_rows(
        self, training_metadata: DatasetMetadata, labeled_metadata: DatasetMetadata
    ) -> None:
        """Raise if validation or test rows have text features unlike the training rows'."""
        if self.encoder is not None or labeled_metadata.text_features is None:
            return
        stack_sentence_vectors(labeled_metadata.text_features, self.record.pooling, self.record.dim)
        # Rows without a qid are numbered from 0 in each file, so one store would serve both.
        feature_pairs = list(zip(self.features, labeled_metadata.text_features, strict=False))
        sentence_pairs = zip(training_metadata.sentences, labeled_metadata.sentences, strict=False)
        if (
            len(feature_pairs) > 1
            and all(first.name == second.name for first, second in feature_pairs)
            and all(
                (first.read_sentence_vector() == second.read_sentence_vector()).all()
                for first, second in feature_pairs
            )
            and any(first != second for first, second in sentence_pairs)
        ):
            raise InputError(
                "The training rows and the validation or test rows use the same qids for "
                "different sentences, so they read the same text features. Add a qid field that "
                "is unique across the files, or pass separate text_features."
            )


def discard_text_features(metadata: DatasetMetadata, dataset: object) -> DatasetMetadata:
    """Let a `text_encoder` take precedence over a field of the rows, but not over an argument."""
    if metadata.text_features is not None:
        message = "The dataset has text features, and the run also has a text_encoder."
        if isinstance(dataset, GroundingDataset) and dataset.text_features is not None:
            raise InputError(f"{message} Omit text_features (--text-features) or the encoder.")
        warnings.warn(f"{message} The dataset's are ignored.", stacklevel=1)
    return attrs.evolve(metadata, text_features=None)


def load_training_text(
    metadata: DatasetMetadata,
    text_encoder: Any,
    trained_preparation: Preparation | None,
    text_space: TextSpace = "auto",
) -> TrainingText | None:
    """Return the text features of a run, or None if it has none.

    Args:
        text_encoder: The run's option.
        trained_preparation: The preparation of the model that training continues from.
        text_space: The argument of `TextFeatureRecord.fit`.
    """
    features, encoder = metadata.text_features, None
    trained_record = (
        None if trained_preparation is None else trained_preparation.provenance.text_features
    )
    if is_custom_encoder(text_encoder):
        encoder = CustomEncoder.from_object(text_encoder)
        if trained_record is not None and trained_record.is_required:
            encoder.verify_record(trained_record)
    elif features is None and trained_preparation is not None and not text_encoder:
        encoder = trained_preparation.custom_encoder
    if encoder is not None:
        features = encoder.encode(metadata.sentences)
    if features is None:
        return None
    digest = hash_text_features(features)
    record = TextFeatureRecord.fit(
        features,
        metadata.videos,
        metadata.video_means,
        metadata.feature_dims,
        metadata.video_segments,
        text_space,
    )
    record = record.add_probe(metadata.sentences[0], features[0])
    if encoder is not None:
        record = encoder.add_to_record(record)
    return TrainingText(features, record, digest, encoder)


@torch.no_grad()
def reads_text_features(backbone: nn.Module, preparation: Preparation, text: TrainingText) -> bool:
    """Return whether prediction reads the batch's text features. True if the probe raises."""
    accessed_attributes = set()

    class ProbeBatch(Batch):
        def __getattribute__(self, name: str) -> Any:
            accessed_attributes.add(name)
            return super().__getattribute__(name)

    batch = create_probe_batch(preparation, text.record.probe_sentence)
    try:
        with fork_seeded_rng("text features"):
            model = HookDispatcher(copy.deepcopy(backbone).cpu().eval())
            model.proposals(ProbeBatch(**attrs.asdict(batch, recurse=False)))
    except Exception:  # the missing text features may be the cause
        return True
    return not accessed_attributes.isdisjoint(("text_features", "token_features", "token_mask"))
