"""Blind baselines in scores, JSON records, and the warning of a failed training check."""

import json
import math
import re
import warnings

import numpy as np
import pytest
import torch
from torch import nn

from selftrain import Grounder, Moment, Prediction, Proposals, score

ROWS = [
    {"qid": 7, "vid": "a", "query": "one", "duration": 10, "relevant_windows": [[0, 1], [2, 6]]},
    {"qid": 8, "vid": "b", "query": "two", "duration": 20, "relevant_windows": [[4, 12]]},
]
FRAMES = np.random.default_rng(0).random((10, 2), np.float32)
ITEMS = [row | {"frames": FRAMES} for row in ROWS]


class ConstantSpanBackbone(nn.Module):
    def __init__(self, end=0.3):
        super().__init__()
        self.end = end

    def proposals(self, batch):
        spans = torch.tensor([0.2, self.end]).expand(len(batch), 1, 2)
        return Proposals(spans, torch.zeros(len(batch), 1))

    def loss(self):
        return {}


@pytest.mark.parametrize(
    ("end", "expected_note_pattern"),
    [
        (0.3, r"mIoU, 25\.00, is below .*whole video 40\.00, fixed span 100\.00"),
        (0.5, r"mIoU, 75\.00, .*: fixed span 100\.00 \(chosen with these labels\)\.$"),
        (0.6, r"^No row has more than"),
    ],
)
def test_evaluate_warns_only_below_a_baseline(end, expected_note_pattern):
    scores = Grounder.untrained(ConstantSpanBackbone(end), [2]).evaluate(ITEMS)
    assert list(scores.baselines) == ["whole video", "fixed span", "random span"]
    assert re.search(expected_note_pattern, scores.notes[0])


def test_command_prints_baselines_and_marks_the_one_chosen_with_labels(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Grounder.untrained(ConstantSpanBackbone(), [2]).save("model")
    np.savez("features.npz", a=FRAMES, b=FRAMES)
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    command = ["evaluate", "model", "--annotations", "rows.jsonl", "--features", "features.npz"]
    command += ["--backbone", f"{__name__}:ConstantSpanBackbone"]
    output = cli(*command).stdout
    assert re.search(r"value +whole video +fixed span\* +random span", output)
    assert re.search(r"mIoU +25\.00 +40\.00 +100\.00", output)
    assert "* Chosen with these labels" in output
    assert "Warning: The model's mIoU" in output
    result = cli(*command, "--json")
    baselines = json.loads(result.stdout)["baselines"]
    assert [name for name in baselines if baselines[name]["uses_labels"]] == ["fixed span"]
    assert baselines["whole video"]["mIoU"] == 40
    assert "Warning: The model's mIoU" in result.stderr


def test_records_are_strict_json():
    moments = [Moment(2, 4, np.float32(0.5), 0.25), Moment(0, 1, 0)]
    predictions = [Prediction(8, "b", "two", []), Prediction(7, "a", "one", moments)]
    common_fields = {"qid": 7, "video": "a", "sentence": "one", "start": 2, "end": 4}
    records = json.loads(json.dumps(predictions[1].to_records(), allow_nan=False))
    assert records[0] == common_fields | {
        "rank": 1,
        "score": 0.5,
        "confidence": 0.25,
        "presence": None,
    }
    assert [record["rank"] for record in records] == [1, 2]
    assert predictions[1].to_records(top=1) == records[:1]
    first_record, second_record = json.loads(
        json.dumps(score(predictions, ROWS).to_records(), allow_nan=False)
    )
    assert first_record == common_fields | {"iou": 0.5, "label_start": 2, "label_end": 6}
    assert (second_record["qid"], second_record["iou"], second_record["start"]) == (8, 0, None)


def test_moments_with_missing_values_are_equal():
    assert Moment(0, 1, 0, float("nan")) == Moment(0, 1, 0, math.nan) != Moment(0, 1, 0, 0.5)


@pytest.mark.parametrize("failure", ["Held-out matching accuracy is 50%.", None])
def test_failed_training_check_warns_on_every_prediction_and_evaluation(failure, tmp_path):
    model = Grounder.untrained(ConstantSpanBackbone(), [2])
    model.record["check"] = {"metrics": {}, "failure": failure}
    model.save(tmp_path)
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        model = Grounder.load(tmp_path, ConstantSpanBackbone)
        model.predict(FRAMES, "one", 10)
        model.predict_dataset(ITEMS)
        model.evaluate(ITEMS)
    assert len(caught_warnings) == (3 if failure else 0)
    assert all(
        failure in str(warning.message) and warning.filename == __file__
        for warning in caught_warnings
    )
