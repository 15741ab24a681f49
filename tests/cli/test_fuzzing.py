"""Corrupted models and checkpoints, read in a child process with memory and CPU time limits."""

import copy
import json
import os
import random
import resource
from pathlib import Path

import pytest

from selftrain import Grounder, InputError, SelftrainError
from selftrain.training.checkpoint_io import read_checkpoint, write_checkpoint
from selftrain.utils.registry import list_extension_names
from tests.toys import create_toy_data, fit_toy_model, requires_fork, run_in_processes

pytestmark = requires_fork

TRAIN, TEST = create_toy_data()
CASE_COUNT = int(os.environ.get("SELFTRAIN_FUZZ", 60))
EDGE_CASE_VALUES = [
    None,
    True,
    -1,
    0,
    3,
    2**13,
    2**62,
    0.5,
    1e308,
    float("nan"),
    "",
    "os:abort",
    [],
    [[]],
    {},
]


def run_with_resource_limits(function):
    def apply_limits_and_run():
        used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 2**30,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (30 + CASE_COUNT // 4,) * 2)
        function()

    assert run_in_processes(apply_limits_and_run) == [0]


def iterate_container_keys(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree[:2]):
        yield tree, key
        if isinstance(value, dict | list) and key not in ("record", "weights", "state"):
            yield from iterate_container_keys(value)


def mutate_json(tree, rng):
    tree = copy.deepcopy(tree)
    container, key = rng.choice(list(iterate_container_keys(tree)))
    if rng.random() < 0.1:
        del container[key]
    else:
        container[key] = rng.choice(EDGE_CASE_VALUES)
    return tree


def corrupt_bytes(content, rng):
    index = int(len(content) * rng.random() ** 3)  # mostly in the header
    if rng.random() < 0.2:
        return content[:index]
    return content[:index] + bytes([content[index] ^ rng.randrange(1, 256)]) + content[index + 1 :]


@pytest.mark.parametrize("backbone", list_extension_names("backbone"))
def test_load_rejects_corrupted_model_json_or_predicts_identically(tmp_path, backbone):
    fit_toy_model(backbone=backbone, rounds=0).save(tmp_path)
    path, rng = tmp_path / "model.json", random.Random(0)
    original_bytes = path.read_bytes()

    expected = Grounder.load(tmp_path, device="cpu").predict_dataset(TEST)

    def load_corrupted_files():
        for case_index in range(CASE_COUNT):
            if case_index % 6:
                path.write_text(json.dumps(mutate_json(json.loads(original_bytes), rng)))
            else:
                path.write_bytes(corrupt_bytes(original_bytes, rng))
            try:
                model = Grounder.load(tmp_path, device="cpu")
            except SelftrainError as error:
                assert "allocate" not in str(error)  # noqa: PT017
            else:
                assert model.predict_dataset(TEST) == expected

    run_with_resource_limits(load_corrupted_files)


def test_load_rejects_edited_model_json_until_checksum_is_deleted(tmp_path):
    fit_toy_model(backbone="match", rounds=0).save(tmp_path)
    path = tmp_path / "model.json"
    lines = path.read_text().replace('"the"', '"thy"').splitlines()
    path.write_text("\n".join(lines))
    with pytest.raises(InputError, match='delete its "sha256" line'):
        Grounder.load(tmp_path)
    path.write_text("\r\n".join(line for line in lines if '"sha256"' not in line))
    assert "thy" in Grounder.load(tmp_path).preparation.vocabulary.words


def test_load_rejects_oversized_layers_without_allocating(tmp_path):
    fit_toy_model(backbone="cpl", rounds=0).save(tmp_path)
    path = tmp_path / "model.json"
    model_json = json.loads(path.read_text())
    model_json["backbone"]["arguments"] |= {"width": 8192, "video_layers": 64, "text_layers": 64}
    path.write_text(json.dumps(model_json))

    def load_oversized_model():
        with pytest.raises(InputError, match=r"model\.json: the saved weights do not match"):
            Grounder.load(tmp_path)

    run_with_resource_limits(load_oversized_model)


@pytest.mark.parametrize("text", ["", "[]", "[" * 10**5, '{"format": "1"}', '{"format": 1}', "\0"])
def test_load_rejects_malformed_model_json(tmp_path, text):
    (tmp_path / "model.json").write_text(text)
    with pytest.raises(InputError, match=r"model\.json"):
        Grounder.load(tmp_path)


def test_corrupted_weights_and_checkpoints_are_detected(tmp_path):
    fit_toy_model(backbone="match", rounds=0, out=tmp_path)
    rng = random.Random(0)

    def load_corrupted_files():
        for path, read_file in [
            (tmp_path / "model/weights.safetensors", lambda path: Grounder.load(path.parent)),
            (tmp_path / "checkpoint.safetensors", read_checkpoint),
        ]:
            original_bytes = path.read_bytes()
            for _ in range(CASE_COUNT):
                path.write_bytes(corrupt_bytes(original_bytes, rng))
                with pytest.raises(InputError, match="corrupted"):
                    read_file(path)

    run_with_resource_limits(load_corrupted_files)


def test_resume_rejects_checkpoint_with_invalid_structure(tmp_path):
    fit_toy_model(out=tmp_path)
    path = tmp_path / "checkpoint.safetensors"
    state = read_checkpoint(path)
    invalid_states = [{}, state | {"record": 1}, state | {"run": []}]
    invalid_states += [
        state | {"run": state["run"] | {key: "x"}} for key in ("student", "step", "tally")
    ]
    for invalid_state in invalid_states:
        write_checkpoint(path, invalid_state)
        with pytest.raises(InputError, match="is incompatible with"):
            fit_toy_model(out=tmp_path, resume=True)
