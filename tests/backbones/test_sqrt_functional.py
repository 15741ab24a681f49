import math

import pytest
import torch

from selftrain import Tag
from selftrain_backbones.sqrt import functional
from selftrain_backbones.sqrt.grounding import ProposalInteraction, TokenSequence
from selftrain_backbones.sqrt.mining import (
    sample_distinct_word_masks,
    sample_noun_mask,
    select_keyword_proposal,
)
from tests.batches import create_batch


def create_word_batch(word_ids, **batch_fields):
    word_ids = torch.tensor(word_ids)
    return create_batch(torch.zeros(len(word_ids), 2, 1), word_ids, **batch_fields)


def test_keyword_selection_uses_mask_with_highest_softmax_variance():
    # Softmax (.01, .495, .495) have variance .052 and (.1, .1, .8) .109, though the first group's
    # raw errors vary more and include the global minimum.
    low_variance_errors, high_variance_errors = (
        torch.tensor([0.01, 0.495, 0.495]).log(),
        torch.tensor([0.11, 0.09, 0.8]).log(),
    )
    errors = torch.stack(
        [
            torch.stack([low_variance_errors, high_variance_errors + 3]),
            torch.stack([high_variance_errors, low_variance_errors.flip(0)]),
        ]
    )
    assert select_keyword_proposal(errors, torch.ones(2, 3, dtype=torch.bool)).tolist() == [
        [1],
        [1],
    ]


def test_keyword_selection_ignores_unused_proposal_slots():
    errors = torch.tensor([[[1.0, 1.1, 9.0]], [[3.0, 1.0, -9.0]]])
    assert select_keyword_proposal(errors, torch.tensor([[True, True, False]])).tolist() == [[1]]


def test_word_masks_are_distinct_up_to_combination_count():
    torch.manual_seed(0)
    batch = create_word_batch(
        [[*range(1, count + 1), *[0] * (7 - count)] for count in (0, 1, 3, 5, 7)]
    )
    word_masks = sample_distinct_word_masks(batch, 5)
    assert [len(row.unique(dim=0)) for row in word_masks.unbind(dim=1)] == [1, 1, 3, 5, 5]
    assert (word_masks.sum(dim=2) == torch.tensor([0, 1, 1, 1, 2])).all()


def test_noun_mask_selects_only_nouns_unless_sentence_has_none():
    tags = torch.full((3, 6), int(Tag.VERB))
    tags[0, 4] = tags[1, :3] = Tag.NOUN
    masked_words = sample_noun_mask(create_word_batch([[1] * 6] * 3, word_tags=tags))
    assert masked_words.sum(dim=1).tolist() == [1, 2, 2]
    assert (tags[:2][masked_words[:2]] == Tag.NOUN).all()


def test_pooling_weights_are_normalized_gaussian_over_valid_frames():
    mask = torch.tensor([[True, True, False]])  # frames at 1/4 and 3/4; the std is 1/2
    weights = functional.compute_pooling_weights(
        torch.tensor([[0.25]]), torch.ones(1, 1), mask, sigma=2
    )
    second_frame_weight = math.exp(-0.5)
    torch.testing.assert_close(
        weights, torch.tensor([[[1, second_frame_weight, 0]]]) / (1 + second_frame_weight)
    )


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("product-concat", [90, 240, 0.5, 0.2]), ("product", [90, 240]), ("none", [1, 2])],
)
def test_interaction_multiplies_by_sentence_token_and_appends_center_and_width(mode, expected):
    interaction = ProposalInteraction(mode, width=2)
    for weight, scale in zip(interaction.parameters(), (2, 3, 5), strict=False):
        weight.data = scale * torch.eye(2)
    query = TokenSequence(torch.tensor([[[3.0, 4.0], [7.0, 7.0]]]), torch.tensor([[True, True]]))
    result = interaction(torch.tensor([[[1.0, 2.0]]]), query, torch.tensor([[[0.5, 0.2]]]))
    assert result.flatten().tolist() == pytest.approx(expected)


def test_non_local_interaction_adds_attention_over_valid_words():
    interaction = ProposalInteraction("non-local", width=1)
    for layer in (interaction.attention.project, interaction.attention.output):
        layer.weight.data.fill_(1)
    query = TokenSequence(
        torch.tensor([[[0.0], [1.0], [9.0]]]), torch.tensor([[True, True, False]])
    )
    result = interaction(torch.full((1, 1, 1), math.log(3)), query, torch.zeros(1, 1, 2))
    assert result.item() == pytest.approx(math.log(3) + 0.75)


def test_scores_are_product_of_softmaxes_and_sum_to_video_score():
    class_logits = torch.tensor([[[3.0, 1.0], [1.0, 1.0]]]).log()  # (3/4, 1/4) and (1/2, 1/2)
    rank_logits = torch.tensor([[[4.0], [1.0]]]).log()  # 4/5 and 1/5
    scores = functional.compute_log_scores(class_logits, rank_logits)
    torch.testing.assert_close(scores.exp(), torch.tensor([[[0.6, 0.2], [0.1, 0.1]]]))
    for channel, video_score in (
        (functional.MATCHED_CHANNEL, 0.7),
        (functional.UNMATCHED_CHANNEL, 0.3),
    ):
        assert functional.compute_video_loss(scores, channel).item() == pytest.approx(
            -math.log(video_score)
        )


def test_pseudo_labels_are_linear_between_thresholds_and_detached():
    spans = torch.tensor([[[0, end] for end in (0.2, 0.3, 0.4, 0.7, 0.9)]], requires_grad=True)
    labels = functional.compute_pseudo_labels(
        spans, torch.tensor([[0.0, 1.0]]), min_iou=0.3, max_iou=0.7
    )
    torch.testing.assert_close(labels, torch.tensor([[0, 0, 0.25, 1, 1]]))
    assert not labels.requires_grad


def test_intra_sample_loss_sums_cross_entropies_with_finite_gradient_at_saturation():
    scores = torch.tensor([[0.6, 0.1], [1.0, 1e-30]]).log().requires_grad_()
    losses = functional.compute_intra_sample_loss(scores, torch.tensor([[0.25, 0.0], [0.0, 1.0]]))
    losses.sum().backward()
    expected = -(0.25 * math.log(0.6) + 0.75 * math.log(0.4) + math.log(0.9))
    assert losses[0].item() == pytest.approx(expected)
    assert scores.grad.isfinite().all()


def test_negative_sentence_never_describes_same_video():
    torch.manual_seed(0)
    batch = create_word_batch([[1], [2], [2], [3], [4]], videos=[0, 0, 1, 2, 3])
    samples = torch.stack([functional.sample_negative_sentences(batch)[0] for _ in range(60)])
    assert [set(column.tolist()) for column in samples.T[:3]] == [{3, 4}, {3, 4}, {0, 3, 4}]
    sparse_batch = create_word_batch([[1], [2], [2]], videos=[0, 0, 1])
    assert functional.sample_negative_sentences(sparse_batch)[1].tolist() == [False, False, True]
