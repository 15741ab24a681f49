"""The record of a run, which run.json, checkpoints and model.json store, and its saved keys."""

import json
import platform
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
import torch
from torch import nn

from selftrain import __version__
from selftrain.core.hooks import HookDispatcher
from selftrain.methods.base import PRETRAINING_SETTINGS, TrainingCheck
from selftrain.models.factory import describe_backbone
from selftrain.models.migration import fill_missing_settings

if TYPE_CHECKING:
    from selftrain.training.data_module import BuiltModel
    from selftrain.training.run_config import RunConfig

DEFAULT_METRIC = "mIoU"
_MAX_LISTED_DIFFERENCES = 6
_DEFAULT_OPTIONS = {"ordered": False, "selection_metric": DEFAULT_METRIC}  # 0.1.0 has neither


class BestEpoch(NamedTuple):
    """The label, validation scores and state dict of the epoch with the best score so far."""

    label: str
    scores: dict[str, float]
    weights: Mapping[str, Any]


class RunSummary(NamedTuple):
    """What a run's result records in addition to the run's inputs."""

    best_epoch: BestEpoch | None
    learned_nothing: bool
    training_check: TrainingCheck | None
    stop_reason: str | None
    unfinished_epoch_seconds: float


@attrs.frozen
class RunRecord:
    """The content of run.json: every input that determines the result, plus "context" metadata."""

    values: dict[str, Any]

    @classmethod
    def create(cls, config: RunConfig, model: BuiltModel, suggested_preset: str) -> RunRecord:
        data, arguments = model.data, HookDispatcher(model.backbone).arguments()
        versions = {"selftrain": __version__, "torch": str(torch.__version__)}
        values = {
            "backbone": describe_backbone(model.backbone) | {"arguments": arguments},
            "schedule": attrs.asdict(model.schedule),
            "recipe": config.method_settings,
            "method": config.method_reference,
            "seed": model.seed,
            "ordered": config.is_ordered,
            "selection_metric": config.selection_metric,
            "early_stopping_epochs": config.early_stopping_epochs,
            "processes": model.distributed.world_size,
            "plugins": [type(plugin).__qualname__ for plugin in config.plugins],
            "text_encoder": data.text_encoder,
            "extractor": data.metadata.extractor,
            "data": data.fingerprint
            | {
                "word_vectors": model.word_vector_digest,
                "drop_last": data.drop_last,
                "own_sampler": data.custom_batch_sampler is not None,
            },
            "context": {
                "recipe": config.recipe_name,
                "device": str(data.device),
                "threads": torch.get_num_threads(),
                "versions": versions | {"python": platform.python_version()},
                "suggested_preset": suggested_preset,
            },
        }
        return cls(values)

    @property
    def backbone_names(self) -> set[str]:
        """The backbone's class path and its registered name, if it has one."""
        return set(filter(None, map(self.values["backbone"].get, ("name", "class"))))

    @property
    def backbone_arguments(self) -> dict[str, Any]:
        return dict(self.values["backbone"]["arguments"])

    @property
    def schedule(self) -> dict[str, Any]:
        return dict(self.values["schedule"])

    @property
    def recipe_settings(self) -> dict[str, Any]:
        return dict(self.values["recipe"])

    @property
    def recipe_name(self) -> str:
        """The string that selected the recipe, or "" for an object or a class."""
        return str(self.values["context"].get("recipe") or "")

    @property
    def round_count(self) -> int:
        return int(self.values["schedule"]["rounds"])

    @property
    def initial_weights_digest(self) -> str | None:
        digest: str | None = self.values["context"].get("initial_weights")
        return digest

    def with_initial_weights(self, digest: str) -> RunRecord:
        context = self.values["context"] | {"initial_weights": digest}
        return RunRecord(self.values | {"context": context})

    def with_inputs(
        self, data_paths: Mapping[str, Any], trained_digests: Iterable[str]
    ) -> RunRecord:
        """Add the data's paths, and the digests of the trained modules that the run starts from."""
        trained_model = " ".join(trained_digests) or None
        return RunRecord(self.values | {"files": dict(data_paths), "trained_model": trained_model})

    def with_defaults(self, backbone: nn.Module, method_defaults: Mapping[str, Any]) -> RunRecord:
        values = fill_missing_settings(self.values, backbone, method_defaults)
        return RunRecord(_DEFAULT_OPTIONS | values)

    def create_model_record(
        self, history: Sequence[Mapping[str, Any]], summary: RunSummary
    ) -> dict[str, Any]:
        """Return the record of the run's result, which model.json stores."""
        record = self.values | {
            "seconds": sum(entry["seconds"] for entry in history)
            + summary.unfinished_epoch_seconds,
            "last_epoch": history[-1]["label"] if history else None,
        }
        if summary.best_epoch is not None:
            record |= {
                "best_epoch": summary.best_epoch.label,
                "validation": summary.best_epoch.scores,
            }
        if summary.training_check is not None:
            record["check"] = attrs.asdict(summary.training_check)
        if summary.stop_reason is not None:
            record["stopped"] = summary.stop_reason
        return record | ({"learned_nothing": True} if summary.learned_nothing else {})

    def describe_differences(self, other: RunRecord, *, pretraining_only: bool = False) -> str:
        """Return what prevents resuming this run as `other`, or "". `rounds` may differ."""
        compared_records = []
        for values in (self.values, other.values):
            values = values | {"context": None, "files": None}
            values["schedule"] = values["schedule"] | {"rounds": None}
            if pretraining_only:
                schedule = {key: values["schedule"][key] for key in PRETRAINING_SETTINGS}
                values |= {"recipe": None, "method": None, "schedule": schedule}
                if values["data"]["validation"] is None:
                    values["ordered"] = None
            else:
                values["early_stopping_epochs"] = None
            compared_records.append(values)
        old_values, new_values = compared_records
        for key in ("backbone", "method"):
            # A class may move while its entry point stays, or become registered later.
            old_class_record = old_values.get(key) or {}
            new_class_record = new_values.get(key) or {}
            if any(
                old_class_record.get(field)
                and old_class_record[field] == new_class_record.get(field)
                for field in ("name", "class")
            ):
                ignored_fields = dict.fromkeys(("name", "package", "class"))
                old_values[key] = old_class_record | ignored_fields
                new_values[key] = new_class_record | ignored_fields
        differences = find_differences(old_values, new_values)
        if (omitted_count := len(differences) - _MAX_LISTED_DIFFERENCES) > 0:
            differences[_MAX_LISTED_DIFFERENCES:] = [f"and {omitted_count} more"]
        return "; ".join(differences)


def find_differences(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> list[str]:
    """Describe each value that differs between two nested mappings."""
    differences = []
    for key in {**old, **new}:
        old_value, new_value = old.get(key), new.get(key)
        if isinstance(old_value, Mapping) and isinstance(new_value, Mapping):
            differences += find_differences(old_value, new_value, f"{prefix}{key}.")
        elif json.dumps(old_value) != json.dumps(new_value) and old_value != new_value:
            differences.append(f"{prefix}{key} was {old_value!r} and is now {new_value!r}")
    return differences
