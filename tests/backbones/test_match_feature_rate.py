"""Match's predictions depend on the content of a video and not on its sampling rate."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from selftrain import GroundingDataset, PluginError, SelfTrainer, span_iou
from selftrain.data.synthetic import create_demo_data
from selftrain.testing import check_backbone
from selftrain.testing.conformance import CHECKS
from selftrain_backbones.match import MatchSettings, time_scale
from selftrain_backbones.match.binning import VideoFrames
from selftrain_backbones.match.decoder import decode_proposals

FEATURE_DIM = 64
SENTENCE = torch.eye(FEATURE_DIM)[:1].double()
NULL_SENTENCES = functional.normalize(
    torch.randn(32, FEATURE_DIM, generator=torch.Generator().manual_seed(0)).double()
)


def interpolate_rows(frames, factor):
    return functional.interpolate(frames.T[None], round(factor * len(frames)), mode="linear")[0].T


def average_overlapping_windows(frames, factor):
    """Return means over windows of two original frames, at `factor` times the rate."""
    repeated_frames = frames.repeat_interleave(factor, dim=0).T[None]
    return functional.avg_pool1d(
        repeated_frames, 2 * factor + 1, 1, factor, count_include_pad=False
    )[0].T


UPSAMPLERS = {
    "repeat 2": lambda frames: frames.repeat_interleave(2, dim=0),
    "repeat 9": lambda frames: frames.repeat_interleave(9, dim=0),
    "interpolate 2.5": lambda frames: interpolate_rows(frames, 2.5),
    "interpolate 9": lambda frames: interpolate_rows(frames, 9),
    "overlap 4": lambda frames: average_overlapping_windows(frames, 4),
}


def create_video_frames(frames):
    mask = torch.ones(1, len(frames), dtype=torch.bool)
    return VideoFrames.from_frames(functional.normalize(frames.float())[None], mask)


def predict_span(frames):
    bins = create_video_frames(frames).pool_for_sentences(SENTENCE, NULL_SENTENCES)
    return decode_proposals(bins, SENTENCE, NULL_SENTENCES, MatchSettings(), 48).best()[0]


def generate_correlated_noise(length, correlation_frames, seed):
    """Unit-variance noise whose autocorrelation falls by e in `correlation_frames`."""
    white_noise = torch.randn(length, FEATURE_DIM, generator=torch.Generator().manual_seed(seed))
    frequencies = torch.fft.rfftfreq(length)[:, None]
    spectrum = torch.fft.rfft(white_noise, dim=0) / (
        1 + 2j * torch.pi * frequencies * correlation_frames
    )
    correlated_noise = torch.fft.irfft(spectrum, length, dim=0)
    return correlated_noise / correlated_noise.std()


@given(st.integers(2, 40), st.integers(0, 9), st.integers(0, 99))
def test_variogram_equals_a_loop_over_lags(length, padding, seed):
    frames = torch.randn(
        length + padding, 3, generator=torch.Generator().manual_seed(seed)
    ).double()
    unpadded_frames = frames[:length]
    expected = [
        (unpadded_frames[lag:] - unpadded_frames[: length - lag]).square().sum(1).mean()
        for lag in range(length)
    ]
    expected = torch.stack(expected) / (2 * unpadded_frames.var(dim=0, correction=0).sum())
    actual = time_scale.compute_variogram(frames[None], torch.tensor([[length]]))[0]
    torch.testing.assert_close(actual, functional.pad(expected, (0, padding), value=torch.inf))


@given(st.integers(1, 300), st.sampled_from([0.1, 3, 30]), st.integers(0, 99))
def test_bins_partition_video_and_equal_frame_means(length, correlation_frames, seed):
    videos = create_video_frames(
        generate_correlated_noise(length + 1, correlation_frames, seed)[:length]
    )
    bins = videos.pool_for_sentences(SENTENCE, NULL_SENTENCES)
    edges = (bins.edges[0] * length).round().long()
    assert (edges[0], edges[-1]) == (0, length)
    assert edges.diff().min() >= 1
    expected = [
        bin_frames.mean(dim=0) for bin_frames in videos.frames[0].split(edges.diff().tolist())
    ]
    torch.testing.assert_close(bins.frames[0], torch.stack(expected))


@pytest.mark.parametrize("factor", [2, 3, 10])
def test_bin_width_of_repeated_rows_is_the_repetition_factor(factor):
    frames = generate_correlated_noise(50, 0.01, seed=0)
    assert create_video_frames(frames).bin_widths.item() == 1
    assert create_video_frames(frames.repeat_interleave(factor, dim=0)).bin_widths.item() == factor


@pytest.mark.parametrize("upsampler_name", UPSAMPLERS)
def test_upsampling_preserves_accuracy_on_noisy_curves(upsampler_name):
    target, ious = torch.tensor([0.3, 0.55]), []
    for seed in range(24):
        frames = generate_correlated_noise(60, 0.01, seed)
        frames[18:33, 0] += 1.5
        spans = torch.stack(
            [predict_span(frames), predict_span(UPSAMPLERS[upsampler_name](frames))]
        )
        ious.append(span_iou(spans, target))
    original_iou, upsampled_iou = torch.stack(ious).mean(dim=0)
    assert original_iou > 0.6
    assert upsampled_iou > original_iou - 0.07


@pytest.mark.parametrize(("seconds", "rate"), [(60, 9), (600, 1), (600, 9), (3600, 3)])
def test_one_second_event_is_found_in_drifting_features(seconds, rate):
    frames = generate_correlated_noise(seconds * rate, 20 * rate, seed=seconds)
    frames[:, 1] += 8
    frames[41 * rate : 42 * rate, 0] += 8
    assert span_iou(predict_span(frames) * seconds, torch.tensor([41.0, 42.0])) > 0.7


def test_rows_of_different_rates_are_independent_of_their_batch():
    videos = [
        generate_correlated_noise(length, correlation_frames, 0)
        for length, correlation_frames in [(400, 0.01), *[(200, 30)] * 2]
    ]
    videos = [
        functional.normalize(video) for video in (*videos, generate_correlated_noise(20, 5, 1))
    ]
    frames = torch.nn.utils.rnn.pad_sequence(videos, batch_first=True)
    sentences = SENTENCE.expand(4, -1)
    video_frames = VideoFrames.from_frames(frames, frames.any(dim=2))
    bins = video_frames.pool_for_sentences(sentences, NULL_SENTENCES)
    actual = decode_proposals(bins, sentences, NULL_SENTENCES, MatchSettings(), 48).best()
    assert torch.equal(actual, torch.stack([predict_span(video) for video in videos]))


def test_model_trained_at_one_rate_predicts_at_another():
    def upsample_dataset(dataset, upsampler_name):
        rows = dataset.annotations.rows
        arrays = {
            row.video: UPSAMPLERS[upsampler_name](torch.from_numpy(dataset.frames(row.video)))
            for row in rows
        }
        return GroundingDataset(dataset.annotations, arrays)

    train, test = create_demo_data(train_videos=200, test_videos=30)
    model = SelfTrainer("match", recipe="backbone", quiet=True).fit(
        upsample_dataset(train, "overlap 4")
    )
    assert model.evaluate(test)["mIoU"] > 93
    assert model.evaluate(upsample_dataset(test, "repeat 9"))["mIoU"] > 93


def test_check_backbone_rejects_rate_dependent_decoder(monkeypatch):
    monkeypatch.setattr(time_scale, "MIN_BIN_COUNT", 10**9)  # disables pooling
    required_checks = {"hooks", "shapes", "loss", "repeatable", "feature rate"}
    with pytest.raises(PluginError, match="feature rate: With feature rows repeated 4 times"):
        check_backbone("match", skip=set(CHECKS) - required_checks)


@pytest.mark.parametrize("zero_count", [30, 500])
def test_prediction_excludes_run_of_zero_frames(zero_count):
    frames = generate_correlated_noise(40, 0.01, seed=0)
    frames[10:20, 0] += 4
    span = predict_span(functional.pad(frames, (0, 0, zero_count, 0))) * (40 + zero_count)
    assert span_iou(span - zero_count, torch.tensor([10.0, 20.0])) > 0.7


def test_static_segment_does_not_prevent_pooling():
    frames = generate_correlated_noise(256, 30, seed=0)
    assert (
        create_video_frames(torch.cat([frames[:1].expand(512, -1), frames])).bin_widths.item() > 5
    )


def test_bins_ignore_padding_values():
    frames, mask = generate_correlated_noise(300, 30, seed=0)[None], torch.arange(300)[None] < 200
    expected, actual = (
        VideoFrames.from_frames(padded_frames, mask).pool_for_any_sentence().frames
        for padded_frames in (frames * mask[..., None], frames)
    )
    assert torch.equal(actual, expected)
