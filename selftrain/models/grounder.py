"""A trained model and its inference methods."""

import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from selftrain.core.backbone import Proposals
from selftrain.core.batch import Batch
from selftrain.core.hooks import HookDispatcher
from selftrain.core.presets import DEFAULT_PRESET, PresetBackbone
from selftrain.data.adapters import convert_to_grounding_dataset
from selftrain.data.batching import stream_batches
from selftrain.data.custom_encoder import is_custom_encoder
from selftrain.data.dataset import GroundingDataset
from selftrain.data.preprocessing import Preparation
from selftrain.data.provenance import Provenance, inspect_dataset_features
from selftrain.data.stream_order import StreamRecord
from selftrain.data.streaming import is_stream, iter_chunks, load_dataset_or_stream
from selftrain.data.tokenization import Vocabulary
from selftrain.errors import InputError, PluginError, SelftrainError
from selftrain.io.features import convert_to_frames
from selftrain.io.features.unpadding import remove_padding_at_rate
from selftrain.io.predictions import Moment, Prediction
from selftrain.io.text_files import disable_gc
from selftrain.metrics.baselines import add_baselines
from selftrain.metrics.scoring import Convention, Metric, Scores, get_labeled_rows, score
from selftrain.models import limitations
from selftrain.models.input_batches import (
    create_samples,
    create_synthetic_batch,
    iter_dataset_batches,
)
from selftrain.models.moments import (
    MomentArray,
    are_proposals_finite,
    create_moments,
    iter_ordered_proposals,
    select_moments,
)
from selftrain.models.serialization import load_model, save_model
from selftrain.utils.devices import choose_device, disable_tf32
from selftrain.utils.filesystem import PathLike
from selftrain.utils.pretrained import PretrainedModel
from selftrain.utils.rng import fork_seeded_rng

_SENTENCE_BATCH_SIZE = 128
_PREPARATION_ATTRIBUTE = "selftrain_preparation"


def get_trained_preparation(backbone: nn.Module) -> Preparation | None:
    """Return the `Preparation` of a `Grounder`'s trained `backbone`; None for any other module."""
    return getattr(backbone, _PREPARATION_ATTRIBUTE, None)


def set_trained_preparation(backbone: nn.Module, preparation: Preparation) -> None:
    """Mark `backbone` as built and trained with `preparation`."""
    setattr(backbone, _PREPARATION_ATTRIBUTE, preparation)


def get_backbone(source: Any) -> Any:
    """Return the `backbone` of a `Grounder`, and any other `source` unchanged."""
    return source.backbone if isinstance(source, Grounder) else source


class Grounder:
    """A trained model that predicts the moments that sentences describe.

    Obtain one from `SelfTrainer.fit`, `load` or `untrained`. Prediction is one float32 pass in eval
    mode, and each row's result is independent of its batch. Several threads may predict with one
    model.

    Attributes:
        backbone: The trained `nn.Module`.
        preparation: Its preprocessing: vocabulary, feature normalization and provenance.
        record: The training run's settings and results, as JSON values.
    """

    def __init__(
        self, backbone: nn.Module, preparation: Preparation, record: Mapping[str, Any] | None = None
    ) -> None:
        self.backbone, self.record = backbone, dict(record or {})
        provenance = preparation.provenance
        if self.record.get("seconds") != 0 and not self.record.get("learned_nothing"):
            provenance = attrs.evolve(provenance, is_untrained=False)
        if provenance != preparation.provenance or preparation.column_permutation is not None:
            # The permutation applied only to the training run's features.
            preparation = attrs.evolve(preparation, provenance=provenance, column_permutation=None)
        self.preparation = preparation
        self._model = HookDispatcher(backbone.eval())
        set_trained_preparation(backbone, preparation)

    def __reduce__(self) -> tuple[Any, ...]:
        return Grounder, (self.backbone, self.preparation, self.record)

    @classmethod
    def untrained(
        cls,
        backbone: nn.Module,
        widths: Sequence[int],
        text_encoder: Any = None,
    ) -> Grounder:
        """Build a model without training, for zero-shot prediction with a pretrained encoder.

        Args:
            backbone: A backbone instance, which is built in place.
            widths: The feature dimension of each stream.
            text_encoder: A Hugging Face model that shares the features' embedding space: a name, a
                `SentenceTransformer` or a callable. The backbone's `text_encoder` takes precedence.

        Returns:
            A model with an empty vocabulary. Without a text encoder, prediction warns that its
                results are random.
        """
        model = HookDispatcher(backbone)
        model.schedule(DEFAULT_PRESET)
        encoder = model.get_text_encoder_name() or text_encoder or None
        custom_encoder, encoder = (encoder, None) if is_custom_encoder(encoder) else (None, encoder)
        if encoder is not None and not isinstance(encoder, PretrainedModel):
            encoder = PretrainedModel.from_name(encoder)
        widths = tuple(map(operator.index, widths))
        provenance = Provenance(
            tuple(map(StreamRecord, widths)), encoder, is_untrained=model.implements("build")
        )
        preparation = Preparation(model.inputs(), widths, Vocabulary(()), provenance=provenance)
        if custom_encoder is not None:
            preparation = preparation.add_zero_shot_encoder(custom_encoder)
        with fork_seeded_rng("untrained"):
            model.hook.build(spec=preparation.create_data_spec())
        model.hook.export()
        return cls(backbone, preparation, {"text_encoder": encoder and encoder.name, "seconds": 0})

    @classmethod
    def load(
        cls,
        path: PathLike,
        backbone: Any = None,
        device: str | torch.device | None = None,
        *,
        text_encoder: Any = None,
        warm_up: bool = True,
    ) -> Grounder:
        """Load a saved model. The files cannot execute code.

        Args:
            path: A saved model's directory, a run's output directory or a checkpoint file.
            backbone: A class, an instance or "module:Class", if it is not an installed plugin.
            device: The device for inference. By default a GPU if available, otherwise the CPU.
            text_encoder: The new location of the model's text encoder, if it has moved. For a model
                trained with text features or a callable, an object that computes them.
            warm_up: Predict one synthetic row, which loads the text encoder and the tokenizer.
                With False, the first prediction does, and the model opens without its encoder.

        Returns:
            The model, in eval mode on `device`.

        Raises:
            InputError: The files are missing, corrupted, of a newer format or incompatible with
                `backbone` or `text_encoder`, or the encoder or `device` is unavailable.
            PluginError: The model's backbone is neither installed nor passed as `backbone`.
        """
        module, preparation, record = load_model(Path(path), backbone, text_encoder)
        model = cls(module.to(choose_device(device)), preparation, record)
        if warm_up:
            model._warm_up()
        return model

    def _warm_up(self) -> None:
        """Run everything that the first prediction would load or initialize."""
        batch = create_synthetic_batch(self.preparation)
        try:
            with fork_seeded_rng("warm-up", device=self.device):
                self._run_backbone(batch)
        except Exception as error:  # a backbone may need real input, such as `Batch.extras`
            if self._uses_encoder and isinstance(error, SelftrainError | OSError | ImportError):
                raise

    def save(self, path: PathLike, *, include_encoder: bool = False) -> None:
        """Write model.json and weights.safetensors atomically, replacing a saved model.

        Args:
            path: The model's directory. It is created if necessary.
            include_encoder: Also copy the pretrained text encoder, if there is one, so that the
                directory predicts offline on any machine. A model that was loaded from such a
                directory always includes it.

        Raises:
            InputError: `path` is not writable, or another program's files have these names, or
                the encoder to include is unavailable.
            PluginError: The backbone's state is not all tensors, or its arguments are not JSON.
        """
        # `locate` needs the encoder of extracted features, even if the backbone does not.
        needs_encoder = self._uses_encoder or self.preparation.provenance.extractor is not None
        save_model(
            Path(path),
            self.backbone,
            self.preparation,
            self.record,
            include_encoder and (needs_encoder or self.preparation.custom_encoder is not None),
        )

    @property
    def device(self) -> torch.device:
        """The device of the backbone's parameters."""
        return next(
            (parameter.device for parameter in self.backbone.parameters()), torch.device("cpu")
        )

    def to(self, device: str | torch.device) -> Grounder:
        """Move the model to `device` in place, and return it. No other thread may be predicting.

        Raises:
            InputError: `device` is unavailable.
        """
        self.backbone.to(choose_device(device))
        return self

    def predict(
        self,
        frames: Any,
        sentence: str,
        duration: float,
        top: int = 5,
        *,
        text_features: Any = None,
    ) -> list[Moment]:
        """Predict the moments of one sentence in one video.

        Args:
            frames: (T, D) array or tensor of raw features, evenly spaced over the video.
            sentence: The query.
            duration: The video's length in seconds.
            top: The maximum number of moments, at least 1.
            text_features: The sentence's (D,) or (L, D) array, for a model trained with them.

        Returns:
            Moments in seconds, best first. If their `presence` is below 0.5, it also warns.

        Raises:
            InputError: An argument is invalid, or D differs from the training features'.
            PluginError: The backbone returns a span or score that is not finite.
        """
        features = None if text_features is None else [text_features]
        return self.predict_many(frames, [sentence], duration, top, text_features=features)[0]

    def predict_many(
        self,
        frames: Any,
        sentences: Sequence[str],
        duration: float,
        top: int = 5,
        *,
        ordered: bool = False,
        text_features: Any = None,
    ) -> list[list[Moment]]:
        """Predict the moments of several sentences in one video, which is preprocessed once.

        With `ordered`, the sentences occur in the order given, and are decoded jointly.
        `text_features` has one array per sentence. The other arguments and the exceptions are
        those of `predict`.

        Returns:
            For each of `sentences`, up to `top` moments in seconds, best first.
        """
        if not 0 < duration < math.inf:
            raise InputError(
                "duration must be the video's length in seconds, positive and finite, not "
                f"{duration}."
            )
        provenance = self.preparation.provenance
        raw_frames = remove_padding_at_rate(
            convert_to_frames(frames, "the video"),
            duration,
            provenance.rows_per_second,
            fill_only=provenance.extractor is not None,  # it repeats a row for a static scene
        )
        samples = create_samples(self.preparation, raw_frames, sentences)
        self._warn_of_unreliable_weights()
        limitations.warn_of_downsampling(self.preparation.inputs, [(len(raw_frames), duration)])
        features = self.preparation.parse_text_features(text_features, len(samples))
        self._model.prefetch_sentences(sentences)
        batches = (
            self.preparation.add_text_features_by_row(batch, features)
            for batch in stream_batches(
                self.preparation,
                samples,
                _SENTENCE_BATCH_SIZE,
                self.device,
                expand_frames=self._accepts_expanded_frames,
            )
        )
        moment_arrays = self._predict_rows(batches, top, ordered).values()
        with disable_gc():
            moments_by_sentence = [
                create_moments(moments, float(duration)) for moments in moment_arrays
            ]
        for sentence, moments in zip(sentences, moments_by_sentence, strict=True):
            limitations.warn_of_low_presence(sentence, moments[0].presence)
        return moments_by_sentence

    def predict_dataset(
        self,
        data: Any,
        batch_size: int = 64,
        top: int = 10,
        progress_callback: Callable[[int], object] | None = None,
        *,
        ordered: bool = False,
    ) -> list[Prediction]:
        """Predict the moments of every row of a dataset.

        Args:
            data: A `GroundingDataset`, a custom dataset, a DataLoader or an iterator of items,
                with video durations.
            batch_size: The maximum number of rows per forward pass.
            top: The maximum number of moments per row.
            progress_callback: Called with the row count of each completed batch.
            ordered: Each video's sentences occur in the order of their rows, so they are decoded
                jointly. It tolerates some rows that are out of order.

        Returns:
            One prediction per row, in the dataset's order, with moments in seconds.

        Raises:
            InputError: A duration is missing, the features are invalid or incompatible with the
                model, or `batch_size` or `top` is below 1.
            PluginError: The backbone returns a span or score that is not finite.
        """
        predictions = self.iter_predictions(
            data, batch_size, top, progress_callback, ordered=ordered
        )
        with contextlib.nullcontext() if is_stream(data) else disable_gc():
            return list(predictions)

    def iter_predictions(
        self,
        data: Any,
        batch_size: int = 64,
        top: int = 10,
        progress_callback: Callable[[int], object] | None = None,
        *,
        ordered: bool = False,
    ) -> Iterator[Prediction]:
        """Run `predict_dataset` with less memory: the `Prediction` objects are created lazily.

        An `IterableDataset` or an iterator of items is read as the result is consumed,
        `batch_size` items at a time. For other data, inference completes before this returns. The
        arguments and exceptions are the same.
        """
        if is_stream(data):
            return itertools.chain.from_iterable(
                self.iter_predictions(chunk, batch_size, top, progress_callback, ordered=ordered)
                for chunk in iter_chunks(data, batch_size, group_by_video=ordered)
            )
        dataset = convert_to_grounding_dataset(data)
        durations = dataset.durations().tolist()
        moment_arrays = self._predict_rows(
            self._iter_batches(dataset, batch_size, expand_frames=self._accepts_expanded_frames),
            top,
            ordered,
            progress_callback,
        )
        moments = (
            create_moments(moment_arrays.pop(index), seconds)
            for index, seconds in enumerate(durations)
        )
        return (
            Prediction(row.qid, row.video, row.sentence, row_moments)
            for row, row_moments in zip(dataset.annotations.rows, moments, strict=True)
        )

    def evaluate(
        self, data: Any, convention: Convention | None = None, *, ordered: bool = False
    ) -> Scores:
        """Predict every row of a labeled dataset and score the predictions.

        Args:
            data: A dataset or DataLoader with timestamps and durations.
            convention: The scoring convention, by default `Convention()`.
            ordered: As in `predict_dataset`.

        Returns:
            The metrics in percent, with blind `baselines`. Their `notes` report an mIoU below a
                baseline's, and videos seen in training or validation.

        Raises:
            InputError: The rows have no labels, or `predict_dataset` rejects them.
        """
        dataset = load_dataset_or_stream(data)
        get_labeled_rows(dataset)  # report missing labels before predicting
        predictions = self.iter_predictions(dataset, ordered=ordered)
        return self.score_predictions(predictions, dataset, convention, ordered=ordered)

    def score_predictions(
        self,
        predictions: Iterable[Prediction],
        dataset: GroundingDataset,
        convention: Convention | None = None,
        metrics: Iterable[str | Metric] = (),
        *,
        ordered: bool = False,
    ) -> Scores:
        """Finish `evaluate` for this model's `predictions`, with the extra `metrics` of `score`."""
        labeled_rows = get_labeled_rows(dataset)
        scores = score(predictions, labeled_rows, convention or Convention(), metrics)
        warning_messages = self.preparation.provenance.describe_overlap(dataset)
        scores = attrs.evolve(scores, notes=(*scores.notes, *warning_messages))
        return add_baselines(scores, labeled_rows, ordered=ordered)

    def coverage(self, sentences: Iterable[str]) -> str | None:
        """Summarize the unknown and truncated words of `sentences`; None if there are none."""
        return self.preparation.describe_word_coverage(sentences)

    def batch(self, frames: Any, sentences: Sequence[str], *, text_features: Any = None) -> Batch:
        """Preprocess one video and its sentences, for calling `backbone` directly.

        Args:
            frames: (T, D) array or tensor of raw features.
            sentences: B queries.
            text_features: B arrays, for a model trained with them.

        Returns:
            A batch of B rows on `device`.

        Raises:
            InputError: `frames` is invalid or incompatible, or `sentences` is not a list of str.
        """
        samples = create_samples(
            self.preparation, convert_to_frames(frames, "the video"), sentences
        )
        rows, videos, preprocessed_frames, text = zip(*samples, strict=True)
        batch = self.preparation.collate_batch(preprocessed_frames, text, rows, videos)
        features = self.preparation.parse_text_features(text_features, len(samples))
        return self.preparation.add_text_features(batch, features).to(self.device)

    def find_columns(self, dataset: GroundingDataset) -> NDArray[np.int64]:
        """Return the (D,) indices that reorder `dataset`'s feature columns to the training order.

        Raises:
            InputError: The features are incompatible with the training features.
        """
        columns = self.preparation.provenance.match_feature_streams(
            inspect_dataset_features(dataset)
        )
        return np.arange(sum(self.preparation.widths)) if columns is None else columns

    def iter_batches(self, dataset: GroundingDataset, batch_size: int = 64) -> Iterator[Batch]:
        """Preprocess a dataset lazily, for calling `backbone` directly.

        Args:
            dataset: The rows. `Batch.rows` indexes them.
            batch_size: The maximum number of rows per batch.

        Returns:
            An iterator of batches on `device`, with the rows grouped by video.

        Raises:
            InputError: `batch_size` is below 1, or the features are invalid or incompatible.
        """
        return self._iter_batches(dataset, batch_size, expand_frames=False)

    def _iter_batches(
        self, dataset: GroundingDataset, batch_size: int, *, expand_frames: bool
    ) -> Iterator[Batch]:
        batches = iter_dataset_batches(
            self.preparation, dataset, batch_size, self.device, expand_frames=expand_frames
        )
        self._model.prefetch_sentences([row.sentence for row in dataset.annotations.rows])
        self._warn_of_unreliable_weights()
        return batches

    @property
    def _accepts_expanded_frames(self) -> bool:
        # It is not inherited: a subclass may call `view` on the frames, or write to them.
        return bool(vars(type(self.backbone)).get("accepts_expanded_frames"))

    @property
    def _uses_encoder(self) -> bool:
        # A backbone that does not declare its settings may use the encoder undeclared.
        return self.preparation.provenance.encoder is not None and bool(
            self._model.get_text_encoder_name() or not isinstance(self.backbone, PresetBackbone)
        )

    def _warn_of_unreliable_weights(self) -> None:
        provenance = self.preparation.provenance
        text_record = provenance.text_features
        is_zero_shot = self._uses_encoder or (
            text_record and text_record.is_required and text_record.offset is not None
        )
        is_random = provenance.is_untrained and not is_zero_shot
        limitations.warn_of_unreliable_weights(self.record, is_random)

    @torch.no_grad()
    def predict_batch(self, batch: Batch, top: int) -> list[MomentArray]:
        """Return each row's `top` moments as an (N, 5) array, with times as video fractions."""
        return self._select_moments(self._compute_proposals(batch), top)

    @torch.no_grad()
    def _predict_rows(
        self,
        batches: Iterable[Batch],
        top: int,
        ordered: bool = False,
        progress_callback: Callable[[int], object] | None = None,
    ) -> dict[int, MomentArray]:
        """Return the moments by `Batch.rows`, in the order of `batches`."""
        moments_by_row: dict[int, MomentArray] = {}
        outputs = ((batch, self._compute_proposals(batch)) for batch in batches)
        row_groups = (
            iter_ordered_proposals(outputs)
            if ordered
            else ((batch.rows.tolist(), proposals) for batch, proposals in outputs)
        )
        for rows, proposals in row_groups:
            moments_by_row.update(zip(rows, self._select_moments(proposals, top), strict=True))
            if progress_callback is not None:
                progress_callback(len(rows))
        return moments_by_row

    @torch.no_grad()
    def _run_backbone(self, batch: Batch) -> Proposals:
        self.backbone.eval()
        with torch.autocast(self.device.type, enabled=False), disable_tf32():
            proposals = self._model.proposals(batch.to(self.device))
            _ = proposals.presence  # a backbone may compute it on first access
        return proposals

    def _select_moments(self, proposals: Proposals, top: int) -> list[MomentArray]:
        finetuning = self.preparation.provenance.finetuning
        calibrate = finetuning.calibrate_confidence if finetuning else None
        return select_moments(proposals, top, calibrate)

    def _compute_proposals(self, batch: Batch) -> Proposals:
        proposals = self.compute_backbone_proposals(batch)
        if (finetuning := self.preparation.provenance.finetuning) is None:
            return proposals
        with torch.autocast(self.device.type, enabled=False):
            return finetuning.refine_proposals(batch, proposals)

    def compute_backbone_proposals(self, batch: Batch) -> Proposals:
        """Run the backbone in eval mode, without the head that fine-tuning may have added.

        Raises:
            PluginError: The backbone returns a span or score that is not finite.
        """
        proposals = self._run_backbone(batch)
        if not are_proposals_finite(proposals):
            raise PluginError(
                f"{type(self.backbone).__name__} returned a span or score that is not finite. "
                "Check that the features have the same scale as the training features."
            )
        return proposals
