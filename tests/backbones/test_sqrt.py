import copy

import attrs
import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.plain.sqrt import PlainGrounding
from selftrain import (
    DataSpec,
    Grounder,
    GroundingDataset,
    InputError,
    Inputs,
    PluginError,
    Preparation,
    Progress,
    Proposals,
    Row,
    SelfTrainer,
    Vocabulary,
    Warp,
)
from selftrain.data.synthetic import create_demo_data
from selftrain_backbones.cpl import CPL
from selftrain_backbones.layers import compute_diversity_loss, create_gaussian_masks
from selftrain_backbones.sqrt import SQRT, functional, shared_word_overlap
from selftrain_backbones.wstan import WSTAN
from tests.batches import create_batch, create_random_batch

TINY_SETTINGS = {"width": 8, "word_width": 8, "video_layers": 1, "text_layers": 1}
TINY_CPL_SETTINGS = TINY_SETTINGS | {"frames": 8, "kept_frames": 4}
VIDEO_THIRDS = torch.tensor([[0, 1], [1, 2], [2, 3]]) / 3


class LookupBranch(nn.Module):
    """A third-party branch. Masked word i in 1-3 has the lowest error in the video's third i."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def inputs(self):
        return Inputs(frames=None)

    def proposals(self, batch):
        first_word_scores = (batch.word_ids[:, :1] == torch.tensor([1, 2, 3])).float()
        return Proposals(VIDEO_THIRDS.expand(len(batch), -1, -1), first_word_scores)

    def loss(self, batch, proposals, progress):
        assert progress.phase == "main"
        return {"branch_loss": self.weight.square()}

    def reconstruction_loss(self, batch, spans, hidden):
        return -((batch.word_ids * hidden)[..., None] == torch.tensor([1, 2, 3])).sum(1).float()


def build_backbone(**overrides):
    torch.manual_seed(0)
    model = SQRT("charades", LookupBranch(), **TINY_SETTINGS | {"dropout": 0.0} | overrides)
    model.build(DataSpec(8, 20, sentences=["a"] * 4))
    return model


@pytest.fixture(scope="module")
def datasets():
    return create_demo_data(train_videos=6, test_videos=3)


def create_tiny_sqrt(**overrides):
    return SQRT("small", reconstruction_settings=TINY_CPL_SETTINGS, **TINY_SETTINGS | overrides)


def fit_backbone(backbone, datasets, **options):
    trainer = SelfTrainer(backbone, **{"recipe": "backbone", "epochs": 1, "quiet": True} | options)
    return trainer.fit(datasets[0]), [entry["phase"] for entry in trainer.history]


def test_mining_stores_keyword_span_at_dataset_row_index():
    batch = create_batch(torch.zeros(3, 4, 8), torch.tensor([[7, 3, 8], [2, 7, 8], [8, 7, 3]]))
    model = build_backbone(groups=3)
    model.begin_phase("grounding", [attrs.evolve(batch, rows=torch.tensor([3, 0, 1]))])
    assert torch.equal(model.pseudo_spans[[3, 0, 1]], VIDEO_THIRDS[[2, 1, 2]])


@pytest.mark.parametrize(
    ("hiding", "min_hit_count", "max_hit_count"), [("mined", 60, 60), ("random", 10, 30)]
)
def test_mining_always_finds_keyword_unlike_random_masking(hiding, min_hit_count, max_hit_count):
    model = build_backbone(hiding=hiding)
    model.pseudo_spans = torch.zeros(60, 2)
    model.begin_phase(
        "grounding", [create_batch(torch.zeros(60, 2, 8), torch.tensor([[7, 3, 8]] * 60))]
    )
    assert (
        min_hit_count <= (model.pseudo_spans == VIDEO_THIRDS[2]).all(dim=1).sum() <= max_hit_count
    )


def test_loss_matches_eq_18_with_warped_pseudo_spans():
    model = build_backbone(inter_weight=2, intra_weight=3, diversity_weight=5)
    model.pseudo_spans[:2] = torch.tensor([[0.25, 0.5], [0.0, 0.5]])
    # The first span becomes [0.3, 0.8]. Only a fifth of the second is visible: ignored.
    batch = create_random_batch(2).warped(
        Warp(torch.tensor([2.0, 1.0]), torch.tensor([-0.2, -0.4]))
    )
    proposals = model.proposals(batch)
    swapped_scores = model.proposals(
        attrs.evolve(batch, word_ids=batch.word_ids.flip(0))
    ).cache.scores
    scores = proposals.scores.exp()
    labels = functional.compute_pseudo_labels(
        proposals.spans, torch.tensor([[0.3, 0.8]]), min_iou=0.3, max_iou=0.7
    )
    masks = create_gaussian_masks(proposals.cache.centers, proposals.cache.widths, 50, sigma=9)
    expected = {
        "inter": -2 * (scores.sum(1).log() + swapped_scores[..., 1].exp().sum(1).log()).mean(),
        "intra": 3 * nn.functional.binary_cross_entropy(scores[0], labels[0], reduction="sum") / 2,
        "diversity": 5 * compute_diversity_loss(masks, overlap=0.146).mean(),
    }
    assert labels[0].max() > 0
    torch.testing.assert_close(model.loss(batch, proposals, Progress("grounding")), expected)


def test_loss_and_gradients_match_torch_transformer_baseline():
    model, batch = (
        build_backbone(video_layers=2, text_layers=2, frame_positions=False),
        create_random_batch(2),
    )
    batch.word_ids[0, 3:] = 0
    model.pseudo_spans[:2] = torch.tensor([[0.25, 0.7], [0.3, 0.9]])
    baseline = PlainGrounding(model.grounding)

    actual_loss = sum(model.loss(batch, model.proposals(batch), Progress()).values())
    expected = baseline.compute_loss(batch, model.pseudo_spans[:2])
    (actual_loss + expected).backward()

    torch.testing.assert_close(actual_loss, expected)
    for name in ("frame_layer", "word_layer", "span_layer"):
        actual_gradient, expected_gradient = (
            getattr(model.grounding, name).weight.grad,
            getattr(baseline, name).weight.grad,
        )
        torch.testing.assert_close(
            actual_gradient, expected_gradient, rtol=0, atol=1e-3 * expected_gradient.abs().max()
        )


def test_inter_loss_omits_unmatched_term_when_batch_has_one_video():
    model, batch = build_backbone(), create_random_batch(2, videos=[4, 4])
    proposals = model.proposals(batch)
    expected = -proposals.scores.logsumexp(dim=1).mean()
    torch.testing.assert_close(model.loss(batch, proposals, Progress())["inter"], expected)


@pytest.mark.parametrize("interaction", ["product-concat", "product", "non-local", "none"])
def test_proposals_ignore_padding_and_scores_backpropagate_to_span_layer(interaction):
    model = build_backbone(interaction=interaction, frame_positions=True)
    batch = create_random_batch(2, frame_counts=[9, 16])
    batch.word_ids[0, 2:] = 0
    batched_proposals = model.proposals(batch)
    unbatched_proposals = model.proposals(
        create_batch(batch.frames[:1, :9], batch.word_ids[:1, :2])
    )
    torch.testing.assert_close(batched_proposals.spans[:1], unbatched_proposals.spans)
    torch.testing.assert_close(batched_proposals.scores[:1], unbatched_proposals.scores)
    batched_proposals.scores[:, 0].sum().backward()
    assert model.grounding.span_layer.weight.grad.abs().sum() > 0


def test_zero_loss_weight_omits_term_and_unneeded_stage():
    batch = create_random_batch()
    for weight_name, terms, phases in (
        ("inter_weight", {"intra", "diversity"}, [("reconstruction.main", 0.6), ("grounding", 1)]),
        ("intra_weight", {"inter", "diversity"}, [("grounding", 1)]),
    ):
        model = build_backbone(**{weight_name: 0})
        assert set(model.loss(batch, model.proposals(batch), Progress())) == terms
        assert [(phase.name, phase.length) for phase in model.phases()] == phases


def test_stage_is_restored_from_state_dict_and_deep_copy_uses_copied_branch():
    model, resumed_model, batch = build_backbone(), build_backbone(), create_random_batch()
    model.begin_phase("reconstruction.main", [])
    resumed_model.load_state_dict(model.state_dict())
    model_copy = copy.deepcopy(resumed_model)
    model_copy.branch.weight.data.fill_(3)
    progress = Progress("reconstruction.main")
    assert model_copy.loss(batch, model_copy.proposals(batch), progress) == {"branch_loss": 9}
    assert model_copy.train().branch.training
    model_copy.begin_phase("grounding", [])
    assert not model_copy.train().branch.training


@pytest.mark.parametrize(
    ("variant", "saved_modules", "stages"),
    [
        ("full", {"grounding", "refiner"}, ["reconstruction.main", "grounding"]),
        ("rec-only", {"branch"}, ["reconstruction.main"]),
        ("rec-grounding", {"branch", "grounding", "refiner"}, ["reconstruction.main", "grounding"]),
    ],
)
def test_each_variant_trains_and_saves_only_modules_used_for_prediction(
    variant, saved_modules, stages, datasets, tmp_path
):
    model, phases = fit_backbone(
        create_tiny_sqrt(variant=variant), datasets, recipe="paper", rounds=1
    )
    model.save(tmp_path)
    loaded_model = Grounder.load(tmp_path)
    assert list(dict.fromkeys(phases)) == stages
    assert {key.partition(".")[0] for key in loaded_model.backbone.state_dict()} == {
        "first_stage",
        *saved_modules,
    }
    assert loaded_model.predict_dataset(datasets[1]) == model.predict_dataset(datasets[1])
    assert fit_backbone(loaded_model, datasets)[1] == stages[-1:]


def test_pretrained_branch_skips_stage_one_shares_preparation_and_stays_frozen(datasets, tmp_path):
    trained_model, _ = fit_backbone(CPL("small", **TINY_CPL_SETTINGS), datasets)
    initial_state = copy.deepcopy(trained_model.backbone.state_dict())
    model, phases = fit_backbone(
        SQRT("small", trained_model, variant="rec-grounding", **TINY_SETTINGS), datasets
    )
    model.save(tmp_path)
    assert phases == ["grounding"]
    assert model.preparation.vocabulary is trained_model.preparation.vocabulary
    assert model.preparation.mean is trained_model.preparation.mean
    torch.testing.assert_close(Grounder.load(tmp_path).backbone.branch.state_dict(), initial_state)


@pytest.mark.parametrize("branch", [LookupBranch(), "cnm"], ids=["third party", "two updates"])
def test_any_backbone_with_reconstruction_loss_is_accepted_as_branch(branch, datasets, tmp_path):
    branch_settings = TINY_CPL_SETTINGS if branch == "cnm" else None
    model, phases = fit_backbone(SQRT("small", branch, branch_settings, **TINY_SETTINGS), datasets)
    model.save(tmp_path)
    assert phases == ["reconstruction.main", "grounding"]
    assert Grounder.load(tmp_path).predict_dataset(datasets[1]) == model.predict_dataset(
        datasets[1]
    )


def test_cached_pretraining_gives_identical_weights(datasets, tmp_path):
    options = {"recipe": "paper", "rounds": 1, "first_stage": tmp_path / "first"}
    uncached_state, cached_state = (
        fit_backbone(create_tiny_sqrt(), datasets, **options)[0].backbone.state_dict()
        for _ in range(2)
    )
    torch.testing.assert_close(uncached_state, cached_state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"reconstruction": WSTAN()}, PluginError, "no reconstruction_loss"),
        ({"reconstruction": LookupBranch(), "variant": "rec-grounding"}, InputError, "CPL or CNM"),
        ({"reconstruction": LookupBranch(), "reconstruction_settings": {}}, InputError, "by name"),
        ({"reconstruction": None}, InputError, "requires a reconstruction branch"),
        ({"lowest_iou": 0.7}, InputError, "below highest_iou"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(arguments, error, message):
    with pytest.raises(error, match=message):
        SQRT("small", **arguments).build(DataSpec(8, 20, sentences=["a"]))


def test_shared_word_overlap_matches_expected_ious():
    vocabulary = Vocabulary(("first", "second", "third", "."), has_unknown_id=True)
    model = Grounder(LookupBranch(), Preparation(Inputs(), (2,), vocabulary))
    rows = [
        Row(0, "a", "first third.", 9.0, ((0.0, 4.0),)),
        Row(1, "a", "second third.", 9.0, ((3.0, 5.0),)),  # IoU 1/5 with the previous row
        Row(2, "a", "nothing shared.", 9.0, ((6.0, 9.0),)),
        Row(3, "b", "first second", 9.0, ((0.0, 4.0),)),
        Row(4, "b", "first again", 9.0, ((0.0, 2.0),)),  # IoU 1/2
        Row(5, "c", "first", 9.0, ((1.0, 2.0),)),
        Row(6, "c", "first too", 9.0, ((1.0, 2.0),)),  # the same moment
    ]
    dataset = GroundingDataset(rows, {video: np.ones((4, 2)) for video in "abc"})

    result = shared_word_overlap(model, dataset)

    assert (result.pairs, result.predictions, result.shared_words_hidden) == (2, 50, 100)
    assert result.labels == pytest.approx(35)
    assert result == shared_word_overlap(model, dataset)
    with pytest.raises(InputError, match="no two sentences"):
        shared_word_overlap(model, dataset.replace_rows(rows[5:]))
