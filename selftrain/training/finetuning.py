"""Fine-tuning on labeled rows: the only path from a timestamp to a loss."""

import copy
import math
import random
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from selftrain.core.span_head import (
    MAX_OCTAVE_COUNT,
    FinetuningState,
    SpanHead,
    compute_span_features,
    decode_logits,
)
from selftrain.core.spans import span_iou
from selftrain.data.dataset import GroundingDataset
from selftrain.data.provenance import FINETUNING_SPLIT
from selftrain.data.streaming import load_dataset_or_stream
from selftrain.errors import InputError
from selftrain.io.text_files import pluralize_count
from selftrain.metrics.statistics import compute_bootstrap_intervals
from selftrain.models.grounder import Grounder
from selftrain.models.moments import select_moments
from selftrain.training.head_fitting import LabeledSpans, fit_calibration, fit_span_head
from selftrain.training.labels import (
    count_reviewed_rows,
    require_min_video_count,
    select_labeled_rows,
)
from selftrain.utils.console import print_stderr

_FOLD_COUNT = 10
_MIN_OCTAVE_COUNT = 3


def finetune_model(model: Grounder, data: Any, *, seed: int = 0, quiet: bool = False) -> Grounder:
    """Fit a span head and a confidence calibration to labeled rows, for any backbone.

    The head is cross-validated by video, and is discarded unless it scores a higher mIoU than
    `model`. The backbone's weights never change. See docs/finetuning.md.

    Args:
        model: A trained or zero-shot model. It is not modified.
        data: A dataset or DataLoader with durations. Rows without timestamps are skipped, with a
            warning. About 100 labeled rows suffice, and at least 5 videos are required.
        seed: The seed of the assignment of videos to folds.
        quiet: Do not print the scores to stderr.

    Returns:
        A copy that is marked as fine-tuned, and whose confidence is an expected IoU. Its
            `record["finetuning"]` has the scores in percent, with 95% confidence intervals.

    Raises:
        InputError: `model` is not a `Grounder`, the labels are invalid or too few, or the features
            are incompatible with the model.
        PluginError: The backbone returns a span or score that is not finite.
    """
    if not isinstance(model, Grounder):
        raise InputError(
            f"model must be a Grounder, not a {type(model).__name__}. Pass the result of "
            "SelfTrainer.fit or Grounder.load."
        )
    # The optimizer needs gradients, even if the caller has disabled them.
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        dataset, warning_messages = select_labeled_rows(load_dataset_or_stream(data))
        labeled_spans, moments, prefilled_spans = _predict_candidates_and_top_spans(model, dataset)
        windows = (prefilled_spans * torch.from_numpy(dataset.durations())[:, None]).tolist()
        row_count, review_warnings = count_reviewed_rows(dataset, windows)
        warning_messages += review_warnings
        dataset = require_min_video_count(dataset.select_rows(range(row_count)), warning_messages)
        labeled_spans = labeled_spans.select_rows(torch.arange(row_count))
        moments = moments[:row_count]

        videos = [row.video for row in dataset.annotations.rows]
        old_ious = _compute_label_ious(moments[:, None, :2], dataset, range(row_count))[:, 0]
        new_ious, new_expected_ious = _cross_validate(labeled_spans, _assign_folds(videos, seed))
        provenance = model.preparation.provenance
        head: SpanHead | None
        if is_improved := bool(new_ious.mean() > old_ious.mean()):
            head = fit_span_head(labeled_spans)
            calibration = fit_calibration(new_expected_ious, new_ious)
        else:
            head = provenance.finetuning.head if provenance.finetuning else None
            calibration = fit_calibration(moments[:, 2], old_ious)

    if shared_videos := provenance.find_shared_videos(FINETUNING_SPLIT, dataset):
        warning_messages.append(
            f"The model is already fine-tuned on {pluralize_count(len(shared_videos), 'video')} "
            "of these rows, which inflates its score before. Fine-tune the original model instead."
        )
    report = _create_report(old_ious, new_ious, videos) | {
        "improved": is_improved,
        "notes": warning_messages,
    }
    for message in warning_messages:
        warnings.warn(message, stacklevel=2)
    if not quiet:
        print_stderr(format_report(report))
    provenance = attrs.evolve(
        provenance.add_video_ids(FINETUNING_SPLIT, videos, dataset.features),
        finetuning=FinetuningState(head, calibration),
    )
    preparation = attrs.evolve(model.preparation, provenance=provenance)
    record = model.record | {"finetuning": report}
    return Grounder(copy.deepcopy(model.backbone), preparation, record)


@torch.no_grad()
def _predict_candidates_and_top_spans(
    model: Grounder, dataset: GroundingDataset
) -> tuple[LabeledSpans, Tensor, Tensor]:
    """Run the backbone once on each row.

    Returns:
        The candidates; the (N, 3) start, end and uncalibrated expected IoU of `model`; and the
        (N, 2) top spans without a span head, which `select-rows` prefills.
    """
    octave_count = _choose_octave_count(dataset)
    finetuning = model.preparation.provenance.finetuning or FinetuningState(None, (1, 0))
    outputs, max_frame_count = [], 0
    words: list[Sequence[str]] = []
    for batch in model.iter_batches(dataset, batch_size=16):
        proposals = model.compute_backbone_proposals(batch)
        with torch.autocast(model.device.type, enabled=False):
            spans, features = compute_span_features(batch, proposals, octave_count)
            moment_arrays = select_moments(finetuning.refine_proposals(batch, proposals), top=1)
            backbone_moment_arrays = select_moments(proposals, top=1)
        moments = torch.stack([torch.from_numpy(array[0, [0, 1, 3]]) for array in moment_arrays])
        top_spans = torch.stack(
            [torch.from_numpy(array[0, :2]) for array in backbone_moment_arrays]
        )
        ious = _compute_label_ious(spans.cpu(), dataset, batch.rows.tolist())
        outputs.append((batch.rows.cpu(), spans.cpu(), features.cpu(), ious, moments, top_spans))
        words += batch.words
        max_frame_count = max(max_frame_count, int(batch.frame_mask.sum(dim=1).max()))
    indices, spans, features, ious, moments, top_spans = map(torch.cat, zip(*outputs, strict=True))
    labeled_spans = LabeledSpans(spans, features, ious, words, octave_count, max_frame_count)
    order = indices.argsort()
    return labeled_spans.select_rows(order), moments[order], top_spans[order]


def _choose_octave_count(dataset: GroundingDataset) -> int:
    """Return the grid depth that reaches the width of all but the shortest 5% of the labels."""
    widths = sorted(
        max(end - start for start, end in row.windows or ()) / duration
        for row, duration in zip(dataset.annotations.rows, dataset.durations(), strict=True)
    )
    octave_count = math.ceil(-math.log2(widths[len(widths) // 20]))
    return min(max(octave_count, _MIN_OCTAVE_COUNT), MAX_OCTAVE_COUNT)


def _compute_label_ious(spans: Tensor, dataset: GroundingDataset, indices: Sequence[int]) -> Tensor:
    """Return the (B, C) IoU of (B, C, 2) `spans` with the best window of the rows at `indices`."""
    label_spans = (
        torch.tensor(dataset.annotations.rows[index].windows) / dataset.duration(index)
        for index in indices
    )
    pairs = zip(spans, label_spans, strict=True)
    return torch.stack(
        [span_iou(row_spans[:, None], windows).amax(dim=1) for row_spans, windows in pairs]
    )


def _assign_folds(videos: Sequence[str], seed: int) -> Tensor:
    """Return each row's (N,) fold index. All rows of a video are in one fold."""
    distinct_videos = sorted(set(videos))
    random.Random(seed).shuffle(distinct_videos)
    folds = {video: index % _FOLD_COUNT for index, video in enumerate(distinct_videos)}
    return torch.tensor([folds[video] for video in videos])


def _cross_validate(labeled_spans: LabeledSpans, folds: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (N,) actual and expected IoU of each row, under a head fitted to other folds."""
    ious, expected_ious = torch.empty(len(folds)), torch.empty(len(folds))
    for fold in folds.unique():
        head = fit_span_head(labeled_spans.select_rows((folds != fold).nonzero()[:, 0]))
        held_out_indices = (folds == fold).nonzero()[:, 0]
        held_out_spans = labeled_spans.select_rows(held_out_indices)
        logits = head.compute_logits(held_out_spans.features, held_out_spans.words)
        scores = decode_logits(held_out_spans.spans, logits, labeled_spans.octave_count).scores
        expected_ious[held_out_indices], best_indices = scores.max(dim=1)
        ious[held_out_indices] = held_out_spans.ious.gather(1, best_indices[:, None])[:, 0]
    return ious, expected_ious


def _create_report(old_ious: Tensor, new_ious: Tensor, videos: Sequence[str]) -> dict[str, Any]:
    iou_columns = (
        100 * torch.stack([old_ious, new_ious, new_ious - old_ious], dim=1).double().numpy()
    )
    intervals = compute_bootstrap_intervals(iou_columns, videos).tolist()
    named_statistics = zip(
        ("before", "after", "gain"), iou_columns.mean(axis=0).tolist(), intervals, strict=True
    )
    return {
        "rows": len(videos),
        "videos": len(set(videos)),
        **{name: {"mIoU": mean, "interval": interval} for name, mean, interval in named_statistics},
    }


def format_report(report: Mapping[str, Any]) -> str:
    """Return the text of a model's `record["finetuning"]`."""
    lines = [
        f"mIoU on {report['rows']:,} rows, cross-validated over {report['videos']:,} videos, "
        "with 95% confidence intervals:"
    ]
    for name in ("before", "after", "gain"):
        low, high = report[name]["interval"]
        lines.append(f"  {name:<6} {report[name]['mIoU']:5.1f}  [{low:.1f}, {high:.1f}]")
    selected_weights = (
        "the fine-tuned weights" if report["improved"] else "the old weights: there is no gain"
    )
    return "\n".join(
        [*lines, f"Keeping {selected_weights}. Confidence is calibrated as expected IoU."]
    )
