"""Adapting a pretrained third-party module as a backbone."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from selftrain import (
    Grounder,
    GroundingDataset,
    InputError,
    PluginError,
    Proposals,
    SelfTrainer,
    spans_from_centres,
    wrap,
)
from selftrain.testing import check_backbone
from selftrain.utils.rng import fork_seeded_rng
from tests.toys import are_state_dicts_equal

FRAME_COUNT, FEATURE_DIM = 10, 5
ONE_ROUND_OPTIONS = {"rounds": 1, "settings": {"student_epochs": 1}}


class ThirdPartyModule(nn.Module):
    """A module without selftrain hooks that requires exactly FRAME_COUNT frames."""

    def __init__(self, dropout=0.2):
        super().__init__()
        self.char_embedding = nn.Embedding(128, 8)
        self.video = nn.Sequential(
            nn.Flatten(), nn.Linear(FRAME_COUNT * FEATURE_DIM, 8), nn.BatchNorm1d(8)
        )
        self.head = nn.Sequential(nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 2), nn.Sigmoid())

    def forward(self, frames, sentences):
        last_letters = torch.tensor([ord(f" {sentence}"[-1]) for sentence in sentences])
        return self.head(self.video(frames / 100) + self.char_embedding(last_letters))


def compute_proposals(module, batch):
    centers, widths = module(batch.frames, batch.text).unbind(dim=1)
    return Proposals(spans_from_centres(centers, widths)[:, None], torch.zeros(len(batch), 1))


class Adapter(nn.Module):
    """The equivalent of `wrap`, with only the required hooks."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def proposals(self, batch):
        return compute_proposals(self.module, batch)

    def loss(self):
        return {}


def wrap_module(module):
    return wrap(module, compute_proposals, frames=FRAME_COUNT)


parametrize_adapters = pytest.mark.parametrize("create_backbone", [wrap_module, Adapter])


@pytest.fixture
def pretrained_module():
    with fork_seeded_rng("theirs"):
        return ThirdPartyModule().eval()


@pytest.fixture(scope="module")
def dataset():
    """Features with mean 100 and standard deviation 50, so that standardization is detectable."""
    rng = np.random.default_rng(0)
    videos = {
        f"v{index}": rng.normal(100, 50, (FRAME_COUNT, FEATURE_DIM)).astype("float32")
        for index in range(8)
    }
    rows = [
        {"vid": video, "query": f"A person opens door {video}", "duration": 20} for video in videos
    ]
    return GroundingDataset(rows, videos)


@parametrize_adapters
def test_predictions_match_module_when_no_epoch_runs(create_backbone, pretrained_module, dataset):
    model = SelfTrainer(create_backbone(pretrained_module), epochs=0, rounds=0, quiet=True).fit(
        dataset
    )
    assert are_state_dicts_equal(model.backbone.module.state_dict(), pretrained_module.state_dict())
    for item in dataset:
        center, width = pretrained_module(item["frames"][None], [item["sentence"]])[0].tolist()
        expected = 20 * np.clip([center - width / 2, center + width / 2], 0, 1)
        (best_moment,) = model.predict(item["frames"], item["sentence"], duration=20)
        assert [best_moment.start, best_moment.end] == pytest.approx(expected, abs=1e-4)


@parametrize_adapters
def test_self_training_updates_a_copy_without_pretraining(
    create_backbone, pretrained_module, dataset
):
    initial_state = copy.deepcopy(pretrained_module.state_dict())
    trainer = SelfTrainer(
        create_backbone(pretrained_module),
        recipe="paper",
        epochs=0,
        quiet=True,
        **ONE_ROUND_OPTIONS,
    )
    trained_state = trainer.fit(dataset).backbone.module.state_dict()
    assert [entry["stage"] for entry in trainer.history] == ["student", "teacher"]
    assert are_state_dicts_equal(pretrained_module.state_dict(), initial_state)
    assert 0 < (trained_state["head.2.weight"] - initial_state["head.2.weight"]).abs().max() < 0.01


def test_state_dict_keeps_original_keys(pretrained_module, dataset):
    pretrained_module.char_embedding.requires_grad_(False)
    trainer = SelfTrainer(wrap_module(pretrained_module), quiet=True, **ONE_ROUND_OPTIONS)
    model = trainer.fit(dataset)
    assert "backbone" not in {entry["stage"] for entry in trainer.history}
    restored_module = ThirdPartyModule()
    restored_module.load_state_dict(model.backbone.state_dict())
    assert are_state_dicts_equal(restored_module.state_dict(), model.backbone.module.state_dict())
    assert torch.equal(
        restored_module.char_embedding.weight, pretrained_module.char_embedding.weight
    )


def test_custom_loss_is_minimized(pretrained_module, dataset):
    def compute_width_loss(module, batch, proposals):
        return {"width": proposals.spans.diff().mean()}

    backbone = wrap(
        pretrained_module,
        compute_proposals,
        compute_width_loss,
        frames=FRAME_COUNT,
        learning_rate=0.05,
    )
    trainer = SelfTrainer(backbone, recipe="backbone", epochs=8, quiet=True)
    trainer.fit(dataset)
    first_loss, *_, last_loss = (entry["losses"]["width"] for entry in trainer.history)
    assert last_loss < 0.7 * first_loss


@parametrize_adapters
def test_adapted_module_round_trips_through_save_and_load(
    create_backbone, pretrained_module, dataset, tmp_path
):
    model = SelfTrainer(
        create_backbone(pretrained_module), epochs=0, out=tmp_path, quiet=True, **ONE_ROUND_OPTIONS
    ).fit(dataset)
    template_module = ThirdPartyModule()
    initial_state = copy.deepcopy(template_module.state_dict())
    loaded_model = Grounder.load(tmp_path, backbone=create_backbone(template_module))
    assert loaded_model.predict_dataset(dataset) == model.predict_dataset(dataset)
    assert are_state_dicts_equal(template_module.state_dict(), initial_state)


def test_load_error_names_module_class(pretrained_module, dataset, tmp_path):
    SelfTrainer(wrap_module(pretrained_module), rounds=0, quiet=True).fit(dataset).save(tmp_path)
    with pytest.raises(PluginError, match=r"wrap\(ThirdPartyModule\).*backbone="):
        Grounder.load(tmp_path)


@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_trainer_warns_when_module_has_no_dropout(dropout, dataset, capsys):
    SelfTrainer(wrap_module(ThirdPartyModule(dropout)), recipe="paper", **ONE_ROUND_OPTIONS).fit(
        dataset
    )
    assert ("no dropout" in capsys.readouterr().err) == (dropout == 0)


@parametrize_adapters
def test_spans_in_seconds_are_rejected(create_backbone, pretrained_module, dataset):
    def compute_proposals_in_seconds(module, batch):
        proposals = compute_proposals(module, batch)
        return Proposals(20 * proposals.spans, proposals.scores)

    backbone = create_backbone(pretrained_module)
    backbone.proposals = compute_proposals_in_seconds.__get__(pretrained_module)
    with pytest.raises(PluginError, match="Divide seconds"):
        SelfTrainer(backbone, epochs=0, quiet=True, **ONE_ROUND_OPTIONS).fit(dataset)


def test_conformance_checks_use_custom_data(pretrained_module, dataset):
    result = check_backbone(wrap_module(pretrained_module), dataset)
    assert set(result.skipped) == {"loss", "reconstruction", "learning"}
    with pytest.raises(PluginError, match="pass data="):
        check_backbone(wrap_module(pretrained_module))
    with pytest.raises(PluginError, match=r"padding: .*Inputs\(frames=N\)"):
        check_backbone(Adapter(pretrained_module), dataset)


def test_gradient_check_fails_when_module_argument_is_ignored(pretrained_module, dataset):
    backbone = wrap(
        pretrained_module,
        lambda _, batch: compute_proposals(pretrained_module, batch),
        frames=FRAME_COUNT,
    )
    with pytest.raises(PluginError, match="gradient: No gradient"):
        check_backbone(backbone, dataset)


def test_wrap_rejects_invalid_arguments(pretrained_module):
    with pytest.raises(PluginError, match=r"function of \(module, batch\)"):
        wrap(pretrained_module, lambda batch: None, frames=FRAME_COUNT)
    with pytest.raises(PluginError, match=r"torch\.nn\.Module, not a OrderedDict"):
        wrap(pretrained_module.state_dict(), compute_proposals, frames=FRAME_COUNT)
    with pytest.raises(InputError, match="one of standardise, l2, none"):
        wrap(pretrained_module, compute_proposals, frames=FRAME_COUNT, normalise="standardize")
