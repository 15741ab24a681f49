"""Checks that predictions depend on a video's content and not on its sampling rate."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from selftrain.core.hooks import HookDispatcher
from selftrain.core.spans import span_iou
from selftrain.data.adapters import convert_to_grounding_dataset
from selftrain.data.dataset import GroundingDataset
from selftrain.data.synthetic import create_demo_data
from selftrain.errors import PluginError
from selftrain.io.text_features import TextFeature
from selftrain.models.grounder import Grounder
from selftrain.testing.fixture import (
    SHORT_RUN_EPOCH_COUNT,
    BackboneFixture,
    CheckNotApplicable,
    predict_proposals,
)

_UPSAMPLING_FACTOR = 4
_MAX_ROWS = 64
_MIN_MEAN_IOU = 0.7
_DEMO_NOISE_STD = 1.0  # on clean features, even a decoder that counts rows finds the same span
_UPSAMPLERS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "repeated": lambda frames: frames.repeat_interleave(_UPSAMPLING_FACTOR, dim=0),
    "interpolated": lambda frames: (
        functional.interpolate(frames.T[None], scale_factor=_UPSAMPLING_FACTOR, mode="linear")[0].T
    ),
}


def check_feature_rate(fixture: BackboneFixture) -> None:
    """Compare the best spans before and after upsampling the feature rows."""
    if fixture.create_batch().extras:
        raise CheckNotApplicable("the dataset's extras cannot be resampled with the frames.")
    model = fixture.train_model(min(SHORT_RUN_EPOCH_COUNT, fixture.built_model.schedule.epochs))
    dataset = (
        convert_to_grounding_dataset(fixture.data)
        if fixture.has_custom_data
        else create_demo_data()[1]
    )
    pairs = _create_frame_sentence_pairs(dataset, 0 if fixture.has_custom_data else _DEMO_NOISE_STD)
    text_features = dataset.get_text_features()
    expected = _predict_spans(model, pairs, text_features)
    for name, upsample in _UPSAMPLERS.items():
        actual = _predict_spans(
            model, [(upsample(frames), sentence) for frames, sentence in pairs], text_features
        )
        if (mean_iou := float(span_iou(actual, expected).mean())) < _MIN_MEAN_IOU:
            raise PluginError(
                f"With feature rows {name} {_UPSAMPLING_FACTOR} times, the best spans have a mean "
                f"IoU of {mean_iou:.2f} with the original ones; expected at least "
                f"{_MIN_MEAN_IOU}. Return Inputs(frames=N) from inputs(), or express windows and "
                "thresholds as fractions of the video. To accept one rate only, pass "
                'skip=["feature rate"].'
            )


def _create_frame_sentence_pairs(
    dataset: GroundingDataset, noise_std: float
) -> list[tuple[Tensor, str]]:
    raw_pairs = [
        (dataset.frames(row.video), row.sentence) for row in dataset.annotations.rows[:_MAX_ROWS]
    ]
    return [
        (torch.from_numpy(frames) + noise_std * torch.randn(frames.shape), sentence)
        for frames, sentence in raw_pairs
    ]


def _predict_spans(
    model: Grounder, pairs: list[tuple[Tensor, str]], text_features: list[TextFeature] | None
) -> Tensor:
    """Return the (N, 2) best spans as fractions of their videos."""
    dispatcher = HookDispatcher(model.backbone)
    batches = (
        model.batch(frames, [sentence], text_features=text_features and [text_features[index]])
        for index, (frames, sentence) in enumerate(pairs)
    )
    return torch.cat([predict_proposals(dispatcher, batch).best() for batch in batches])
