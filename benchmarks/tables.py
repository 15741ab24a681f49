"""The settings of each ablation row of the two papers, and Markdown rendering of tables."""

from collections.abc import Sequence

from selftrain.experiments.grid import Variant
from selftrain.experiments.reports.tables import Table

# A row is its label in the paper, its recipe and its variant.
Row = tuple[str, str, str | None]

CPL_VARIANTS = (
    Variant("no-u", {"weighting": "none"}, "cpl", "paper"),
    Variant("no-reconstruction", {"recipe.reconstruction": False}, "cpl", "paper"),
    *(Variant(letter, {"views": letter}, "cpl", "paper") for letter in "VMD"),
)
CPL_TABLE_1: Sequence[Row] = (
    ("CPL", "backbone", None),
    ("CPL (aug)", "backbone", None),
    ("CPL + aug", "augment", None),
    ("CPL + MT", "mean-teacher", None),
    ("CPL + Ours", "paper", None),
)
CPL_TABLE_3: Sequence[Row] = (
    ("Backbone alone", "backbone", None),
    ("Pseudo label", "pseudo-label", None),
    ("Pseudo label + u", "pseudo-label-u", None),
    ("Mean Teacher", "mean-teacher", None),
    ("Mean Teacher + u", "mean-teacher-u", None),
    ("w/o u", "paper", "no-u"),
    ("w/o L_rank, L_rec", "paper", "no-reconstruction"),
    ("Ours full", "paper", None),
)
CPL_TABLE_4: Sequence[Row] = (
    ("none", "backbone", None),
    *((letter, "paper", letter) for letter in "VMD"),
    ("V, M and D", "paper", None),
)

GUIDED_VARIANTS = tuple(
    Variant(name, settings, "cpl", "guided")
    for name, settings in {
        "no-overlap": {"overlap_weight": 0},
        "no-coverage": {"coverage_weight": 0},
        "no-choice": {"choice_weight": 0},
        "no-reconstruction": {"reconstruction_weight": 0},
        "no-overlap-or-choice": {"overlap_weight": 0, "choice_weight": 0},
        "unweighted": {"weighting": "none"},
    }.items()
)

MATCH_VARIANTS = tuple(
    Variant(f"no-{name}", settings, "match", "backbone")
    for name, settings in {
        "whole-video-epoch": {"whole_video_epochs": 0},
        "stems": {"stem": 99},
        "dropout": {"dropout": 0},
        "large-epsilon": {"epsilon": 1e-8},
        "scenery": {"scenery": 0},
        "feedback": {"feedback": 0},
        "noise-margin": {"noise_margin": 0},
        "cuts": {"cuts": 0},
        "doubt": {"doubt": 0},
    }.items()
)

SQRT_VARIANTS = tuple(
    Variant(name, settings, "sqrt", "backbone")
    for name, settings in {
        "rec-only": {"variant": "rec-only"},
        "rec-grounding": {"variant": "rec-grounding"},
        "random": {"hiding": "random"},
        "nouns": {"hiding": "nouns"},
        "no-pseudo-labels": {"intra_weight": 0},
        "no-inter": {"inter_weight": 0},
        "no-interaction": {"interaction": "none"},
        "product": {"interaction": "product"},
        "non-local": {"interaction": "non-local"},
    }.items()
)
SQRT_TABLES: dict[int, Sequence[Row]] = {
    number: [(label, "backbone", variant) for label, variant in rows.items()]
    for number, rows in {
        3: {"Rec-only": "rec-only", "Rec-grounding": "rec-grounding", "SQRT": None},
        4: {"Random mask": "random", "Mask nouns": "nouns", "Key words mining": None},
        5: {
            "w/o pseudo labels": "no-pseudo-labels",
            "w/o inter-sample contrast": "no-inter",
            "Full": None,
        },
        6: {
            "w/o enhanced": "no-interaction",
            "Hadamard product": "product",
            "NLB": "non-local",
            "product+concat": None,
        },
    }.items()
}


def list_recipes(*tables: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(recipe for rows in tables for _, recipe, _ in rows))


def get_evaluation_input(label: str) -> str:
    """Return the key of `Result.summaries` for a row. "CPL (aug)" is tested on strong views."""
    return "augmented input" if label == "CPL (aug)" else "test"


def render_markdown(table: Table) -> str:
    rows = (table.header, ["---"] * len(table.header), *table.rows)
    return f"{table.title}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)
