"""Running the checks in order, and reporting them."""

import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs
import pluggy
import torch

import selftrain
from selftrain.errors import InputError, PluginError, SelftrainError
from selftrain.testing import copy_checks, feature_rate, proposal_checks, training_checks
from selftrain.testing.fixture import BackboneFixture, CheckNotApplicable
from selftrain.utils.config import format_choices
from selftrain.utils.rng import fork_seeded_rng

CHECKS: Mapping[str, Callable[[BackboneFixture], None]] = {
    "hooks": training_checks.check_hooks,
    "shapes": proposal_checks.check_shapes,
    "loss": training_checks.check_loss,
    "gradient": training_checks.check_gradient,
    "reconstruction": training_checks.check_reconstruction,
    "repeatable": proposal_checks.check_repeatability,
    "dropout": proposal_checks.check_dropout,
    "batch mates": proposal_checks.check_batch_independence,
    "padding": proposal_checks.check_padding,
    "deep copy": copy_checks.check_deep_copy,
    "save and load": copy_checks.check_save_and_load,
    "self-training": training_checks.check_self_training,
    "feature rate": feature_rate.check_feature_rate,
    "learning": training_checks.check_learning,
}
# The later checks depend on these, and would only repeat their errors.
_PREREQUISITE_CHECKS = ("hooks", "shapes", "loss", "repeatable")
_SLOW_CHECKS = ("self-training", "feature rate", "learning")
_LIBRARY_DIRECTORIES = [
    Path(package.__file__ or "").parent for package in (selftrain, torch, pluggy)
]


@attrs.frozen
class Conformance:
    """The result of `check_backbone`. `str()` formats it as a report.

    Attributes:
        passed: The names of the checks that passed.
        skipped: The reason for each skipped check, by name.
    """

    passed: tuple[str, ...]
    skipped: Mapping[str, str]

    def __str__(self) -> str:
        lines = [f"Passed: {', '.join(self.passed) or 'none'}."]
        return "\n".join(
            lines + [f"Skipped {name}: {reason}" for name, reason in self.skipped.items()]
        )


def check_backbone(backbone: Any, data: Any = None, *, skip: Iterable[str] = ()) -> Conformance:
    """Run the conformance checks on a backbone, on the CPU. docs/tutorial.md lists them.

    Args:
        backbone: Any backbone that `SelfTrainer` accepts. It is copied and not modified.
        data: A small dataset to replace the demo data, for a backbone that needs other features.
        skip: The names of checks to omit. "hooks", "shapes", "loss" and "repeatable" are required.

    Returns:
        The passed and skipped checks.

    Raises:
        PluginError: A check failed. The message has one line per failure, with the fix.
        InputError: `skip` names an unknown or required check, or `data` is invalid.
    """
    skip_reasons = dict.fromkeys([skip] if isinstance(skip, str) else skip, "requested by skip=.")
    optional_checks = [name for name in CHECKS if name not in _PREREQUISITE_CHECKS]
    for name in skip_reasons:
        if name not in optional_checks:
            raise InputError(
                f"skip={name!r} is not an optional check. {format_choices(name, optional_checks)}"
            )
    with fork_seeded_rng("conformance"):
        fixture = BackboneFixture(backbone, data)
    passed_checks: list[str] = []
    errors_by_check: dict[str, Exception] = {}
    for name, check in CHECKS.items():
        blocking_checks = [
            failed_name
            for failed_name in errors_by_check
            if failed_name in _PREREQUISITE_CHECKS or name in _SLOW_CHECKS
        ]
        if blocking_checks:
            skip_reasons.setdefault(name, f"fix {blocking_checks[0]} first.")
        if name in skip_reasons:
            continue
        try:
            with fork_seeded_rng("conformance", name), torch.enable_grad():
                check(fixture)
        except CheckNotApplicable as reason:
            skip_reasons[name] = str(reason)
        except Exception as error:  # third-party code can raise any exception
            errors_by_check[name] = error
        else:
            passed_checks.append(name)
    if errors_by_check:
        lines = [f"{type(fixture.unbuilt_backbone).__name__} violates the backbone contract."]
        lines += [f"- {name}: {_format_error(error)}" for name, error in errors_by_check.items()]
        if skip_reasons:
            lines.append(f"Not checked: {', '.join(skip_reasons)}.")
        raise PluginError("\n".join(lines)) from next(iter(errors_by_check.values()))
    return Conformance(tuple(passed_checks), skip_reasons)


def _format_error(error: BaseException) -> str:
    """Return the message. For a third-party exception, include the backbone's file and line."""
    notes = getattr(error, "__notes__", [])
    if isinstance(error, SelftrainError):
        return " ".join([str(error), *notes])
    locations = [
        f" at {frame.filename}:{frame.lineno}"
        for frame in traceback.extract_tb(error.__traceback__)
        if not any(
            Path(frame.filename).is_relative_to(directory) for directory in _LIBRARY_DIRECTORIES
        )
    ]
    text = " ".join(str(error).split()).rstrip(".")
    return " ".join([f"Raised {type(error).__name__}{''.join(locations[-1:])}: {text}.", *notes])
