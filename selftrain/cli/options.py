"""Options that several commands share. A parameter typed as a group expands to its fields."""

import contextlib
import functools
import gc
import inspect
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import attrs
from typer import Argument, Option

from selftrain.errors import InputError
from selftrain.io.text_files import disable_gc

if TYPE_CHECKING:
    from selftrain import Convention, GroundingDataset

TRAIN_HELP = "Training annotations: (video, sentence) rows."
FEATURES_HELP = "A feature file or directory. Repeat for each stream."

Model = Annotated[Path, Argument(help="A saved model, or a run's --out.")]
AnnotationFile = Annotated[
    Path, Option("--annotations", help="Annotations: (video, sentence) rows.")
]
ValidationFile = Annotated[
    Path | None, Option(help="Validation annotations; select the best epoch.")
]
Durations = Annotated[list[Path] | None, Option(help="A CSV of video durations. Repeatable.")]
Layout = Annotated[str | None, Option(help="The annotation format. Default: auto-detected.")]
SecondsPerFeature = Annotated[
    float | None, Option(help="Feature stride, to derive missing durations.")
]
TextFeatures = Annotated[Path | None, Option(help="Precomputed text features, by qid.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
Epochs = Annotated[int | None, Option(help="Pretraining epochs, with the backbone loss.")]
Rounds = Annotated[int | None, Option(help="Self-training rounds; 0 disables self-training.")]
TextEncoderPath = Annotated[str | None, Option(help="The text encoder's path, if it has moved.")]
Metrics = Annotated[list[str] | None, Option(help="Add an installed metric. Repeatable.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: cuda if available.")]
BackboneClass = Annotated[
    str | None, Option(help="module:Class, if the model's backbone is not an installed plugin.")
]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a setting. Repeatable.")
]


@attrs.frozen(slots=False)
class DataOptions:
    """The arguments of `GroundingDataset` besides its annotations."""

    features: Annotated[list[Path] | None, Option(help=FEATURES_HELP)]
    durations: Durations = None
    layout: Layout = None
    seconds_per_feature: SecondsPerFeature = None
    text_features: TextFeatures = None

    def open_dataset(self, annotations: Path) -> GroundingDataset:
        from selftrain import GroundingDataset

        kwargs = {name: getattr(self, name) for name in attrs.fields_dict(DataOptions)}
        return GroundingDataset(annotations, **kwargs)


@attrs.frozen
class ScoringOptions:
    """The arguments of `Convention`."""

    strict: Annotated[bool, Option("--strict", help="Require IoU > threshold, not >=.")] = False
    clip_labels: Annotated[bool, Option("--clip-labels", help="Clip labels to the video.")] = False
    clip_predictions: Annotated[
        bool, Option("--clip-predictions", help="Clip predictions to the video.")
    ] = False
    nms: Annotated[float | None, Option(help="IoU threshold of non-maximum suppression.")] = None

    def create_convention(self) -> Convention:
        from selftrain import Convention

        return Convention(**attrs.asdict(self))


@attrs.frozen(kw_only=True, slots=False)
class TrainerOptions:
    """The keyword arguments that both `SelfTrainer` and `compare` take."""

    preset: Annotated[
        str | None,
        Option(help="small, charades or activitynet. Default: small, or the checkpoint's."),
    ] = None
    epochs: Epochs = None
    rounds: Rounds = None
    batch_size: Annotated[int | None, Option(help="Rows per batch. Default: the preset's.")] = None
    word_vectors: Annotated[Path | None, Option(help="A GloVe or word2vec text file.")] = None
    text_encoder: Annotated[
        str | None, Option(help="A Hugging Face text encoder in the features' embedding space.")
    ] = None
    plugin: Annotated[list[str] | None, Option(help="Activate an installed plugin.")] = None
    device: Device = None

    def get_trainer_kwargs(self) -> dict[str, Any]:
        kwargs = {name: getattr(self, name) for name in attrs.fields_dict(TrainerOptions)}
        return {"plugins": kwargs.pop("plugin") or (), **kwargs}


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` for typer, with a parameter for each field of its attrs-typed parameters."""
    parameters = inspect.signature(command).parameters
    group_classes = {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if attrs.has(parameter.annotation)
    }

    @functools.wraps(command)
    def call_with_groups(**kwargs: Any) -> None:
        for name, group_class in group_classes.items():
            kwargs[name] = group_class(
                **{field: kwargs.pop(field) for field in attrs.fields_dict(group_class)}
            )
        command(**kwargs)

    expanded_parameters: list[inspect.Parameter] = []
    for name, parameter in parameters.items():
        fields = (
            inspect.signature(group_classes[name]).parameters.values()
            if name in group_classes
            else [parameter]
        )
        expanded_parameters += (field.replace(kind=field.KEYWORD_ONLY) for field in fields)
    vars(call_with_groups)["__signature__"] = inspect.Signature(expanded_parameters)
    return call_with_groups


@contextlib.contextmanager
def exempt_imports_from_gc() -> Iterator[None]:
    """Exempt the block's first import of torch from garbage collection, which saves 0.3 s."""
    is_first_import = "torch" not in sys.modules
    with disable_gc():
        yield
        if is_first_import:
            gc.freeze()


def validate_output_path(path: Path, input_paths: Iterable[Path], overwrite: bool) -> None:
    """Raise `InputError` if --out is a directory or an input, or exists without `overwrite`."""
    if not path.exists():
        return
    if path.is_dir():
        raise InputError(f"--out {path} is a directory. Pass the path of a file.")
    if any(input_path.exists() and path.samefile(input_path) for input_path in input_paths):
        raise InputError(
            f"--out {path} is an input of this command and would be overwritten. "
            "Choose another path."
        )
    if not overwrite:
        raise InputError(f"--out {path} already exists. Choose another path, or pass --overwrite.")


def parse_overrides(overrides: Iterable[str] | None) -> dict[str, Any]:
    """Parse KEY=VALUE strings. A value that is not valid JSON is kept as a string."""
    settings = {}
    for text in overrides or ():
        key, separator, value = (part.strip() for part in text.partition("="))
        if not key or not separator:
            raise InputError(f"Invalid --set {text!r}: expected KEY=VALUE, such as dropout=0.2.")
        python_literals = {"True": "true", "False": "false", "None": "null"}
        try:
            settings[key] = json.loads(python_literals.get(value, value))
        except ValueError, RecursionError:
            settings[key] = value
    return settings
