"""Each invalid backbone fails the expected conformance check, with a hint for the fix."""

import copy
import re

import attrs
import pytest
import torch
from torch import nn
from torch.nn import functional

from selftrain import InputError, Inputs, Phase, PluginError, Proposals, Update, spans_from_centres
from selftrain.testing import check_backbone


class ValidBackbone(nn.Module):
    """Passes every check except `learning`."""

    def __init__(self, gain=1.0):
        super().__init__()
        self.gain, self.dropout = gain, nn.Dropout(0.2)

    def arguments(self):
        return {"gain": self.gain}

    def inputs(self):
        return Inputs(frames=None)

    def build(self, spec):
        self.embedding = nn.Embedding(spec.vocabulary_size, spec.feature_width)
        self.head = nn.Linear(spec.feature_width, 9)

    def encode_video(self, batch):
        return batch.frames.sum(dim=1) / batch.frame_mask.sum(dim=1, keepdim=True)

    def encode_sentence(self, batch):
        return (self.embedding(batch.word_ids) * batch.word_mask[..., None]).sum(dim=1) / 5

    def apply_head(self, features):
        return self.head(self.dropout(features))

    def proposals(self, batch):
        outputs = self.gain * self.apply_head(
            self.encode_video(batch) + self.encode_sentence(batch)
        )
        centers, widths, scores = outputs.unflatten(1, (3, 3)).unbind(dim=2)
        return self.postprocess_proposals(
            Proposals(spans_from_centres(centers.sigmoid(), widths.sigmoid()), scores)
        )

    def postprocess_proposals(self, proposals):
        return proposals

    def loss(self, batch, proposals, progress):
        return {"penalty": proposals.scores.square().mean()}


def create_backbone_class(**methods):
    return type("InvalidBackbone", (ValidBackbone,), methods)


def override_proposals(**fields):
    """Return a backbone class that replaces each named field with `transform(proposals)`."""

    def postprocess_proposals(self, proposals):
        return attrs.evolve(
            proposals, **{key: transform(proposals) for key, transform in fields.items()}
        )

    return create_backbone_class(postprocess_proposals=postprocess_proposals)


class RetainedGraphBackbone(ValidBackbone):
    def postprocess_proposals(self, proposals):
        self.last_scores = proposals.scores * 2
        return proposals


class LayerClosureBackbone(ValidBackbone):
    def build(self, spec):
        super().build(spec)
        self.apply_head = lambda features: self.head(self.dropout(features))


class UnregisteredLayerBackbone(ValidBackbone):
    def build(self, spec):
        super().build(spec)
        self.layers = [nn.Linear(9, 9)]

    def apply_head(self, features):
        return self.layers[0](super().apply_head(features))


class DatasetSizedBufferBackbone(ValidBackbone):
    def build(self, spec):
        super().build(spec)
        self.register_buffer("by_row", torch.zeros(len(spec.sentences)))


class WarpRejectingBackbone(ValidBackbone):
    def loss(self, batch, proposals, progress):
        assert (batch.warp.scale == 1).all()
        return super().loss(batch, proposals, progress)


def collect_failures(backbone, **options):
    with pytest.raises(PluginError) as error_info:
        check_backbone(backbone, **options)
    return dict(re.findall(r"^- ([^:]+): (.*)", str(error_info.value), re.MULTILINE))


def compute_word_mean(self, batch):
    return self.embedding(batch.word_ids).sum(dim=1) / batch.word_mask.sum(dim=1, keepdim=True)


def create_phases_without_consistency(self):
    return [Phase([Update(list(self.parameters()), engine_terms=())])]


def apply_dropout_always(self, features):
    return self.head(functional.dropout(features, 0.2))


def override_reconstruction(compute_errors):
    return create_backbone_class(
        reconstruction_loss=lambda self, batch, spans, hidden: compute_errors(spans)
    )


def override_loss(compute_term):
    return create_backbone_class(
        loss=lambda self, proposals: {"penalty": compute_term(proposals.scores)}
    )


FIXED_SPANS = torch.tensor([[0.0, 0.5], [0.25, 0.75], [0.5, 1.0]])
INVALID_BACKBONES = {
    "missing loss": (create_backbone_class(loss=None), "hooks", "needs a method loss"),
    "unknown argument": (
        create_backbone_class(loss=lambda self, outputs: {}),
        "hooks",
        "argument names",
    ),
    "keyword-only argument": (
        create_backbone_class(loss=lambda self, *, progress=None: {}),
        "hooks",
        "keyword-only",
    ),
    "no parameters": (
        create_backbone_class(build=lambda self: None),
        "hooks",
        "no parameter to train",
    ),
    "tuple result": (
        create_backbone_class(
            postprocess_proposals=lambda self, proposals: (proposals.spans, proposals.scores)
        ),
        "shapes",
        "Proposals(spans",
    ),
    "no K axis": (
        override_proposals(spans=lambda proposals: proposals.spans[:, 0]),
        "shapes",
        "spans[:, None]",
    ),
    "float64 spans": (
        override_proposals(spans=lambda proposals: proposals.spans.double()),
        "shapes",
        "float32",
    ),
    "spans in seconds": (
        override_proposals(spans=lambda proposals: 30 * proposals.spans),
        "shapes",
        "Divide seconds",
    ),
    "reversed spans": (
        override_proposals(spans=lambda proposals: proposals.spans.flip(2)),
        "shapes",
        "spans_from_centres",
    ),
    "1-D scores": (
        override_proposals(scores=lambda proposals: proposals.scores[:, 0]),
        "shapes",
        "scores must be a (B, K)",
    ),
    "nan scores": (
        override_proposals(scores=lambda proposals: proposals.scores * torch.nan),
        "shapes",
        "must be finite",
    ),
    "logits as weights": (
        override_proposals(weights=lambda proposals: proposals.scores),
        "shapes",
        "softmax",
    ),
    "confidence in percent": (
        override_proposals(confidence=lambda proposals: 90 + proposals.scores),
        "shapes",
        "confidence",
    ),
    "nms in percent": (override_proposals(nms=lambda proposals: 50), "shapes", "nms is an IoU"),
    "squeezed batch axis": (
        override_proposals(scores=lambda proposals: proposals.scores.squeeze()),
        "shapes",
        "a batch of one row",
    ),
    "empty sentences": (
        create_backbone_class(encode_sentence=compute_word_mean),
        "shapes",
        "no word left",
    ),
    "in-place mutation": (
        create_backbone_class(encode_video=lambda self, batch: batch.frames.mul_(2)[:, 0]),
        "shapes",
        "in place",
    ),
    "exception in forward": (
        create_backbone_class(apply_head=lambda self, features: self.head(features[:, :5])),
        "shapes",
        "test_conformance.py:",
    ),
    "unreduced loss": (override_loss(lambda scores: scores.mean(dim=1)), "loss", "scalar tensors"),
    "nan loss": (
        override_loss(lambda scores: (-scores.abs()).log().mean()),
        "loss",
        "'penalty' is nan",
    ),
    "non-finite gradient": (
        override_loss(lambda scores: (0 * scores).sqrt().mean()),
        "loss",
        "is not finite",
    ),
    "detached loss": (override_loss(lambda scores: scores.detach().mean()), "loss", "detach()"),
    "detached spans": (
        override_proposals(spans=lambda proposals: proposals.spans.detach()),
        "gradient",
        "detach()",
    ),
    "fixed spans": (
        override_proposals(spans=lambda proposals: FIXED_SPANS.expand_as(proposals.spans)),
        "gradient",
        "weights=",
    ),
    "no consistency update": (
        create_backbone_class(phases=create_phases_without_consistency),
        "gradient",
        "engine_terms",
    ),
    "scalar reconstruction error": (
        override_reconstruction(lambda spans: spans.mean()),
        "reconstruction",
        "(B, K) tensor",
    ),
    "empty spans": (
        override_reconstruction(lambda spans: 1 / spans.diff()[..., 0]),
        "reconstruction",
        "width 0",
    ),
    "non-differentiable mask": (
        override_reconstruction(lambda spans: spans.round().sum(dim=2)),
        "reconstruction",
        "soft mask",
    ),
    "dropout in eval": (
        create_backbone_class(apply_head=apply_dropout_always),
        "repeatable",
        "training=self.training",
    ),
    "unused dropout": (
        create_backbone_class(apply_head=lambda self, features: self.head(features)),
        "dropout",
        "uncertainty",
    ),
    "softmax over batch": (
        override_proposals(scores=lambda proposals: proposals.scores.softmax(dim=0)),
        "batch mates",
        "dim 0",
    ),
    "unmasked word padding": (
        create_backbone_class(
            encode_sentence=lambda self, batch: self.embedding(batch.word_ids).mean(dim=1)
        ),
        "padding",
        "batch.word_mask",
    ),
    "unmasked frame padding": (
        create_backbone_class(encode_video=lambda self, batch: batch.frames.mean(dim=1)),
        "padding",
        "batch.frame_mask",
    ),
    "retained graph": (RetainedGraphBackbone, "deep copy", "Proposals.cache"),
    "closure over layer": (LayerClosureBackbone, "deep copy", "lambda"),
    "unregistered layer": (UnregisteredLayerBackbone, "save and load", "nn.ModuleList"),
    "dataset-sized buffer": (
        DatasetSizedBufferBackbone,
        "save and load",
        "by_row is (12,) in the file",
    ),
    "unsaved argument": (
        create_backbone_class(arguments=None)(gain=2.0),
        "save and load",
        "arguments()",
    ),
    "non-JSON argument": (
        create_backbone_class(arguments=lambda self: {"gain": FIXED_SPANS}),
        "save and load",
        "JSON values",
    ),
    "export changes weights": (
        create_backbone_class(export=lambda self: self.head.reset_parameters()),
        "save and load",
        "export changed",
    ),
    "warp rejected": (WarpRejectingBackbone, "self-training", "warp time"),
}


@pytest.mark.parametrize(
    ("backbone", "check_name", "hint"), INVALID_BACKBONES.values(), ids=INVALID_BACKBONES
)
def test_invalid_backbone_fails_expected_check(backbone, check_name, hint):
    errors = collect_failures(backbone, skip=["learning"])
    assert list(errors) == [check_name]
    assert hint in errors[check_name]


def test_only_learning_check_fails_when_backbone_cannot_learn():
    errors = collect_failures(ValidBackbone())
    assert list(errors) == ["learning"]
    assert "wrong videos" in errors["learning"]


def test_independent_errors_are_reported_together():
    overrides = {
        "apply_head": lambda self, features: self.head(features),
        "encode_video": lambda self, batch: batch.frames.mean(dim=1),
    }
    assert list(collect_failures(create_backbone_class(**overrides))) == ["dropout", "padding"]


def test_result_lists_passed_checks_and_skip_reasons(tiny_datasets):
    result = check_backbone(ValidBackbone(gain=2.0), tiny_datasets[0], skip=["padding"])
    assert set(result.skipped) == {"padding", "reconstruction", "learning"}
    assert {"gradient", "dropout", "deep copy", "save and load"} <= set(result.passed)
    assert "Skipped learning: it is evaluated on the demo data only." in str(result)


def test_check_preserves_backbone_and_rng_state():
    backbone, initial_rng_state = ValidBackbone(), torch.get_rng_state()
    initial_attributes = copy.deepcopy(list(vars(backbone)))
    with torch.no_grad():
        check_backbone(backbone, skip=["learning"])
    assert list(vars(backbone)) == initial_attributes
    assert not backbone.state_dict()
    assert torch.equal(torch.get_rng_state(), initial_rng_state)


def test_misspelled_check_is_rejected():
    with pytest.raises(InputError, match="Did you mean 'dropout'"):
        check_backbone(ValidBackbone(), skip=["dropuot"])
