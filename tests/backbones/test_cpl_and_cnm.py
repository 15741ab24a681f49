import itertools

import pytest
import torch

from selftrain import DataSpec, InputError, Progress, Tag, span_iou
from selftrain.utils.devices import create_autocast
from selftrain_backbones.cnm import CNM
from selftrain_backbones.cpl import CPL
from selftrain_backbones.layers import rerank_by_vote
from tests.batches import create_batch, create_random_batch
from tests.golden import GoldenReference

TINY_SETTINGS = {"width": 16, "word_width": 8, "frames": 16, "kept_frames": 8}


def build_backbone(backbone_class, preset="small", **settings):
    torch.manual_seed(0)
    backbone = backbone_class(preset, **TINY_SETTINGS | settings)
    backbone.build(DataSpec(8, 20))
    return backbone


@pytest.fixture(params=list(itertools.product((CPL, CNM), ("charades", "small"))), ids=str)
def backbone(request):
    return build_backbone(*request.param)


def create_padded_batch():
    word_ids = torch.tensor([[3, 4, 5, 6, 7, 8], [9, 2, 0, 0, 0, 0], [0] * 6])
    return create_batch(create_random_batch(batch_size=3).frames, word_ids)


def test_cpl_charades_preset_has_published_parameter_count():
    backbone = CPL("charades")
    backbone.build(DataSpec(1024, 1112, torch.zeros(1112, 300)))

    assert sum(parameter.numel() for parameter in backbone.parameters()) == 5_375_680


def test_proposals_are_independent_of_other_rows(backbone):
    batch = create_padded_batch()

    batched_proposals = backbone.eval().proposals(batch)

    for row, word_count in enumerate([6, 2, 1]):
        rows = slice(row, row + 1)
        unbatched_proposals = backbone.proposals(
            create_batch(batch.frames[rows], batch.word_ids[rows, :word_count])
        )
        torch.testing.assert_close(unbatched_proposals.spans, batched_proposals.spans[rows])
        torch.testing.assert_close(unbatched_proposals.scores, batched_proposals.scores[rows])


@pytest.mark.parametrize("bfloat16", [False, True])
def test_every_parameter_has_finite_gradient_when_a_row_has_no_words(backbone, bfloat16):
    batch, trained_parameters = create_padded_batch(), set()

    for update in backbone.phases()[0].updates:
        with create_autocast(torch.device("cpu"), bfloat16):
            proposals = backbone.proposals(batch)
            terms = backbone.loss(batch, proposals, Progress(update=update.name))
        # Only a loss on the spans reaches the refiner's prior.
        loss = sum(terms.values()) + proposals.spans.sum()
        gradients = torch.autograd.grad(loss, update.parameters)
        trained_parameters |= set(update.parameters)

        assert proposals.spans.dtype == torch.float32
        assert all(gradient.isfinite().all() for gradient in gradients)

    assert trained_parameters == set(backbone.parameters())


def test_training_step_does_not_synchronize_with_device(backbone):
    # Tensors on the meta device have no values, so any device synchronization raises.
    batch = create_padded_batch().to(torch.device("meta"))
    backbone.to("meta")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            torch, "autocast", lambda *_, **__: torch.enable_grad()
        )  # unsupported on meta
        for update in backbone.phases()[0].updates:
            terms = backbone.loss(batch, backbone.proposals(batch), Progress(update=update.name))
            sum(terms.values()).backward()

    assert backbone.span_layer.weight.grad.is_meta


@pytest.mark.parametrize("name", ["cpl", "cnm"])
def test_reconstruction_loss_matches_golden_errors_for_unclamped_spans(name):
    golden = GoldenReference.load(name)
    centers, widths = golden.values["centres"], golden.values["widths"]
    spans = torch.stack([centers - widths / 2, centers + widths / 2], dim=-1)

    errors = golden.build_backbone().reconstruction_loss(
        golden.create_batch(), spans, golden.values["hidden_words"]
    )

    golden.assert_value_matches("error_proposals", errors)


def test_reconstruction_loss_has_finite_span_gradients_including_empty_spans(backbone):
    batch = create_padded_batch()
    spans = torch.tensor([[0.1, 0.6], [0.0, 0.0], [1.0, 1.0]]).repeat(3, 1, 1).requires_grad_()

    backbone.reconstruction_loss(batch, spans, batch.word_mask).sum().backward()

    assert spans.grad.isfinite().all()
    assert (spans.grad[:, 0] != 0).all()


@pytest.mark.parametrize("preset", ["charades", "small"])
def test_consistency_loss_moves_cnm_span_to_target(preset):
    backbone = build_backbone(CNM, preset, dropout=0, frame_dropout=0)
    batch, target = create_random_batch(batch_size=2), torch.tensor([[0.05, 0.35], [0.6, 0.95]])
    updates = [
        update for update in backbone.phases()[0].updates if "consistency" in update.engine_terms
    ]
    optimizer = torch.optim.Adam(
        [parameter for update in updates for parameter in update.parameters], lr=5e-3
    )

    for _ in range(60):
        optimizer.zero_grad()
        (backbone.proposals(batch).best() - target).abs().sum().backward()
        optimizer.step()

    assert span_iou(backbone.eval().proposals(batch).best(), target).min() > 0.7


def test_eval_mode_masks_rarest_content_words():
    tags = [Tag.DETERMINER, Tag.NOUN, Tag.VERB, Tag.PREPOSITION, Tag.NOUN, Tag.PUNCTUATION]
    batch = create_batch(
        torch.zeros(1, 16, 8), torch.tensor([[19, 2, 9, 18, 5, 1]]), word_tags=torch.tensor([tags])
    )

    masked_words = build_backbone(CPL, "charades").eval().select_masked_words(batch)

    assert masked_words.tolist() == [[False, False, True, False, True, False]]


@pytest.mark.parametrize(("weighted", "expected_index"), [(False, 3), (True, 1)])
def test_vote_ranks_most_overlapping_proposal_first(weighted, expected_index):
    spans = torch.tensor([[[0.0, 0.2], [0.0, 0.3], [0.5, 0.9], [0.6, 0.9], [0.6, 1.0], [0.1, 0.3]]])
    spans = torch.cat([spans, spans[:, [3, 1]]], dim=1)
    scores = -torch.arange(8.0)[None]
    # Equal votes: span 3 has 3/4 + 1 + 3/4 + 1 = 3.5, and span 1 has 2/3 + 1 + 2/3 + 1 = 3.33.
    # Weighted by IoU with span 0 (1, 2/3, 1/3, 2/3): span 1 has 2.22 and span 0 has 2.

    reranked_scores = rerank_by_vote(spans, scores, weighted=weighted)

    remaining_indices = [index for index in range(8) if index != expected_index]
    assert reranked_scores[0].argsort(descending=True).tolist() == [
        expected_index,
        *remaining_indices,
    ]


def test_vote_changes_top_proposal_but_not_loss():
    batch = create_random_batch(batch_size=8)
    baseline, voting_backbone = build_backbone(CPL).eval(), build_backbone(CPL, vote="equal").eval()

    baseline_proposals, voted_proposals = (
        baseline.proposals(batch),
        voting_backbone.proposals(batch),
    )

    assert not torch.equal(baseline_proposals.best(), voted_proposals.best())
    assert baseline.loss(batch, baseline_proposals, Progress()) == voting_backbone.loss(
        batch, voted_proposals, Progress()
    )


def test_cnm_confidence_is_sigmoid_of_log_likelihood_ratio():
    golden = GoldenReference.load("cnm")
    error_difference = golden.values["error_complement"][:, None] - golden.values["error_proposals"]
    odds = (error_difference * (golden.values["word_counts"][:, None] + 1)).exp()

    proposals = golden.build_backbone().eval().proposals(golden.create_batch())

    torch.testing.assert_close(proposals.confidence, odds / (1 + odds))


def test_cnm_span_is_unchanged_when_judge_is_disabled():
    batch = create_random_batch()

    scored_proposals, unscored_proposals = (
        build_backbone(CNM, judge=judge).eval().proposals(batch) for judge in (True, False)
    )

    assert torch.equal(scored_proposals.spans, unscored_proposals.spans)
    assert unscored_proposals.confidence is None


def test_settings_reject_width_not_divisible_by_heads():
    with pytest.raises(InputError, match="multiple of heads"):
        CPL("charades", width=30)


def test_subsample_frames_is_identity_when_kept_frames_exceeds_frames():
    backbone = build_backbone(CPL, kept_frames=50)
    batch = create_random_batch()

    assert torch.equal(backbone.network.subsample_frames(batch.frames), batch.frames)


@pytest.mark.parametrize("probe_index", [0, 1, 4])
def test_cnm_center_is_in_bin_of_lowest_error_probe(probe_index):
    backbone = build_backbone(CNM, probes=5, judge=False).eval()
    backbone.network.compute_errors = lambda inputs, masks: 1 - torch.eye(5)[[probe_index]]

    center = backbone.proposals(create_random_batch(batch_size=1)).cache.centers

    assert probe_index / 5 < center < (probe_index + 1) / 5


def test_settings_reject_probes_without_locate_by_content():
    with pytest.raises(InputError, match="locate_by_content"):
        CNM("charades", probes=3)
