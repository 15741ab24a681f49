"""`SimilarityRefiner`, alone and in the four backbones that use it."""

import math

import pytest
import torch

from selftrain import DataSpec, Progress, Proposals, span_iou
from selftrain.backbones import CNM, CPL, SQRT, WSTAN
from selftrain_backbones.layers import SimilarityRefiner
from tests.batches import create_batch, create_random_batch

FEATURE_DIM, VOCABULARY_SIZE = 8, 20
SPANS = torch.tensor([[0.0, 0.3], [0.4, 0.9], [0.0, 1.0]])


def create_refiner(bin_count=16, words=()):
    torch.manual_seed(0)
    return SimilarityRefiner(DataSpec(FEATURE_DIM, VOCABULARY_SIZE, words=words), bin_count).eval()


def create_axis_refiner(bin_count):
    """Return a refiner that maps the word id i to the feature axis i."""
    refiner = create_refiner(bin_count)
    with torch.no_grad():
        refiner.embedding.vectors.copy_(torch.eye(*refiner.embedding.vectors.shape))
        refiner.projection.weight.copy_(torch.eye(*refiner.projection.weight.shape))
    return refiner


def create_axis_batch(frame_axes, word_ids, **options):
    frames = torch.eye(FEATURE_DIM)[torch.tensor(frame_axes)]
    return create_batch(frames, torch.tensor(word_ids), **options)


def refine_spans(refiner, batch):
    spans = SPANS.expand(len(batch), -1, -1)
    return refiner(batch, Proposals(spans, torch.zeros(spans.shape[:2])))


def test_span_logits_match_closed_form():
    refiner = create_axis_refiner(2)

    logits = refiner.compute_span_logits(create_axis_batch([[1, 2]], [[1]]))

    # The standardized curve is (1, -1), the weight is 2, and one of two bins has variance ½ + 1.
    assert refiner.grid_spans.tolist() == [[0, 0.5], [0, 1], [0.5, 1]]
    torch.testing.assert_close(logits, torch.tensor([[2, 0, -2]]) / math.sqrt(1.5))


def test_best_proposal_moves_to_frames_that_match_sentence():
    batch = create_axis_batch([[1] * 3 + [3] * 7 + [2] * 4 + [3] * 2] * 2, [[1], [2]])
    refiner = create_axis_refiner(16)
    refiner.contrast_weight.data *= 4  # a sharp posterior, whose mean is near its mode

    proposals = refine_spans(refiner, batch)

    expected_spans = torch.tensor([[0, 3], [10, 14]]) / 16
    assert span_iou(proposals.best(), expected_spans).min() > 0.85


def test_input_scores_are_added_to_refined_scores():
    refiner, batch = create_refiner(), create_random_batch(batch_size=1)
    scores = torch.tensor([[1.0, -2.0, -torch.inf]])

    proposals = refiner(batch, Proposals(SPANS[None], scores, nms=0.4, cache="cache"))

    torch.testing.assert_close(proposals.scores, refine_spans(refiner, batch).scores + scores)
    assert (proposals.weights[0, 2], proposals.nms, proposals.cache) == (0, 0.4, "cache")


@pytest.mark.parametrize("frame_count", [1, 5, 16, 37])
def test_proposals_are_invariant_to_frame_repetition_scale_and_padding(frame_count):
    refiner, batch = create_refiner(), create_random_batch(frame_count=frame_count)
    frames = torch.nn.functional.pad(3 * batch.frames.repeat_interleave(2, dim=1), (0, 0, 0, 7))
    transformed_batch = create_batch(
        frames, batch.word_ids, frame_counts=[2 * frame_count] * len(batch)
    )

    actual, expected = refine_spans(refiner, transformed_batch), refine_spans(refiner, batch)

    torch.testing.assert_close(actual.spans, expected.spans, atol=2e-3, rtol=0)


@pytest.mark.parametrize("bin_count", [1, 2, 32])
def test_gradients_are_finite_for_zero_frames_and_no_words(bin_count):
    refiner = create_refiner(bin_count).train()
    batch = create_batch(torch.zeros(2, 16, FEATURE_DIM), torch.tensor([[0, 0], [3, 4]]))

    proposals = refine_spans(refiner, batch)
    (proposals.spans.sum() + proposals.scores.sum() + refiner.compute_loss(batch)).backward()

    assert all(parameter.grad.isfinite().all() for parameter in refiner.parameters())


@pytest.mark.parametrize(
    ("videos", "expected"), [([0, 1], 2 * math.log1p(math.exp(-5))), ([0, 0], 0)]
)
def test_loss_matches_closed_form(videos, expected):
    # Constant curves of 1 and 0 have the logits (1 - ½) / 0.1 and 0, plus a common constant.
    batch = create_axis_batch([[1] * 4, [2] * 4], [[1], [2]], videos=videos)

    assert create_axis_refiner(4).compute_loss(batch).item() == pytest.approx(expected, abs=1e-5)


def test_words_with_equal_prefix_share_stem_id():
    refiner = create_refiner(words=["opens", "door", "opening", "doorway", "do"])

    assert refiner.stem_ids[:7].tolist() == [0, 1, 2, 1, 2, 5, 6]


@pytest.mark.parametrize("backbone_class", [CPL, CNM, WSTAN, SQRT])
def test_only_small_preset_has_refiner(backbone_class):
    bin_counts = {
        name: preset.settings.similarity_bins for name, preset in backbone_class.presets.items()
    }

    assert [name for name, count in bin_counts.items() if count] == ["small"]
    assert type(backbone_class.presets["small"].settings)().similarity_bins == 0


@pytest.mark.parametrize("backbone_class", [CPL, CNM, WSTAN, SQRT])
def test_refiner_adds_one_loss_term_and_leaves_others_unchanged(backbone_class):
    torch.manual_seed(0)
    backbone = backbone_class("small")
    backbone.build(DataSpec(FEATURE_DIM, VOCABULARY_SIZE, sentences=["a"] * 4))
    batch = create_random_batch(frame_count=backbone.eval().inputs().frames)
    if backbone_class is SQRT:
        backbone.pseudo_spans[:] = torch.tensor([0.25, 0.75])
    update = backbone.phases()[-1].updates[0]

    def compute_terms():
        torch.manual_seed(0)
        progress = Progress(update=update.name, epoch=20)
        return backbone.loss(batch, backbone.proposals(batch), progress)

    assert set(backbone.refiner.parameters()) <= set(update.parameters)
    terms = compute_terms()
    backbone.refiner = None

    assert terms.pop("similarity") > 0
    assert terms == compute_terms()
