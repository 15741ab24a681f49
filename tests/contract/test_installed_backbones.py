"""The trainer supports every installed backbone and the example package."""

import ast
import re
from pathlib import Path

import pytest
import torch

import selftrain.training
from selftrain import SelfTrainer, load_extension
from selftrain.methods.losses import compute_consistency_loss
from selftrain.methods.recipe import resolve_recipe
from selftrain.testing import check_backbone
from selftrain.testing.conformance import CHECKS
from selftrain.testing.fixture import BackboneFixture, predict_proposals
from selftrain.testing.training_checks import check_loss, get_consistency_parameters
from selftrain.utils.registry import list_extension_names
from selftrain.utils.rng import fork_seeded_rng
from tests.toys import RECIPES

BACKBONE_NAMES = sorted({*list_extension_names("backbone"), "windows"})
pytestmark = pytest.mark.usefixtures("installed_example")


def test_parametrization_includes_builtin_backbones():
    assert {"cpl", "cnm", "wstan", "sqrt", "match"} <= set(BACKBONE_NAMES)


@pytest.mark.parametrize("name", BACKBONE_NAMES)
def test_backbone_passes_conformance_checks(name):
    result = check_backbone(name)
    assert set(CHECKS) - set(result.passed) == set(result.skipped) <= {"reconstruction"}


@pytest.fixture(scope="module")
def pretrained_weights_cache():
    """A cache from backbone name to its state_dict after pretraining."""
    return {}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", BACKBONE_NAMES)
def test_backbone_trains_with_every_recipe(name, recipe, tiny_datasets, pretrained_weights_cache):
    train, test = tiny_datasets
    options = {"epochs": 1, "rounds": 1, "settings": {"student_epochs": 1}, "quiet": True}
    if name not in pretrained_weights_cache:
        pretrained_model = SelfTrainer(name, recipe="backbone", **options).fit(train)
        pretrained_weights_cache[name] = pretrained_model.backbone.state_dict()
    trainer = SelfTrainer(name, recipe=recipe, **options)
    model = trainer.fit(train)

    weights = model.backbone.state_dict()
    has_changed = any(
        not torch.equal(value, weights[key])
        for key, value in pretrained_weights_cache[name].items()
    )
    assert has_changed == resolve_recipe(recipe).self_train
    target_term_name = (
        "self/overlap" if resolve_recipe(recipe).teacher == "advisor" else "self/consistency"
    )
    has_target_loss = any(target_term_name in entry["losses"] for entry in trainer.history)
    is_closed_form = (name, recipe) == ("match", "guided")
    assert has_target_loss == (resolve_recipe(recipe).teacher != "none" and not is_closed_form)
    for row, prediction in enumerate(model.predict_dataset(test)):
        best_moment = prediction.moments[0]
        assert 0 <= best_moment.start <= best_moment.end <= test.duration(row)


@pytest.mark.parametrize("name", BACKBONE_NAMES)
def test_self_training_returns_best_validation_epoch(name, tiny_datasets):
    trainer = SelfTrainer(name, epochs=1, rounds=1, settings={"student_epochs": 1}, quiet=True)
    model = trainer.fit(*tiny_datasets)
    validation_mious = [
        entry["validation"]["mIoU"] for entry in trainer.history if "validation" in entry
    ]
    assert model.evaluate(tiny_datasets[1]).values["mIoU"] == pytest.approx(max(validation_mious))


@pytest.mark.parametrize("span", [(0.05, 0.35), (0.6, 0.95)])
@pytest.mark.parametrize("name", BACKBONE_NAMES)
def test_consistency_loss_moves_predictions_toward_target(name, span):
    with fork_seeded_rng("consistency"):
        fixture = BackboneFixture(name, None)
        check_loss(fixture)  # advances the model to its last phase
        model, batch = fixture.model, fixture.create_batch(range(6))
        target = torch.tensor(span).expand(len(batch), 2)
        optimizer = torch.optim.Adam(get_consistency_parameters(model), lr=3e-3)

        def compute_distance():
            return float((predict_proposals(model, batch).best() - target).abs().sum(dim=1).mean())

        initial_distance = compute_distance()
        model.backbone.train()
        for _ in range(30):
            outputs = [(model.proposals(batch), batch.warp)]
            optimizer.zero_grad()
            compute_consistency_loss(outputs, target, torch.ones(len(batch))).backward()
            optimizer.step()
        assert compute_distance() < 0.75 * initial_distance


def test_training_package_references_no_backbone():
    class_names = {load_extension("backbone", name).__name__ for name in BACKBONE_NAMES}
    name_pattern = re.compile(rf"\b({'|'.join(class_names)}|selftrain_backbones)\b")
    files = list(Path(selftrain.training.__file__).parent.rglob("*.py"))
    assert files
    for file in files:
        source = file.read_text(encoding="utf-8")
        constants = [
            node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)
        ]
        assert not name_pattern.findall(source), file.name
        assert not [text for text in constants if str(text).lower() in BACKBONE_NAMES], file.name
