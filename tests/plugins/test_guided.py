"""The components of `guided`, against precomputed values."""

import math

import attrs
import pytest
import torch

from selftrain import Proposals, SelfTrainer
from selftrain.data.synthetic import create_demo_data
from selftrain_plugins.methods import Guided, guided
from tests.toys import BatchRecorder, fit_toy_model

VIDEO_HALVES = torch.tensor([[[0.0, 0.5], [0.5, 1.0]]])


def test_target_has_highest_expected_iou_and_weights_follow_uncertainty():
    dispersed_proposals = [[0.0, 0.2, 0.4], [0.6, 0.8, 0.25], [0.6, 1.0, 0.35]]
    proposals = torch.tensor(
        [dispersed_proposals, [[0.1, 0.3, 1 / 3]] * 3, dispersed_proposals, dispersed_proposals]
    )
    targets = Guided(weighting="falling")._create_targets(proposals, torch.tensor([0.5, 1, 0, 0.2]))
    # [0.6, 1] has the expected IoU 0.25 / 2 + 0.35, against 0.4 and 0.425 for the other two.
    torch.testing.assert_close(targets.spans[:2], torch.tensor([[0.6, 1.0], [0.1, 0.3]]))
    torch.testing.assert_close(targets.weights, torch.tensor([0.5, 1, 0, 0.2]) * 4 / 1.7)
    assert (targets.extras["draws"][0, :, 0] == 0).sum() in (6, 7)  # 0.4 of 16


def test_overlap_loss_uses_proposal_weights_or_best_span():
    expected_ious = guided.compute_expected_iou(
        VIDEO_HALVES, torch.tensor([[[0.0, 0.5], [0.0, 1.0]]])
    )
    torch.testing.assert_close(expected_ious, torch.tensor([[0.75, 0.25]]))
    scores = torch.tensor([[0.0, 1.0]])
    weighted_proposals = Proposals(VIDEO_HALVES, scores, weights=torch.tensor([[0.2, 0.8]]))
    assert guided.compute_overlap_loss(
        Proposals(VIDEO_HALVES, scores), expected_ious
    ).item() == pytest.approx(0.75)
    assert guided.compute_overlap_loss(weighted_proposals, expected_ious).item() == pytest.approx(
        1 - 0.15 - 0.2
    )


def test_coverage_is_distance_of_each_sample_to_nearest_used_proposal():
    samples = torch.tensor([[[0.1, 0.5], [0.7, 0.9]]])
    both_slots = Proposals(VIDEO_HALVES, torch.zeros(1, 2))
    first_slot_only = Proposals(VIDEO_HALVES, torch.tensor([[0.0, -torch.inf]]))
    assert guided.compute_coverage_loss(both_slots, samples).item() == pytest.approx(
        (0.1 + 0.3) / 2
    )
    assert guided.compute_coverage_loss(first_slot_only, samples).item() == pytest.approx(
        (0.1 + 1.1) / 2
    )


def test_choice_loss_is_cross_entropy_over_used_slots():
    logits = torch.tensor([[math.log(3), 0.0, -torch.inf]], requires_grad=True)
    # An IoU margin of 0.1·ln 4 sets target odds of 4 to 1; the logits give 3 to 1.
    expected_ious = torch.tensor([[0.1 * math.log(4), 0.0, 0.9]], requires_grad=True)
    loss = guided.compute_choice_loss(logits, expected_ious)
    assert loss.item() == pytest.approx(-0.8 * math.log(0.75) - 0.2 * math.log(0.25))
    loss.backward()
    torch.testing.assert_close(logits.grad, torch.tensor([[-0.05, 0.05, 0.0]]))
    assert expected_ious.grad is None


def test_student_frames_are_augmented_only_by_user_plugins():
    class ZeroFramesPlugin:
        def augment(self, batch):
            return attrs.evolve(batch, frames=torch.zeros_like(batch.frames))

    def record_last_batch_frames(*plugins):
        recorder = BatchRecorder()
        fit_toy_model(recipe="guided", plugins=[recorder, *plugins])
        return recorder.batches[-1].frames

    assert record_last_batch_frames().all()
    assert not record_last_batch_frames(ZeroFramesPlugin()).any()


def test_custom_advisor_is_used_and_adds_no_parameters():
    from selftrain.backbones import WSTAN

    class AdvisorPlugin:
        call_count = 0

        def advisor(self):
            self.call_count += 1
            return WSTAN()

    train, plugin = create_demo_data(train_videos=8, test_videos=2)[0], AdvisorPlugin()
    model = SelfTrainer("cpl", epochs=1, rounds=2, plugins=[plugin], quiet=True).fit(train)
    baseline = SelfTrainer("cpl", recipe="backbone", epochs=1, quiet=True).fit(train)
    assert plugin.call_count >= 4
    assert model.backbone.state_dict().keys() == baseline.backbone.state_dict().keys()


def test_advisor_inherits_text_encoder_of_backbone(tmp_path):
    from selftrain import GroundingDataset
    from selftrain.backbones import Match
    from tests.tiny_encoders import EMBEDDING_DIM, create_sentence_encoder

    encoder_name, encoder_names = create_sentence_encoder(tmp_path), []

    class RecordingMatch(Match):
        def build(self, spec):
            encoder_names.append(spec.text_encoder)
            super().build(spec)

    class AdvisorPlugin:
        def advisor(self):
            return RecordingMatch()

    videos = {video: torch.randn(6, EMBEDDING_DIM) for video in "ab"}
    dataset = GroundingDataset([("a", "a cat"), ("b", "a dog")], videos)
    SelfTrainer(
        Match(text_encoder=encoder_name), epochs=1, plugins=[AdvisorPlugin()], quiet=True
    ).fit(dataset)
    assert set(encoder_names) == {encoder_name}
