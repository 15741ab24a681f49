import copy
import math

import attrs
import pytest
import torch

from benchmarks.plain.wstan import PlainStack, PlainWSTAN, convert_to_conv_weight
from selftrain import DataSpec, InputError, Progress, Warp, span_iou
from selftrain_backbones.wstan import WSTAN, convolutions, fourier
from selftrain_backbones.wstan.candidates import CandidateMap, list_candidate_cells
from selftrain_backbones.wstan.convolutions import ConvolutionStack
from selftrain_backbones.wstan.losses import compute_match_logits, compute_refinement_loss
from selftrain_backbones.wstan.paragraphs import ParagraphIndex
from tests.batches import create_batch, create_random_batch

PROGRESS_WITH_COMPLEMENTARY_LOSS = Progress(epoch=11)


def build_backbone(preset="charades", **overrides):
    torch.manual_seed(0)
    tiny_settings = {"width": 8, "word_width": 6, "clips": 8, "frames_per_clip": 2, "dropout": 0.0}
    model = WSTAN(preset, **tiny_settings | overrides)
    model.build(DataSpec(feature_width=8, vocabulary_size=20))
    return model


def create_paragraph_batch(videos):
    batch = create_random_batch(len(videos), videos=videos)
    batch.word_ids[0, 3:] = 0
    return attrs.evolve(batch, frames=batch.frames[torch.tensor(videos)])


def to_logits(probabilities):
    return torch.tensor(probabilities).logit()


@pytest.mark.parametrize(
    ("clip_count", "expected_count"), [(16, 136), (64, 1104), (21, 219), (1, 1)]
)
def test_candidate_count_matches_published_count(clip_count, expected_count):
    # 21 clips: 21 + 20 + … + 6 up to length 16, two of length 18 and one of 20.
    assert len(list_candidate_cells(clip_count)) == expected_count


@pytest.mark.parametrize("clip_count", [16, 39, 64])
def test_candidate_receptive_field_equals_its_span(clip_count):
    candidates = CandidateMap(clip_count, width=1)
    with torch.no_grad():
        for convolution in candidates.chain:
            convolution.weight.fill_(1)
            convolution.bias.zero_()
    receptive_fields = candidates(torch.eye(clip_count)[..., None])[..., 0] > 0  # (K, clips)
    centers = (torch.arange(clip_count) + 0.5) / clip_count
    assert torch.equal(
        receptive_fields, (candidates.spans[:, :1] < centers) & (centers < candidates.spans[:, 1:])
    )


@pytest.mark.parametrize(
    ("clip_count", "layer_count", "kernel_size"),
    [(16, 8, 5), (64, 4, 9), (5, 2, 2), (5, 2, 3), (3, 0, 3)],
)
@pytest.mark.parametrize(
    ("min_map_count", "block_element_count"), [(1, 300), (1, 10**6), (3, 66), (3, 10**6)]
)
def test_stack_matches_dense_baseline_in_values_and_gradients(
    monkeypatch, clip_count, layer_count, kernel_size, min_map_count, block_element_count
):
    monkeypatch.setattr(convolutions, "_MIN_FOURIER_MAP_COUNT", min_map_count)
    monkeypatch.setattr(convolutions, "_MIN_FOURIER_KERNEL_SIZE", 1)
    for module in (convolutions, fourier):
        monkeypatch.setattr(module, "_MAX_BLOCK_ELEMENTS", block_element_count)
    torch.manual_seed(0)
    cells = list_candidate_cells(clip_count)
    stack = ConvolutionStack(cells, 3, layer_count, kernel_size).double()
    for layer in stack.layers:
        layer.weight.data += torch.randn_like(layer.weight)
        layer.bias.data.normal_()
    baseline = PlainStack(stack)
    maps = torch.randn(len(cells), 2, 3, dtype=torch.float64, requires_grad=True)
    mask = torch.zeros(1, 1, clip_count, clip_count, dtype=torch.float64)
    mask[..., cells[:, 0], cells[:, 1]] = 1
    dense_maps = maps.new_zeros(2, 3, clip_count, clip_count)
    dense_maps[..., cells[:, 0], cells[:, 1]] = maps.permute(1, 2, 0)

    output = stack(maps)
    expected = baseline(dense_maps, mask)[..., cells[:, 0], cells[:, 1]].permute(2, 0, 1)

    assert expected.std() > 0.01
    torch.testing.assert_close(output, expected, rtol=1e-5, atol=1e-6)
    output_gradient = torch.randn_like(output)
    gradients = torch.autograd.grad(output, [maps, *stack.parameters()], output_gradient)
    expected_gradients = torch.autograd.grad(
        expected, [maps, *baseline.parameters()], output_gradient
    )
    for actual_gradient, expected_gradient in zip(gradients, expected_gradients, strict=True):
        actual_gradient = (
            convert_to_conv_weight(actual_gradient)
            if expected_gradient.ndim == 4
            else actual_gradient
        )
        torch.testing.assert_close(actual_gradient, expected_gradient, rtol=1e-4, atol=1e-5)


def test_fourier_stack_under_autocast_is_close_to_float32():
    torch.manual_seed(0)
    stack = ConvolutionStack(list_candidate_cells(8), width=16, layers=4, kernel_size=5)
    maps = torch.randn(36, 6, 16, requires_grad=True)

    def compute_output_and_gradients(uses_autocast):
        with torch.autocast("cpu", enabled=uses_autocast):
            output = stack(maps)
        gradient_inputs = [maps, stack.layers[0].weight]
        return output, *torch.autograd.grad(output.float().square().sum(), gradient_inputs)

    actual_tensors, expected_tensors = map(compute_output_and_gradients, (True, False))
    assert actual_tensors[0].dtype == torch.bfloat16
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert (actual - expected).norm() < 0.05 * expected.norm()


def test_convolution_divides_by_unmasked_cell_count():
    stack = ConvolutionStack(list_candidate_cells(2), width=1, layers=2, kernel_size=2)
    for layer in stack.layers:
        layer.weight.data.fill_(1)
    # [[6, 3], [-, 12]] expands to the means [[6, 4.5, 3], [6, 7, 7.5], [-, 12, 12]].
    result = stack(torch.tensor([6.0, 12.0, 3.0]).view(3, 1, 1))
    torch.testing.assert_close(result.flatten(), torch.tensor([23.5, 38.5, 22.0]) / 4)


@pytest.mark.parametrize(
    ("preset", "videos"), [("charades", [0, 0, 0, 1, 1, 1]), ("activitynet", [0, 1])]
)
def test_total_loss_and_gradients_match_plain_baseline(preset, videos):
    model, batch = build_backbone(preset, drop_sentence=False), create_paragraph_batch(videos)
    if model.head_difference is not None:
        model.head_difference.data.normal_()
    baseline = PlainWSTAN(model)

    actual_loss = sum(
        model.loss(batch, model.proposals(batch), PROGRESS_WITH_COMPLEMENTARY_LOSS).values()
    )
    expected = baseline.compute_loss(batch, len(videos) // 2) / 2
    (actual_loss + expected).backward()

    torch.testing.assert_close(actual_loss, expected)
    for name in ("frame_layer", "sentence_layer", "alignment_head"):
        actual_gradient, expected_gradient = (
            getattr(model, name).weight.grad,
            getattr(baseline, name).weight.grad,
        )
        torch.testing.assert_close(
            actual_gradient, expected_gradient, rtol=0, atol=1e-3 * expected_gradient.abs().max()
        )


def test_match_logits_average_paragraph_logits_then_candidate_probabilities():
    logits = torch.tensor([[0.0, 2 * math.log(3)], [0.0, 0.0], [-math.log(4), -math.log(4)]])
    paragraph_mask = ParagraphIndex(torch.tensor([7, 7, 2])).same_video
    # The first paragraph's mean logits are 0 and log 3: probabilities 1/2 and 3/4.
    torch.testing.assert_close(
        compute_match_logits(logits, paragraph_mask), to_logits([0.625, 0.625, 0.2])
    )
    max_logits = compute_match_logits(logits, paragraph_mask, use_max_pooling=True)
    torch.testing.assert_close(max_logits, to_logits([0.75, 0.75, 0.2]))


def test_match_logits_are_exact_for_saturated_inputs():
    paragraph_mask = torch.ones(1, 1, dtype=torch.bool)
    assert compute_match_logits(torch.full((1, 3), 200.0), paragraph_mask).item() == pytest.approx(
        200
    )


@pytest.mark.parametrize(("one_hot", "second_candidate_target"), [(False, 0.5), (True, 0.0)])
def test_refinement_loss_is_weighted_by_best_candidate_confidence(one_hot, second_candidate_target):
    spans = torch.tensor([[[0.0, 1.0], [0.0, 0.75], [0.0, 0.25]]])  # IoU 1, 3/4 and 1/4
    source_logits = to_logits([[0.8, 0.1, 0.3]]).requires_grad_()
    logits = to_logits([[0.5, 0.25, 0.1]]).requires_grad_()
    log_likelihood = (
        math.log(0.5)
        + second_candidate_target * math.log(0.25)
        + (1 - second_candidate_target) * math.log(0.75)
        + math.log(0.9)
    )

    loss = compute_refinement_loss(logits, source_logits, spans, one_hot=one_hot)
    loss.backward()

    assert loss.item() == pytest.approx(-0.8 * log_likelihood / 3)
    assert source_logits.grad is None


def test_sentence_mask_drops_one_row_of_each_multi_sentence_paragraph():
    torch.manual_seed(0)
    paragraphs = ParagraphIndex(torch.tensor([5, 9, 5, 5, 2, 2]))
    samples = torch.stack([paragraphs.sample_sentence_mask(drop_one=True) for _ in range(50)])
    assert (
        (samples.float() @ paragraphs.same_video.float()) == torch.tensor([2, 1, 2, 2, 1, 1])
    ).all()
    assert (~samples).any(dim=0).tolist() == [True, False, True, True, True, True]


def test_negative_videos_form_a_derangement():
    torch.manual_seed(0)
    videos = torch.tensor([5, 9, 5, 5, 2, 2])
    samples = {
        tuple(videos[ParagraphIndex(videos).sample_negative_videos()].tolist()) for _ in range(30)
    }
    assert samples == {(9, 2, 9, 9, 5, 5), (2, 5, 2, 2, 9, 9)}


def test_mil_loss_has_no_negative_term_when_batch_has_one_video():
    model, batch = build_backbone("activitynet"), create_paragraph_batch([0, 0, 0])
    proposals = model.proposals(batch)
    match_probability = proposals.scores.logit().mean(dim=0).sigmoid().mean()
    torch.testing.assert_close(
        model.loss(batch, proposals, PROGRESS_WITH_COMPLEMENTARY_LOSS)["mil"],
        -match_probability.log(),
    )


def test_mil_loss_aligns_score_maps_across_warps():
    model, batch = build_backbone(drop_sentence=False), create_paragraph_batch([0, 0])
    batch = batch.warped(Warp(torch.tensor([1.0, 2.0]), torch.tensor([0.125, -0.25])))
    proposals = model.proposals(batch)
    moment = batch.warp.apply(torch.tensor([[0.25, 0.5]] * 2))
    # Both rows score only that moment highly, at different cells of their warped maps.
    logits = torch.where(span_iou(proposals.spans, moment[:, None]) > 0.99, 30.0, -30.0)
    proposals = attrs.evolve(
        proposals, cache=attrs.evolve(proposals.cache, alignment_logits=logits)
    )
    assert model.loss(batch, proposals, PROGRESS_WITH_COMPLEMENTARY_LOSS)[
        "mil"
    ].item() == pytest.approx(math.log(36))


def test_complementary_head_equals_alignment_head_until_trained_and_is_saved():
    model, batch = build_backbone(), create_paragraph_batch([0, 1, 2])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def run_step(epoch):
        terms = model.loss(batch, model.proposals(batch), Progress(epoch=epoch))
        sum(terms.values()).backward()
        optimizer.step()
        proposals = model.proposals(batch)
        return terms, proposals.scores, proposals.cache.alignment_logits.sigmoid()

    terms, scores, alignment_scores = run_step(10)
    assert "complementary" not in terms
    torch.testing.assert_close(scores, alignment_scores)
    terms, scores, alignment_scores = run_step(11)
    assert "complementary" in terms
    assert (scores - alignment_scores).abs().min() > 1e-3
    loaded_model = build_backbone()
    loaded_model.load_state_dict(model.state_dict())
    assert torch.equal(loaded_model.proposals(batch).scores, scores)


@pytest.mark.parametrize("preset", WSTAN.presets)
def test_initial_scores_depend_on_last_word_and_not_on_other_rows(preset):
    model = build_backbone(preset, width=32).eval()
    frames = create_random_batch(1).frames.expand(3, -1, -1)
    word_ids = torch.tensor([[1, 2, 3, 0], [1, 2, 4, 0], [0, 0, 0, 0]])
    scores = model.proposals(create_batch(frames, word_ids)).scores
    unbatched_scores = model.proposals(create_batch(frames[:1], word_ids[:1, :3])).scores
    assert (scores[0] - scores[1]).abs().max() > 1e-4
    assert scores.isfinite().all()
    torch.testing.assert_close(unbatched_scores[0], scores[0])


def test_consistency_loss_on_proposal_weights_moves_best_span_to_target():
    model, batch = build_backbone("small", width=32), create_paragraph_batch([0, 1])
    target = torch.tensor([[0.125, 0.5], [0.5, 0.875]])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(60):
        proposals = model.proposals(batch)
        optimizer.zero_grad()
        (proposals.weights * (proposals.spans - target[:, None]).abs().sum(2)).sum().backward()
        optimizer.step()
    assert span_iou(model.proposals(batch).best(), target).min() >= 0.5


def test_scores_vary_under_dropout_and_stay_close_in_bfloat16():
    model, batch = build_backbone("small", dropout=0.1), create_paragraph_batch([0, 1])
    assert not torch.equal(model.proposals(batch).scores, model.proposals(batch).scores)
    float32_proposals = copy.deepcopy(model).eval().proposals(batch)
    with torch.autocast("cpu", torch.bfloat16):
        bfloat16_proposals = model.eval().proposals(batch)
        loss = sum(model.loss(batch, bfloat16_proposals, PROGRESS_WITH_COMPLEMENTARY_LOSS).values())
    (loss + bfloat16_proposals.spans.mean()).backward()
    torch.testing.assert_close(
        bfloat16_proposals.scores, float32_proposals.scores, rtol=0, atol=0.01
    )
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_settings_reject_odd_layer_count():
    with pytest.raises(InputError, match="layers=3 must be even"):
        WSTAN(layers=3)
