"""Checkpoint files and the output directory. The saved keys of a loop's state are defined here."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from selftrain.errors import InputError, PluginError, SelftrainError
from selftrain.methods.base import STUDENT, Targets
from selftrain.models.embedded import CHECKPOINT_FILE, PREVIOUS_CHECKPOINT_FILE
from selftrain.models.migration import upgrade_record
from selftrain.models.serialization import (
    DESCRIPTION_FILE,
    FORMAT_VERSION,
    check_format_version,
    hash_tensors,
    serialize_json,
    serialize_tensors,
)
from selftrain.training.run_record import BestEpoch, RunRecord
from selftrain.utils.filesystem import acquire_lock, write_atomically

if TYPE_CHECKING:
    from selftrain.training.data_module import TrainingData

METRIC_PREFIX = "metric/"  # separates metrics from losses in the accumulated sums


class CorruptedCheckpointError(InputError):
    """A checkpoint file cannot be parsed or fails its checksum."""


class ModelState(NamedTuple):
    """One model's state dict, phase index, step count within the phase, and optimizer states."""

    weights: Mapping[str, Any]
    phase_index: int
    step_count: int
    optimizer_states: list[dict[str, Any]]


class RankState(NamedTuple):
    """The plugin states and buffers of a rank other than 0, which can differ from rank 0's."""

    plugin_states: list[Any]
    buffers: list[Tensor]


@attrs.frozen(eq=False)
class LoopState:
    """The state of a `TrainingLoop`. `auxiliary_states` is empty outside `compute_targets`."""

    models: dict[str, ModelState]
    targets: Targets | None
    history: list[dict[str, Any]]
    step: int
    metric_sums: dict[str, float]
    metric_counts: dict[str, int]
    epoch_seconds: float
    best_epoch: BestEpoch | None
    plugin_states: list[Any]
    other_ranks: list[RankState]
    auxiliary_states: dict[str, LoopState]


# The saved keys of each named tuple, in the order of its fields.
_SAVED_KEYS: dict[type, tuple[str, ...]] = {
    ModelState: ("weights", "phase", "steps", "optimisers"),
    RankState: ("plugins", "buffers"),
    BestEpoch: ("epoch", "scores", "weights"),
}


def _encode_tuple(value: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip(_SAVED_KEYS[type(value)], value, strict=True))


def _decode_tuple[T](tuple_class: type[T], encoded_tuple: Mapping[str, Any]) -> T:
    return tuple_class(*(encoded_tuple[key] for key in _SAVED_KEYS[tuple_class]))


def _encode_loop_state(state: LoopState) -> dict[str, Any]:
    models = {name: _encode_tuple(model) for name, model in state.models.items()}
    return {
        "student": models.pop(STUDENT),
        "teacher": models.pop("teacher", None),
        "other_teachers": models,
        "model_order": list(state.models),
        "targets": state.targets and attrs.asdict(state.targets, recurse=False),
        "history": state.history,
        "step": state.step,
        "tally": {"sums": state.metric_sums, "counts": state.metric_counts},
        "seconds": state.epoch_seconds,
        "best": state.best_epoch and _encode_tuple(state.best_epoch),
        "plugins": state.plugin_states,
        "other_ranks": list(map(_encode_tuple, state.other_ranks)),
        "auxiliary": {
            name: _encode_loop_state(nested_state)
            for name, nested_state in state.auxiliary_states.items()
        },
    }


def _decode_loop_state(encoded_state: Mapping[str, Any]) -> LoopState:
    """Also read the layout of release 0.1.0, which has one teacher and no `extras`."""
    models = {
        key: encoded_state[key] for key in ("student", "teacher") if encoded_state[key] is not None
    }
    models |= encoded_state.get("other_teachers", {})
    targets = None
    if encoded_state["targets"] is not None:
        tensors = dict(encoded_state["targets"])
        weights = tensors.pop("weights" if "weights" in tensors else "student_weights")
        spans, uncertainty = tensors.pop("spans"), tensors.pop("uncertainty")
        targets = Targets(spans, uncertainty, weights, tensors.get("extras", tensors))
    legacy_metric_names = {"self/agreement": f"{METRIC_PREFIX}agreement"}
    sums, counts = (
        {
            legacy_metric_names.get(name, name): value
            for name, value in encoded_state["tally"][key].items()
        }
        for key in ("sums", "counts")
    )
    return LoopState(
        models={
            name: _decode_tuple(ModelState, models[name])
            for name in encoded_state.get("model_order", models)
        },
        targets=targets,
        history=encoded_state["history"],
        step=encoded_state["step"],
        metric_sums=sums,
        metric_counts=counts,
        epoch_seconds=encoded_state["seconds"],
        best_epoch=encoded_state["best"] and _decode_tuple(BestEpoch, encoded_state["best"]),
        plugin_states=encoded_state["plugins"],
        other_ranks=[
            _decode_tuple(RankState, saved_state)
            for saved_state in encoded_state.get("other_ranks", ())
        ],
        auxiliary_states={
            key: _decode_loop_state(saved_state)
            for key, saved_state in encoded_state.get("auxiliary", {}).items()
        },
    )


@attrs.frozen(eq=False)
class Checkpoint:
    """The saved state that a run starts from.

    Attributes:
        path: The run's directory, or the `first_stage` file.
        warnings: Messages about corrupted files that were skipped.
    """

    path: Path
    record: RunRecord
    _loop_state: dict[str, Any]
    is_pretraining_checkpoint: bool = False
    warnings: Sequence[str] = ()

    @classmethod
    def parse(cls, path: Path, content: Mapping[str, Any]) -> Checkpoint:
        """Validate the entries that are read before the backbone is built."""
        match content:
            case {
                "record": {
                    "backbone": {"arguments": dict()},
                    "schedule": dict(),
                    "recipe": dict(),
                    "context": {"device": str()},
                    "data": dict(),
                    "text_encoder": str() | None,
                },
                "run": {"targets": _},
            }:
                return cls(path, RunRecord(content["record"]), content["run"])
        raise InputError(
            f"The content of {path} is incompatible with the checkpoint format: expected valid "
            "entries for record and run. Choose another --out."
        )

    @property
    def can_add_text_encoder(self) -> bool:
        """Whether the run had no text encoder and has not started to compute targets."""
        state, encoder = self._loop_state, self.record.values["text_encoder"]
        return encoder is None and state["targets"] is None and not state.get("auxiliary")

    def add_text_encoder(self, data: TrainingData) -> None:
        """Record the resuming run's encoder, which only auxiliary models will use."""
        self.record.values["text_encoder"] = data.text_encoder
        self.record.values["data"] |= {
            key: value for key, value in data.fingerprint.items() if key.startswith("encoder_")
        }

    def get_preset(self, arguments: Mapping[str, Any], sentences: Sequence[str]) -> str:
        """Return the preset to suggest to a backbone with these constructor `arguments`."""
        context = self.record.values["context"]
        preset = self.record.values["backbone"]["arguments"].get("preset")
        if isinstance(preset, str) and arguments.get("preset") is None:
            return preset
        if "suggested_preset" in context:
            return str(context["suggested_preset"])
        # Release 0.1.0 derived its suggestion from the device and the data, and did not record it.
        if not context["device"].startswith("cuda") or len(sentences) < 5000:
            return "small"
        word_count = sum(len(sentence.split()) for sentence in sentences)
        return "activitynet" if word_count >= 10 * len(sentences) else "charades"

    def pop_loop_state(self) -> LoopState:
        """Return the state and drop the reference, so that it is not kept for the whole run."""
        state = _decode_loop_state(self._loop_state)
        self._loop_state.clear()
        return state


@contextlib.contextmanager
def wrap_restore_errors(source: object) -> Iterator[None]:
    """Convert exceptions from loading the state in `source` to InputError."""
    try:
        yield
    except SelftrainError, MemoryError, torch.OutOfMemoryError:
        raise
    except Exception as error:  # it can fail anywhere in torch, a backbone or a plugin
        raise InputError(
            f"The state in {source} is incompatible with this backbone or its plugins "
            f"({type(error).__name__}: {' '.join(str(error).split())[:300]}). Construct them with "
            "the original arguments, or choose another --out."
        ) from error


def load_pretraining_checkpoint(path: Path | None) -> Checkpoint | None:
    """Return the shared pretraining checkpoint at `path`, or None if it does not exist."""
    if path is None or not path.exists():
        return None
    try:
        return attrs.evolve(
            Checkpoint.parse(path, read_checkpoint(path)), is_pretraining_checkpoint=True
        )
    except CorruptedCheckpointError as error:
        raise InputError(f"{error} Delete the file to repeat pretraining.") from error


def save_pretraining_checkpoint(path: Path, record: RunRecord, state: LoopState) -> None:
    """Write the shared pretraining checkpoint to `path`."""
    write_checkpoint(path, {"record": record.values, "run": _encode_loop_state(state)})


class RunDirectory:
    """The files in a run's output directory: model, checkpoints, reports and pseudo-labels."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model_path = path / "model"
        self.record_path = path / "run.json"
        self.log_path = path / "log.jsonl"
        self.checkpoint_path = path / CHECKPOINT_FILE
        self.previous_checkpoint_path = path / PREVIOUS_CHECKPOINT_FILE
        self.pseudo_labels_path = path / "pseudo_labels.jsonl"

    @contextlib.contextmanager
    def lock(self, resume: bool) -> Iterator[None]:
        """Exclude other runs, and raise if this one would overwrite existing files."""
        with acquire_lock(self.path / ".lock", self.path, "run"):
            self._reject_overwriting(resume)
            yield

    def _reject_overwriting(self, resume: bool) -> None:
        if self.checkpoint_path.exists() or self.previous_checkpoint_path.exists():
            if not resume:
                raise InputError(
                    f"{self.path} already contains a run. Continue it with --resume "
                    "(resume=True), or choose another --out."
                )
            return
        # A run that ended before its first save left an empty log, and no state to preserve.
        is_unsaved = self.log_path.is_file() and self.log_path.stat().st_size == 0
        report_paths = () if is_unsaved else (self.record_path, self.log_path)
        for path in (
            self.model_path,
            self.path / DESCRIPTION_FILE,
            self.pseudo_labels_path,
            *report_paths,
        ):
            if path.exists():
                raise InputError(
                    f"{path} exists, and there is no checkpoint to resume. Choose another --out."
                )

    def load_checkpoint(self) -> Checkpoint | None:
        """Return the latest checkpoint that is not corrupted, or None if none was saved."""
        errors: list[str] = []
        for path in filter(Path.exists, (self.checkpoint_path, self.previous_checkpoint_path)):
            try:
                checkpoint = Checkpoint.parse(self.path, read_checkpoint(path))
            except CorruptedCheckpointError as error:
                errors.append(str(error))
                continue
            if errors:  # otherwise the next save would rotate the corrupted file into the backup
                self.checkpoint_path.replace(self.path / "checkpoint.damaged")
            warnings = [f"{error} Resuming from the previous checkpoint." for error in errors]
            return attrs.evolve(checkpoint, warnings=warnings)
        if errors:
            raise InputError(f"{' '.join(errors)} Restore a copy, or choose another --out.")
        return None

    def save_checkpoint(
        self, record: RunRecord, state: LoopState, model_files: Mapping[str, bytes]
    ) -> None:
        encoded_state = _encode_loop_state(state)
        # A resumed run repeats `compute_targets`, so it needs the other models and the plugins as
        # they were before that call, which is the last epoch's checkpoint.
        last_checkpoint = self.load_checkpoint() if state.auxiliary_states else None
        if last_checkpoint and len(last_checkpoint._loop_state["history"]) == len(state.history):
            encoded_state = last_checkpoint._loop_state | {"auxiliary": encoded_state["auxiliary"]}
        content = {"record": record.values, "run": encoded_state}
        write_checkpoint(self.checkpoint_path, content, self.previous_checkpoint_path, model_files)

    def write_reports(self, record: RunRecord, history: Iterable[Mapping[str, Any]]) -> None:
        """Write log.jsonl and run.json. Resuming needs neither."""
        with write_atomically(self.log_path) as temporary_path:
            temporary_path.write_text(
                "".join(json.dumps(entry) + "\n" for entry in history), encoding="utf-8"
            )
        with write_atomically(self.record_path) as temporary_path:
            temporary_path.write_text(serialize_json(record.values), encoding="utf-8")


def _encode_tree(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Return `value` as a JSON tree, with its tensors moved into `tensors`."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Tensor):
        tensors[str(len(tensors))] = value
        return {"tensor": str(len(tensors) - 1)}
    if isinstance(value, Mapping):  # as pairs, since an optimizer's keys are integers
        return {"dict": [[_encode_tree(part, tensors) for part in pair] for pair in value.items()]}
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return {kind: [_encode_tree(item, tensors) for item in value]}
    if value is None or isinstance(value, str | int | float):
        return value
    raise PluginError(
        f"A checkpoint cannot store a {type(value).__name__}. Return only tensors, numbers, "
        "strings, lists and dicts from state_dict()."
    )


def _decode_tree(value: Any, tensors: dict[str, Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors.pop(content).clone()
    if kind == "dict":
        return {_decode_tree(key, tensors): _decode_tree(item, tensors) for key, item in content}
    items = [_decode_tree(item, tensors) for item in content]
    return items if kind == "list" else tuple(items)


def _bytes_to_tensor(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def write_checkpoint(
    path: Path,
    state: Mapping[str, Any],
    backup_path: Path | None = None,
    model_files: Mapping[str, bytes] | None = None,
) -> None:
    """Write nested `state` atomically as one safetensors file with a checksum.

    Args:
        model_files: The files of a saved model, which `Grounder.load` reads from the checkpoint.
    """
    tensors: dict[str, Tensor] = {}
    tree = _encode_tree(state, tensors)
    tensors |= {name: _bytes_to_tensor(content) for name, content in (model_files or {}).items()}
    tensors["json"] = _bytes_to_tensor(
        json.dumps({"format": FORMAT_VERSION, "state": tree}).encode()
    )
    tensors["sha256"] = _bytes_to_tensor(bytes.fromhex(hash_tensors(tensors)))
    with write_atomically(path, backup_path) as temporary_path:
        temporary_path.write_bytes(serialize_tensors(tensors))


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Read a file from `write_checkpoint`. Raise CorruptedCheckpointError if it is invalid."""
    try:
        tensors = safetensors.torch.load(path.read_bytes())
        if tensors.pop("sha256").numpy().tobytes().hex() != hash_tensors(tensors):
            raise ValueError("checksum mismatch")
        content = json.loads(tensors["json"].numpy().tobytes())
        check_format_version(content["format"], path)
        state = dict(_decode_tree(content["state"], tensors))
        if content["format"] == 1:
            state["record"] = upgrade_record(state["record"])
        return state
    except InputError, OSError, MemoryError:  # none of these means that the file is corrupted
        raise
    except Exception as error:  # safetensors reports corruption with many exception types
        raise CorruptedCheckpointError(f"{path} is corrupted ({str(error)[:200]}).") from error
