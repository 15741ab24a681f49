"""The two papers' tables: how each row is trained here, and the scores that the paper reports.

Huang, Yang and Sato, "Weakly Supervised Temporal Sentence Grounding with Uncertainty-Guided
Self-training", CVPR 2023, and Zhong et al.'s SQRT, ECAI 2023.
"""

from collections.abc import Sequence
from typing import Any

import attrs
import tables

from selftrain.experiments.grid import Variant

CHARADES, ACTIVITYNET = "charades", "activitynet"


@attrs.frozen
class ModelConfig:
    """A backbone and its schedule on one dataset. The dataset's name is also the preset."""

    dataset: str
    backbone: str
    epochs: int
    vocabulary_size: int
    rounds: int = 15

    @property
    def settings(self) -> dict[str, Any]:
        backbone_settings: dict[str, Any] = {"vocabulary": self.vocabulary_size}
        if (
            self.backbone == "sqrt"
        ):  # configure its reconstruction branch, which trains for 30 epochs
            backbone_settings = {
                "reconstruction_settings": backbone_settings,
                "reconstruction_length": 30 / 50,
            }
        return {"epochs": self.epochs, "rounds": self.rounds, **backbone_settings}


@attrs.frozen
class PublishedRow:
    label: str
    model: ModelConfig
    recipe: str
    variant: Variant | None
    scores: Sequence[float | None]


@attrs.frozen
class PublishedTable:
    title: str
    metrics: Sequence[str]
    rows: Sequence[PublishedRow]


# Both papers quote the scores of the CPL paper, which trains for 30 epochs. Self-training on
# Charades-STA starts after 15 epochs.
CPL_BACKBONE_ONLY = ModelConfig(CHARADES, "cpl", 30, 1111)
CPL_CHARADES, CPL_ACTIVITYNET = (
    ModelConfig(CHARADES, "cpl", 15, 1111),
    ModelConfig(ACTIVITYNET, "cpl", 30, 8000),
)
CNM_CHARADES, CNM_ACTIVITYNET = (
    ModelConfig(CHARADES, "cnm", 50, 1111),
    ModelConfig(ACTIVITYNET, "cnm", 30, 8000),
)
SQRT_CHARADES, SQRT_ACTIVITYNET = (
    ModelConfig(CHARADES, "sqrt", 50, 1111),
    ModelConfig(ACTIVITYNET, "sqrt", 50, 8000),
)
# On Charades-STA WSTAN is published on VGG features, so that row is omitted.
WSTAN_ACTIVITYNET = ModelConfig(ACTIVITYNET, "wstan", 100, 20000)

_HIGHER_OVERLAP_VARIANT = Variant("overlap-0.1", {"overlap": 0.1}, "sqrt", "backbone")
_VARIANTS = {
    variant.name: variant
    for variant in (*tables.CPL_VARIANTS, *tables.SQRT_VARIANTS, _HIGHER_OVERLAP_VARIANT)
}
_R1_METRICS = ("R1@0.3", "R1@0.5", "R1@0.7")
_R5_METRICS = ("R5@0.3", "R5@0.5", "R5@0.7")


def _create_rows(
    model: ModelConfig, rows: Sequence[tables.Row], *scores: Sequence[float | None]
) -> list[PublishedRow]:
    return [
        PublishedRow(
            label,
            CPL_BACKBONE_ONLY if (model, recipe) == (CPL_CHARADES, "backbone") else model,
            recipe,
            _VARIANTS[variant] if variant else None,
            row_scores,
        )
        for (label, recipe, variant), row_scores in zip(rows, scores, strict=True)
    ]


def _create_backbone_row(model: ModelConfig, *scores: float | None) -> PublishedRow:
    return PublishedRow(model.backbone.upper(), model, "backbone", None, scores)


_CPL_SCORES, _SELF_TRAINING_SCORES = (66.40, 49.24, 22.39, 43.48), (69.16, 52.18, 23.94, 45.20)
_MEAN_TEACHER_SCORES, _SQRT_SCORES = (65.17, 32.55, 11.40, 39.31), (71.31, 52.34, 25.14, 46.39)

TABLES = [
    PublishedTable(
        "Self-training, Table 1: Charades-STA",
        (*_R1_METRICS, "mIoU"),
        [
            _create_backbone_row(CNM_CHARADES, 60.04, 35.15, 14.95, 38.11),
            *_create_rows(
                CPL_CHARADES,
                tables.CPL_TABLE_1,
                _CPL_SCORES,
                (56.46, 38.47, 17.64, 36.78),
                (67.35, 50.09, 23.75, 44.39),
                _MEAN_TEACHER_SCORES,
                _SELF_TRAINING_SCORES,
            ),
        ],
    ),
    PublishedTable(
        "Self-training, Table 2: ActivityNet Captions. CPL's scores are the paper's replication",
        ("R1@0.1", "R1@0.3", "R1@0.5", "mIoU"),
        [
            _create_backbone_row(WSTAN_ACTIVITYNET, 79.78, 52.45, 30.01, None),
            _create_backbone_row(CNM_ACTIVITYNET, 79.74, 54.61, 30.26, 36.59),
            *_create_rows(
                CPL_ACTIVITYNET,
                tables.CPL_TABLE_1,
                (81.14, 53.99, 29.38, 35.55),
                (78.52, 51.32, 28.69, 34.53),
                (82.53, 54.90, 30.19, 36.87),
                (79.50, 52.20, 28.03, 34.92),
                (82.10, 58.07, 36.91, 41.02),
            ),
        ],
    ),
    PublishedTable(
        "Self-training, Table 3: Charades-STA",
        (*_R1_METRICS, "mIoU"),
        _create_rows(
            CPL_CHARADES,
            tables.CPL_TABLE_3,
            _CPL_SCORES,
            (61.59, 44.93, 19.85, 40.24),
            (64.85, 48.29, 22.70, 42.75),
            _MEAN_TEACHER_SCORES,
            (66.02, 39.68, 14.44, 40.43),
            (68.62, 48.89, 21.88, 42.88),
            (68.24, 48.80, 22.07, 43.39),
            _SELF_TRAINING_SCORES,
        ),
    ),
    PublishedTable(
        "Self-training, Table 4: Charades-STA",
        _R1_METRICS[:2],
        _create_rows(
            CPL_CHARADES,
            tables.CPL_TABLE_4,
            *(
                _CPL_SCORES[:2],
                (68.02, 51.49),
                (68.59, 51.39),
                (66.44, 49.73),
                _SELF_TRAINING_SCORES[:2],
            ),
        ),
    ),
    PublishedTable(
        "Self-training, Table 4: ActivityNet Captions",
        _R1_METRICS[:2],
        _create_rows(
            CPL_ACTIVITYNET,
            tables.CPL_TABLE_4,
            *((53.99, 29.38), (54.40, 31.13), (54.83, 30.15), (56.96, 34.06), (58.07, 36.91)),
        ),
    ),
    PublishedTable(
        "Self-training, Table 5: Charades-STA",
        ("R1@0.3", *_R5_METRICS),
        _create_rows(
            CPL_CHARADES,
            tables.CPL_TABLE_1[::2],
            (66.40, 96.99, 84.71, 52.37),
            (67.35, 97.37, 85.40, 52.74),
            (69.16, 96.96, 84.86, 52.58),
        ),
    ),
    PublishedTable(
        "SQRT, Table 1: Charades-STA",
        (*_R1_METRICS, *_R5_METRICS),
        [
            _create_backbone_row(CPL_BACKBONE_ONLY, *_CPL_SCORES[:3], 96.99, 84.71, 52.37),
            _create_backbone_row(SQRT_CHARADES, *_SQRT_SCORES[:3], 96.2, 85.56, 53.93),
        ],
    ),
    PublishedTable(
        "SQRT, Table 2: ActivityNet Captions",
        (*_R1_METRICS, *_R5_METRICS),
        [
            _create_backbone_row(WSTAN_ACTIVITYNET, 52.45, 30.01, 11.77, 79.38, 63.42, 39.29),
            _create_backbone_row(CPL_ACTIVITYNET, 55.73, 31.37, 13.57, 63.05, 41.13, 22.13),
            *_create_rows(
                SQRT_ACTIVITYNET,
                [
                    ("SQRT (λ=0.06)", "backbone", None),
                    ("SQRT (λ=0.1)", "backbone", _HIGHER_OVERLAP_VARIANT.name),
                ],
                (53.15, 33.42, 18.18, 70.68, 54.53, 33.95),
                (50.43, 27.55, 15.90, 78.42, 63.45, 43.05),
            ),
        ],
    ),
    PublishedTable(
        "SQRT, Table 3: NOT COMPARABLE. The paper evaluates on a subset of val_2, not on all of it",
        (*_R1_METRICS, "mIoU"),
        _create_rows(
            SQRT_ACTIVITYNET,
            tables.SQRT_TABLES[3],
            (57.80, 28.88, 11.03, 36.45),
            (53.91, 33.98, 17.49, 36.22),
            (54.29, 35.79, 22.12, 38.90),
        ),
    ),
    *(
        PublishedTable(
            f"SQRT, Table {number}: Charades-STA",
            (*_R1_METRICS, "mIoU"),
            _create_rows(SQRT_CHARADES, tables.SQRT_TABLES[number], *scores, _SQRT_SCORES),
        )
        for number, scores in {
            4: [(69.98, 51.23, 24.48, 45.63), (68.43, 49.81, 24.57, 44.84)],
            5: [(37.43, 26.60, 11.43, 25.62), (66.78, 48.01, 23.53, 43.73)],
            6: [
                (69.54, 49.78, 22.42, 45.28),
                (69.60, 50.41, 22.55, 45.04),
                (68.97, 49.49, 23.72, 45.24),
            ],
        }.items()
    ),
]
