"""Span geometry and time warps, compared with integer reference implementations."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from selftrain import Warp, rank_spans, span_iou
from tests.batches import create_batch

integer_spans = st.tuples(st.integers(0, 32), st.integers(0, 32)).map(sorted)
warps = st.builds(
    lambda scale, shift: Warp(torch.tensor([scale]), torch.tensor([shift])),
    st.floats(0.5, 3),
    st.floats(-1, 1),
)


def compute_reference_iou(first_span, second_span):
    first_indices, second_indices = set(range(*first_span)), set(range(*second_span))
    return len(first_indices & second_indices) / max(len(first_indices | second_indices), 1)


@given(integer_spans, integer_spans)
def test_span_iou_matches_set_intersection_over_union(first_span, second_span):
    actual = span_iou(torch.tensor(first_span) / 32, torch.tensor(second_span) / 32)
    assert actual.item() == pytest.approx(compute_reference_iou(first_span, second_span))


@given(
    st.lists(
        st.tuples(integer_spans, st.sampled_from([-torch.inf, 0.0, 1.0, 2.0])),
        min_size=1,
        max_size=8,
    ),
    st.sampled_from([None, 0.0, 0.5]),
)
def test_rank_spans_matches_greedy_non_maximum_suppression(proposals, nms):
    spans, scores = zip(*proposals, strict=True)
    expected_indices = []
    for index in sorted(range(len(spans)), key=lambda index: -scores[index]):
        is_unsuppressed = nms is None or all(
            compute_reference_iou(spans[index], spans[other_index]) <= nms
            for other_index in expected_indices
        )
        if is_unsuppressed and scores[index] > -torch.inf:
            expected_indices.append(index)
    actual = rank_spans(torch.tensor([spans]) / 32, torch.tensor([scores]), top=5, nms=nms)
    assert actual[0].tolist() == (expected_indices + [-1] * 5)[: min(5, len(spans))]


@given(warps, warps, integer_spans)
def test_warps_invert_and_compose(first_warp, second_warp, span):
    span = torch.tensor([span]) / 32
    torch.testing.assert_close(first_warp.inverse().apply(first_warp.apply(span)), span)
    torch.testing.assert_close(
        first_warp.then(second_warp).apply(span), second_warp.apply(first_warp.apply(span))
    )


def test_crop_returns_clamped_spans_and_visible_fractions():
    cropped_spans, visible_fractions = Warp(torch.tensor([2.0]), torch.tensor([-0.5])).crop(
        torch.tensor([[[0.25, 0.5], [0.5, 1.0], [0.0, 0.125]]])
    )
    assert cropped_spans.tolist() == [[[0.0, 0.5], [0.5, 1.0], [0.0, 0.0]]]
    assert visible_fractions.tolist() == [[1.0, 0.5, 0.0]]


@given(warps, st.integers(1, 32), integer_spans)
def test_warped_span_covers_the_same_frames(warp, frame_count, span):
    start_frame, end_frame = (min(boundary, frame_count) for boundary in span)
    numbered_frames = torch.arange(1.0, 33).view(1, 32, 1)
    view = create_batch(
        numbered_frames, torch.ones(1, 1).long(), frame_counts=[frame_count]
    ).warped(warp)
    start, end = view.warp.apply(torch.tensor([[start_frame, end_frame]]) / frame_count)[0].tolist()
    video_start, video_end = view.warp.apply(torch.tensor([[0.0, 1.0]]))[0].tolist()
    for frame_index, source_frame in enumerate(view.frames[0, :frame_count, 0].tolist()):
        time = (frame_index + 0.5) / frame_count
        if min(abs(time - boundary) for boundary in (start, end, video_start, video_end)) < 1e-4:
            continue
        if video_start < time < video_end:
            assert (start < time < end) == (start_frame < source_frame <= end_frame)
        else:
            assert source_frame == (1 if time < video_start else frame_count)
    assert not view.frames[0, frame_count:].any()
