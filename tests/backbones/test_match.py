import pickle

import attrs
import numpy as np
import pytest
import torch

from selftrain import DataSpec, GroundingDataset, Progress, SelfTrainer
from selftrain.data.synthetic import create_demo_data
from selftrain.testing import check_backbone
from selftrain_backbones.match import Match, decoder, row_groups
from selftrain_backbones.match.row_groups import compute_group_sizes
from tests.batches import create_batch, create_random_batch


def build_match(**settings):
    torch.manual_seed(0)
    match = Match(**settings)
    match.build(DataSpec(feature_width=8, vocabulary_size=20))
    return match


def test_match_passes_conformance_checks():
    check_backbone(Match())


def test_spans_are_independent_of_padding():
    match = build_match().eval()
    frame_counts = [1, 2, 3, 17, 40, 64]
    batch = create_random_batch(batch_size=6, frame_count=64, frame_counts=frame_counts)
    batched_proposals = match.proposals(batch)
    for row, frame_count in enumerate(frame_counts):
        rows = slice(row, row + 1)
        single_row_proposals = match.proposals(
            create_batch(batch.frames[rows, :frame_count], batch.word_ids[rows])
        )
        assert torch.equal(single_row_proposals.spans, batched_proposals.spans[rows])
        torch.testing.assert_close(single_row_proposals.scores, batched_proposals.scores[rows])


@pytest.mark.parametrize("max_chunk_elements", [2 * 24 * 8, 2**18])
def test_proposals_are_batch_independent_when_rows_share_frames(monkeypatch, max_chunk_elements):
    monkeypatch.setattr(row_groups, "MAX_CPU_CHUNK_ELEMENTS", max_chunk_elements)
    match, source_batch = build_match().eval(), create_random_batch(batch_size=9, frame_count=24)
    videos = [0, 0, 0, 1, 2, 2, 0, 3, 3]
    frame_counts = [24, 24, 24, 7, 16, 16, 24, 24, 24]
    frames = source_batch.frames[videos]
    frames[8, 23] = 0  # the same video with a different augmentation
    with torch.no_grad():
        batch = create_batch(
            frames, source_batch.word_ids, frame_counts=frame_counts, videos=videos
        )
        batched_proposals = match.proposals(batch)
        for row, frame_count in enumerate(frame_counts):
            single_row_proposals = match.proposals(
                create_batch(frames[[row], :frame_count], source_batch.word_ids[[row]])
            )
            assert torch.equal(single_row_proposals.spans[0], batched_proposals.spans[row])
            torch.testing.assert_close(
                single_row_proposals.scores[0], batched_proposals.scores[row]
            )
    assert compute_group_sizes(batch.frames, batch.frame_mask) == [3, 1, 2, 1, 1, 1]


def test_training_proposals_are_decoded_on_first_access(monkeypatch):
    decoded_proposals = []

    def record_decoding(*arguments):
        decoded_proposals.append(decoder.decode_proposals(*arguments))
        return decoded_proposals[-1]

    monkeypatch.setattr("selftrain_backbones.match.model.decode_proposals", record_decoding)
    match, batch = build_match(), create_random_batch()
    proposals = match.proposals(batch)
    match.loss(batch, proposals, Progress())
    assert not decoded_proposals
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        spans = proposals.spans
    assert proposals.weights.requires_grad
    assert attrs.evolve(proposals, cache=None).spans is spans
    assert len(decoded_proposals) == 1
    assert spans is decoded_proposals[0].spans


def test_lazy_proposals_equal_eager_proposals_after_weight_update():
    match, batch = build_match(dropout=0), create_random_batch()
    with torch.no_grad():
        scores, lazy_proposals = match.proposals(batch).scores, match.proposals(batch)
        match.sentences.words.normal_()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(pickle.loads(pickle.dumps(lazy_proposals)).scores, scores)


def test_consistency_loss_decreases_through_proposal_weights():
    match, batch = build_match(dropout=0), create_random_batch(frame_count=24)
    optimizer = torch.optim.Adam(match.parameters(), 3e-3)
    distances = []
    for _ in range(30):
        proposals = match.proposals(batch)
        span_distances = (proposals.spans - torch.tensor([0.5, 0.75])).abs().sum(dim=2)
        distance = (proposals.weights * span_distances).sum(dim=1).mean()
        optimizer.zero_grad()
        distance.backward()
        optimizer.step()
        distances.append(distance.item())
    assert distances[-1] < 0.85 * distances[0]


def test_gradients_are_finite_and_confidence_is_zero_when_input_is_empty():
    match, batch = build_match(dropout=0), create_random_batch(8, frame_counts=[16, 16, 1, 16] * 2)
    batch.frames[0] = 0
    batch.word_ids[1] = 0
    proposals = match.proposals(batch)
    loss = sum(match.loss(batch, proposals, Progress(epoch=2)).values())
    (loss + (proposals.weights * proposals.spans[..., 0]).sum()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in match.parameters())
    assert (proposals.confidence.amax(dim=1) > 0).tolist()[:4] == [False, False, False, True]


def test_begin_phase_computes_stem_ids_and_document_frequencies():
    match = build_match()
    batch = create_batch(torch.ones(2, 3, 8), torch.tensor([[1, 2], [3, 0]]))
    match.begin_phase([attrs.evolve(batch, words=(("opens", "door"), ("opening",)))])
    assert match.sentences.stems[:5].tolist() == [0, 1, 2, 1, 4]
    assert match.sentences.counts.view(2, 20)[:, 1:4].tolist() == [[1, 1, 1], [2, 1, 0]]
    assert match.sentences.counts[0] == 2


def create_short_moment_dataset(
    video_count, seed, frame_count=500, moment_length=5, feature_dim=32, class_count=12
):
    """Create long videos with a piecewise constant background and one short event each."""
    class_embeddings = np.random.default_rng(0).standard_normal((class_count, feature_dim))
    rng = np.random.default_rng(seed)
    rows, features = [], {}
    for video in map(str, range(video_count)):
        background = rng.standard_normal((frame_count // 50, feature_dim)).repeat(50, axis=0)
        features[video] = 0.5 * background + 0.5 * rng.standard_normal((frame_count, feature_dim))
        class_index, start = (
            rng.integers(class_count),
            int(rng.integers(frame_count - moment_length)),
        )
        features[video][start : start + moment_length] += class_embeddings[class_index]
        window = [start, start + moment_length]
        sentence = f"we see thing{class_index}"
        rows.append(
            {"vid": video, "query": sentence, "duration": frame_count, "relevant_windows": [window]}
        )
    return GroundingDataset(rows, features)


def test_training_localizes_moments_of_one_percent_of_video_length():
    model = SelfTrainer(Match(), recipe="backbone", quiet=True).fit(
        create_short_moment_dataset(240, seed=1)
    )
    assert model.evaluate(create_short_moment_dataset(40, seed=2)).values["mIoU"] > 80


@pytest.mark.parametrize("seed", range(3))
def test_training_aligns_word_with_frames_when_it_occurs_in_most_videos(seed):
    train, test = create_demo_data()  # each of its six verbs is in more than half of the videos
    model = SelfTrainer(Match(), recipe="backbone", seed=seed, quiet=True).fit(train)
    assert model.evaluate(test).values["mIoU"] > 97


def test_match_outperforms_fixed_span_baseline_on_real_captions(real_data_directory):
    train, dev = (
        GroundingDataset(
            real_data_directory / f"qvh-captions/{split}.jsonl",
            real_data_directory / "qvh-captions/features.h5",
        )
        for split in ("train", "dev")
    )
    model = SelfTrainer(Match(), recipe="backbone", quiet=True).fit(train)
    assert model.evaluate(dev).values["mIoU"] > 36  # the best fixed span has mIoU 24


def test_proposal_weights_backpropagate_to_input_frames():
    batch = create_random_batch(frame_count=24)
    frames = batch.frames.clone().requires_grad_()
    proposals = build_match().proposals(attrs.evolve(batch, frames=frames))
    (proposals.weights * proposals.spans[..., 0]).sum().backward()
    assert frames.grad.isfinite().all()
    assert frames.grad.any()
