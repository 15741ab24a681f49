"""The model that a run returns, and the one that each of its checkpoints embeds."""

import copy
import warnings
from typing import Any

import attrs
from torch import nn

from selftrain.core.hooks import HookDispatcher
from selftrain.data.preprocessing import Preparation
from selftrain.errors import PluginError
from selftrain.methods.base import TrainingCheck
from selftrain.models.grounder import Grounder, get_backbone, get_trained_preparation
from selftrain.models.serialization import serialize_model
from selftrain.training.loop import TrainingLoop
from selftrain.training.run_record import BestEpoch, RunRecord, RunSummary
from selftrain.training.validation import INPUT_MODEL_LABEL, has_only_zero_losses
from selftrain.utils.rng import fork_seeded_rng


def create_result_model(loop: TrainingLoop, record: RunRecord, input_model: Any) -> Grounder:
    """Select the best candidate, call `export`, and return the run's `Grounder`."""
    backbone: nn.Module = loop.result_state.backbone
    validation, preparation, best_epoch = loop.validation, loop.model.batcher.preparation, None
    if validation is not None and (best_epoch := validation.best_epoch) is not None:
        metric = validation.metric
        backbone.load_state_dict(best_epoch.weights)
        if (input_candidate := _copy_trained_input(input_model, loop)) is not None:
            with fork_seeded_rng(loop.model.seed, "inspection", device=loop.device):
                scores = validation.compute_scores(Grounder(*input_candidate))
            if scores[metric] > best_epoch.scores[metric]:
                backbone, preparation = input_candidate
                best_epoch = BestEpoch(INPUT_MODEL_LABEL, scores, {})
        text = (
            f"Keeping {best_epoch.label}, at validation {metric} {best_epoch.scores[metric]:.2f}."
        )
        loop.emit("message", text=text)
    summary = _summarize_run(loop, best_epoch, loop.stop_reason)
    if summary.training_check is not None and summary.training_check.metrics:
        formatted_metrics = (
            f"{name} {value:.3g}" for name, value in summary.training_check.metrics.items()
        )
        loop.emit("message", text=f"Label-free check: {', '.join(formatted_metrics)}.")
    with fork_seeded_rng(loop.model.seed, "export", device=loop.device):
        HookDispatcher(backbone, loop.plugins).hook.export()
    return Grounder(backbone, preparation, record.create_model_record(loop.history, summary))


def warn_of_training_failure(loop: TrainingLoop, model: Grounder) -> None:
    """Warn if `model` is untrained or failed the method's check. Call it after saving."""
    provenance = model.preparation.provenance
    messages = [model.record.get("check", {}).get("failure")]
    if _is_before_last_phase(loop):
        messages.append(
            "Training stopped before the backbone's last phase, which trains the network that "
            "predicts. Continue with --resume (resume=True)."
        )
    elif model.record.get("learned_nothing") and provenance.is_untrained and not provenance.encoder:
        messages.append(
            "The model learned nothing and is still untrained: its loss was always 0, or no "
            "epoch improved the validation score. A contrastive loss needs several videos."
        )
    for message in filter(None, messages):
        warnings.warn(message, stacklevel=3)


def serialize_current_model(loop: TrainingLoop, record: RunRecord) -> dict[str, bytes]:
    """Return the files of the best validated model so far, or else of the current one."""
    best_epoch = loop.validation.best_epoch if loop.validation else None
    is_finished = len(loop.history) == len(loop.epochs)
    summary = _summarize_run(loop, best_epoch, None if is_finished else "loaded from a checkpoint")
    try:
        backbone = copy.deepcopy(loop.result_state.backbone)
    except RuntimeError:  # it holds a tensor of the last step's graph; resuming does not need this
        return {}
    if best_epoch is not None:
        backbone.load_state_dict(best_epoch.weights)
    with fork_seeded_rng(loop.model.seed, "export", device=loop.device):
        HookDispatcher(backbone).hook.export()
    model_record = record.create_model_record(loop.history, summary)
    model = Grounder(backbone, loop.model.batcher.preparation, model_record)
    return serialize_model(model.backbone, model.preparation, model.record)


def _summarize_run(
    loop: TrainingLoop, best_epoch: BestEpoch | None, stop_reason: str | None
) -> RunSummary:
    # On a single video, a teacher with a contrastive loss is as untrained as the backbone.
    is_single_video = len(loop.model.data.metadata.video_ids) == 1
    learned_nothing = (
        has_only_zero_losses(loop.history, ignore_teacher=is_single_video)
        or (best_epoch is not None and best_epoch.label == INPUT_MODEL_LABEL)
        or _is_before_last_phase(loop)
    )
    return RunSummary(
        best_epoch, learned_nothing, _run_training_check(loop), stop_reason, loop.epoch_seconds
    )


def _is_before_last_phase(loop: TrainingLoop) -> bool:
    return bool(loop.epochs) and loop.student.phase_index != loop.epochs[-1].phase_index


def _run_training_check(loop: TrainingLoop) -> TrainingCheck | None:
    if loop.method is None or loop.targets is None:
        return None
    with fork_seeded_rng(loop.model.seed, "check"):
        check = loop.method.check_training(loop.targets.to("cpu"))
    if check is None:
        return None
    if not isinstance(check, TrainingCheck):
        raise PluginError(
            f"{type(loop.method).__name__}.check_training returned {type(check).__name__}. Return "
            "selftrain.TrainingCheck or None."
        )
    return attrs.evolve(
        check, metrics={name: float(value) for name, value in check.metrics.items()}
    )


def _copy_trained_input(
    input_model: Any, loop: TrainingLoop
) -> tuple[nn.Module, Preparation] | None:
    """Copy a trained input model in its state before vocabulary growth and `begin_phase`."""
    backbone = get_backbone(input_model)
    if (input_preparation := get_trained_preparation(backbone)) is None:
        return None
    preparation = attrs.evolve(
        loop.model.batcher.preparation,
        vocabulary=input_preparation.vocabulary,
        word_vectors=input_preparation.word_vectors,
    )
    return copy.deepcopy(backbone).to(loop.device), preparation
