"""Match's fast paths and caches give the results of the unoptimized computation."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional

from selftrain import Grounder, GroundingDataset, SelfTrainer
from selftrain_backbones.match import Match, model, short_moments, time_scale_cache
from selftrain_backbones.match.binning import VideoFrames
from selftrain_backbones.match.similarity_curves import (
    compute_scene_changes,
    estimate_noise_std,
    smooth_centered_curves,
)

FEATURE_DIM = 16
SENTENCES = [f"a {color} {item}" for color in ("red", "blue", "green") for item in ("car", "dog")]


class CopyingMatch(Match):
    """A subclass, which does not inherit `accepts_expanded_frames`."""

    def proposals(self, batch):
        assert batch.frames.is_contiguous()
        return super().proposals(batch)


@pytest.fixture(scope="module")
def grounder():
    videos = np.random.default_rng(0).standard_normal((len(SENTENCES), 20, FEATURE_DIM))
    rows = [{"vid": text, "query": text, "duration": 20} for text in SENTENCES]
    dataset = GroundingDataset(rows, dict(zip(SENTENCES, videos, strict=True)))
    return SelfTrainer(Match(), recipe="backbone", epochs=1, quiet=True).fit(dataset)


def create_video(length, repeat_count=1, seed=0):
    frames = np.random.default_rng(seed).standard_normal((length, FEATURE_DIM), dtype=np.float32)
    return frames.repeat(repeat_count, axis=0)[:length]


@pytest.mark.filterwarnings("ignore:.*presence")
@pytest.mark.parametrize(("length", "repeat_count"), [(450, 1), (1500, 1), (1500, 6)])
def test_predict_many_on_expanded_frames_equals_copied_frames(
    grounder, monkeypatch, length, repeat_count
):
    frames = create_video(length, repeat_count)
    frames[100:110] = 0
    copying_backbone = copy.deepcopy(grounder.backbone)
    copying_backbone.__class__ = CopyingMatch
    expected = Grounder(copying_backbone, grounder.preparation, grounder.record).predict_many(
        frames, SENTENCES, length
    )
    strides, create_videos = [], VideoFrames.from_frames
    monkeypatch.setattr(
        VideoFrames,
        "from_frames",
        lambda frames, mask: strides.append(frames.stride(0)) or create_videos(frames, mask),
    )
    actual = grounder.predict_many(frames, SENTENCES, length)
    assert strides[0] == 0
    for moments, expected_moments in zip(actual, expected, strict=True):
        assert [
            (moment.start, moment.end, moment.score, moment.presence) for moment in moments
        ] == [
            pytest.approx((moment.start, moment.end, moment.score, moment.presence), abs=1e-4)
            for moment in expected_moments
        ]


def test_presence_is_computed_on_first_access(grounder, monkeypatch):
    calls = []
    monkeypatch.setattr(model, "estimate_presence", lambda *_: calls.append(1) or torch.ones(1))
    proposals = grounder.backbone.proposals(grounder.batch(create_video(30), ["a red car"]))
    proposals.best()
    assert not calls
    assert proposals.presence is proposals.presence
    assert len(calls) == 1


@pytest.mark.parametrize("uses_data_attribute", [False, True])
def test_null_sentence_cache_is_invalidated_by_weight_changes(grounder, uses_data_attribute):
    match, batch = copy.deepcopy(grounder.backbone), grounder.batch(create_video(30), SENTENCES)
    with torch.no_grad():
        old_presence, words = match.proposals(batch).presence, match.sentences.words
        (words.data if uses_data_attribute else words).normal_()
        actual, expected = match.proposals(batch), copy.deepcopy(match).proposals(batch)
    assert not torch.equal(actual.presence, old_presence)
    assert torch.equal(actual.presence, expected.presence)
    assert torch.equal(actual.scores, expected.scores)


def test_time_scale_is_estimated_once_per_distinct_video(monkeypatch):
    row_counts, estimate_time_scales = [], time_scale_cache._estimate_time_scales
    monkeypatch.setattr(time_scale_cache, "_CACHE", time_scale_cache._TimeScaleCache())
    monkeypatch.setattr(
        time_scale_cache,
        "_estimate_time_scales",
        lambda *arguments: row_counts.append(len(arguments[0])) or estimate_time_scales(*arguments),
    )
    frames = torch.tensor(np.stack([create_video(200, count) for count in (4, 1, 4)]))
    unpadded_videos = VideoFrames.from_frames(frames, frames.any(dim=2))
    padded_frames = functional.pad(frames.flip(0), (0, 0, 0, 7))
    padded_videos = VideoFrames.from_frames(padded_frames, padded_frames.any(dim=2))
    assert (
        unpadded_videos.bin_widths[:, 0].tolist()
        == padded_videos.bin_widths[:, 0].tolist()
        == [4, 1, 4]
    )
    assert torch.equal(
        unpadded_videos.adjacent_distances, padded_videos.adjacent_distances[:, :199]
    )
    frames[0, 50, 3] += 1e-3
    VideoFrames.from_frames(frames, frames.any(dim=2))
    assert row_counts == [2, 1]


def test_time_scale_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(time_scale_cache, "_CACHE", time_scale_cache._TimeScaleCache())
    monkeypatch.setattr(time_scale_cache, "_CACHE_CAPACITY_BYTES", 1000)
    frames = torch.tensor(np.stack([create_video(100, 2, seed) for seed in range(9)]))
    assert (VideoFrames.from_frames(frames, frames.any(dim=2)).bin_widths == 2).all()
    assert len(time_scale_cache._CACHE) <= 2


@pytest.mark.parametrize("length", [1, 2, 3, 40])
def test_scene_changes_and_noise_equal_their_definitions(length):
    residuals = functional.normalize(torch.tensor(create_video(length)).double())[None]
    mask, padded_residuals = (
        torch.ones(1, length, dtype=torch.bool),
        functional.pad(residuals, (0, 0, 1, 1)),
    )
    pairs = padded_residuals[0, 1:] + padded_residuals[0, :-1]
    distances = -functional.cosine_similarity(pairs[:-2], pairs[2:])
    centered_distances = distances - distances.mean()
    expected = centered_distances / (centered_distances.square().mean() + 1e-12).sqrt()
    torch.testing.assert_close(compute_scene_changes(residuals, mask)[0], expected)
    curve = 9 * residuals[..., 0]
    median = np.median(curve.diff().abs().numpy()) if length > 1 else 0
    assert estimate_noise_std(curve, mask).item() == pytest.approx(max(median / 0.954, 0.1))


@pytest.mark.parametrize("visible_fraction", [1, 0.5, 0.05])
def test_pruned_moving_median_equals_full_computation(monkeypatch, visible_fraction):
    generator = torch.Generator().manual_seed(0)
    visible_mask = torch.rand(20, 500, generator=generator) < visible_fraction
    curve = torch.randn(20, 500, generator=generator).double().where(visible_mask, torch.nan)
    actual = short_moments._compute_max_moving_median(curve, visible_mask)
    monkeypatch.setattr(short_moments, "_MIN_ELEMENTS_FOR_PRUNING", 10**9)
    assert torch.equal(actual, short_moments._compute_max_moving_median(curve, visible_mask))


def test_moving_average_gradient_equals_finite_differences():
    curves = torch.tensor(create_video(7)).double()[None, :, :2].requires_grad_()
    mask = torch.arange(7)[None] < 6
    assert torch.autograd.gradcheck(lambda values: smooth_centered_curves(values, mask), curves)


def test_eager_optimizers_equal_torch_optimizers_without_importing_compiler():
    script = """
import sys, torch
from selftrain import EagerAdam, EagerLBFGS

def minimize(optimizer_class):
    weight = torch.ones(3, requires_grad=True)
    optimizer = optimizer_class([weight], 0.1)
    def compute_loss():
        optimizer.zero_grad()
        (loss := (weight - torch.arange(3)).cosh().sum()).backward()
        return loss.detach()
    for _ in range(3):
        optimizer.step(compute_loss)
        optimizer.load_state_dict(optimizer.state_dict())
    return weight.tolist()

actual = minimize(EagerAdam), minimize(EagerLBFGS)
assert "torch._dynamo" not in sys.modules
assert actual == (minimize(torch.optim.Adam), minimize(torch.optim.LBFGS))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
