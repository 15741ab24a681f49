"""End-to-end time at the published sizes, on synthetic files: `pytest benchmarks -k files`.

All startup costs except imports are included. There are far fewer rows and epochs than published,
which favors the baselines, since they have less startup work.
"""

import functools
import json

import pytest
import torch

from benchmarks.plain.cnm import PlainCNM
from benchmarks.plain.cpl import PlainCPL
from benchmarks.plain.cpl_cases import (
    DEVICE,
    VOCABULARY_SIZE,
    create_word_vectors,
    require_precision,
)
from benchmarks.plain.file_cases import (
    ON_GPU,
    iterate_published_batches,
    load_dataset,
    time_in_subprocess,
    train_baseline,
    write_synthetic_dataset,
)
from benchmarks.plain.self_training import create_plain_round_fn
from benchmarks.plain.sqrt import PlainGrounding
from benchmarks.plain.wstan import PlainWSTAN
from selftrain import DataSpec, Grounder, SelfTrainer
from selftrain.io.predictions import write_predictions
from selftrain_backbones.cnm import CNM
from selftrain_backbones.cpl import CPL
from selftrain_backbones.sqrt import SQRT
from selftrain_backbones.sqrt.grounding import GroundingBranch
from selftrain_backbones.wstan import WSTAN

EPOCHS, SQRT_EPOCHS = 3, 5


@pytest.fixture(params=["float32", "bfloat16"])
def use_bfloat16(request):
    return require_precision(request.param)


def create_dataset_fixture(cpu_row_count, gpu_row_count, **dataset_options):
    @pytest.fixture(scope="module")
    def dataset_directory(tmp_path_factory):
        row_count = gpu_row_count if ON_GPU else cpu_row_count
        return write_synthetic_dataset(
            tmp_path_factory.mktemp("synthetic"), row_count, **dataset_options
        )

    return dataset_directory


small_data_directory, medium_data_directory, large_data_directory = (
    create_dataset_fixture(64, 1536),
    create_dataset_fixture(256, 6144),
    create_dataset_fixture(1024, 6144),
)
# With one sentence per video, the baseline computes no padding sentences.
wstan_data_directory = create_dataset_fixture(64, 512, rows_per_video=1, feature_dim=4096)


@pytest.fixture(scope="module")
def model_directory(medium_data_directory, tmp_path_factory):
    """A directory with an untrained CPL in both formats. The weights do not affect timing."""
    directory, word_vectors_path = (
        tmp_path_factory.mktemp("saved"),
        medium_data_directory / "vectors.txt",
    )
    trainer = SelfTrainer(
        CPL("charades"), epochs=0, rounds=0, word_vectors=word_vectors_path, quiet=True
    )
    trainer.fit(load_dataset(medium_data_directory)).save(directory)
    torch.save(PlainCPL(create_word_vectors()).state_dict(), directory / "plain.pt")
    return directory


def load_plain_cpl(model_directory):
    model = PlainCPL(create_word_vectors())
    model.load_state_dict(torch.load(model_directory / "plain.pt"))
    return model.to(DEVICE)


def fit_backbone(
    backbone,
    data_directory,
    output_directory,
    use_bfloat16,
    recipe="backbone",
    views="",
    **trainer_options,
):
    settings = {"bfloat16": use_bfloat16, "views": views}
    trainer = SelfTrainer(
        backbone,
        recipe=recipe,
        settings=settings,
        out=output_directory,
        quiet=True,
        **trainer_options,
    )
    trainer.fit(load_dataset(data_directory))


def run_plain_training(backbone_class, batch_size, data_directory, output_directory):
    model = backbone_class(create_word_vectors()).to(DEVICE)
    train_baseline(
        model,
        model.create_step_fn(),
        lambda: iterate_published_batches(data_directory, batch_size),
        EPOCHS,
        output_directory,
    )


def run_training(backbone_class, data_directory, output_directory, use_bfloat16):
    fit_backbone(
        backbone_class("charades"),
        data_directory,
        output_directory,
        use_bfloat16,
        epochs=EPOCHS,
        word_vectors=data_directory / "vectors.txt",
    )


def create_benchmark_param(name, *values):
    return pytest.param(*values, id=name, marks=pytest.mark.benchmark(group=f"{name} from files"))


@pytest.mark.parametrize(
    ("backbone_class", "batch_size"),
    [create_benchmark_param("CPL", PlainCPL, 32), create_benchmark_param("CNM", PlainCNM, 128)],
)
def test_plain_training_speed(
    benchmark, backbone_class, batch_size, medium_data_directory, tmp_path
):
    time_in_subprocess(
        benchmark, run_plain_training, backbone_class, batch_size, medium_data_directory, tmp_path
    )


@pytest.mark.parametrize(
    "backbone_class", [create_benchmark_param("CPL", CPL), create_benchmark_param("CNM", CNM)]
)
def test_training_speed(benchmark, backbone_class, medium_data_directory, tmp_path, use_bfloat16):
    time_in_subprocess(
        benchmark, run_training, backbone_class, medium_data_directory, tmp_path, use_bfloat16
    )


def run_plain_prediction(model_directory, data_directory, output_directory):
    model = load_plain_cpl(model_directory).eval()
    with (output_directory / "predictions.jsonl").open("w") as file:
        for batch in iterate_published_batches(data_directory, shuffle=False):
            file.writelines(json.dumps(spans) + "\n" for spans in model.predict(batch).tolist())


def run_prediction(model_directory, data_directory, output_directory):
    write_predictions(
        output_directory / "predictions.jsonl",
        Grounder.load(model_directory).predict_dataset(load_dataset(data_directory)),
    )


@pytest.mark.benchmark(group="CPL prediction from files")
def test_plain_prediction_speed(benchmark, model_directory, large_data_directory, tmp_path):
    time_in_subprocess(
        benchmark, run_plain_prediction, model_directory, large_data_directory, tmp_path
    )


@pytest.mark.benchmark(group="CPL prediction from files")
def test_prediction_speed(benchmark, model_directory, large_data_directory, tmp_path):
    time_in_subprocess(benchmark, run_prediction, model_directory, large_data_directory, tmp_path)


def run_plain_self_training(model_directory, data_directory, output_directory):
    model = load_plain_cpl(model_directory)
    train_baseline(
        model,
        create_plain_round_fn(model),
        lambda: iterate_published_batches(data_directory),
        1,
        output_directory,
    )


def run_self_training(model_directory, data_directory, output_directory, use_bfloat16):
    # Neither implementation drops words, so both see sentences of the same length.
    fit_backbone(
        Grounder.load(model_directory),
        data_directory,
        output_directory,
        use_bfloat16,
        "paper",
        "VM",
        epochs=0,
        rounds=1,
    )


@pytest.mark.benchmark(group="CPL round from files")
def test_plain_round_speed(benchmark, model_directory, small_data_directory, tmp_path):
    time_in_subprocess(
        benchmark, run_plain_self_training, model_directory, small_data_directory, tmp_path
    )


@pytest.mark.benchmark(group="CPL round from files")
def test_round_speed(benchmark, model_directory, small_data_directory, tmp_path, use_bfloat16):
    time_in_subprocess(
        benchmark, run_self_training, model_directory, small_data_directory, tmp_path, use_bfloat16
    )


def train_plain_wstan(data_directory, output_directory):
    weight_source = WSTAN("charades")
    weight_source.build(DataSpec(4096, VOCABULARY_SIZE, create_word_vectors()))
    model = PlainWSTAN(weight_source).to(DEVICE)
    del weight_source  # exclude it from the baseline's peak memory
    iterate_batches = functools.partial(
        iterate_published_batches, data_directory, frame_count=256, tag_parts_of_speech=False
    )
    train_baseline(model, model.create_step_fn(), iterate_batches, 1, output_directory)


def train_wstan(data_directory, output_directory, use_bfloat16):
    backbone = WSTAN("charades", complementary_after=0)
    fit_backbone(
        backbone,
        data_directory,
        output_directory,
        use_bfloat16,
        epochs=1,
        word_vectors=data_directory / "vectors.txt",
    )


@pytest.mark.benchmark(group="WSTAN from files")
def test_plain_wstan_speed(benchmark, wstan_data_directory, tmp_path):
    time_in_subprocess(benchmark, train_plain_wstan, wstan_data_directory, tmp_path)


@pytest.mark.benchmark(group="WSTAN from files")
def test_wstan_speed(benchmark, wstan_data_directory, tmp_path, use_bfloat16):
    time_in_subprocess(benchmark, train_wstan, wstan_data_directory, tmp_path, use_bfloat16)


def train_plain_sqrt(model_directory, data_directory, output_directory):
    weight_source = GroundingBranch(
        SQRT("charades").settings, DataSpec(1024, VOCABULARY_SIZE, create_word_vectors())
    )
    model = PlainGrounding(weight_source).to(DEVICE)
    step_fn = model.create_step_fn(load_plain_cpl(model_directory))
    train_baseline(
        model,
        step_fn,
        lambda: iterate_published_batches(data_directory),
        SQRT_EPOCHS,
        output_directory,
    )


def train_sqrt(model_directory, data_directory, output_directory, use_bfloat16):
    fit_backbone(
        SQRT("charades", Grounder.load(model_directory)),
        data_directory,
        output_directory,
        use_bfloat16,
        epochs=SQRT_EPOCHS,
    )


@pytest.mark.benchmark(group="SQRT's second stage from files")
def test_plain_sqrt_speed(benchmark, model_directory, medium_data_directory, tmp_path):
    time_in_subprocess(
        benchmark, train_plain_sqrt, model_directory, medium_data_directory, tmp_path
    )


@pytest.mark.benchmark(group="SQRT's second stage from files")
def test_sqrt_speed(benchmark, model_directory, medium_data_directory, tmp_path, use_bfloat16):
    time_in_subprocess(
        benchmark, train_sqrt, model_directory, medium_data_directory, tmp_path, use_bfloat16
    )
