import importlib.util
import sys

import numpy as np
import pytest

from selftrain import GroundingDataset, InputError, PluginError, SelfTrainer, read_annotations

pandas = pytest.importorskip("pandas")
polars = pytest.importorskip("polars")
pyarrow = pytest.importorskip("pyarrow")

CSV = """Video ID,caption,start_ms,end_ms,video_duration,split
a,a door opens,1500,4000,30.5,train
b,"a cat, asleep",,,,train
"""


@pytest.fixture
def csv_path(tmp_path):
    (path := tmp_path / "rows.csv").write_text(CSV)
    return path


@pytest.mark.parametrize(
    "read_table",
    [
        pandas.read_csv,
        lambda path: pandas.read_csv(path, index_col=0),
        lambda path: pandas.read_csv(path).convert_dtypes(),
        lambda path: pandas.read_csv(path, dtype_backend="pyarrow"),
        lambda path: pandas.read_csv(path, dtype="category"),
        polars.read_csv,
        polars.scan_csv,
        lambda path: polars.read_csv(path).to_arrow(),
    ],
    ids=["pandas", "index", "nullable", "arrow dtypes", "category", "polars", "lazy", "arrow"],
)
def test_data_frame_equals_csv(csv_path, read_table):
    actual, expected = read_annotations(read_table(csv_path)), read_annotations(csv_path)
    assert actual.rows[0].windows == ((1.5, 4.0),)
    assert (actual.rows, actual.warnings) == (expected.rows, expected.warnings)


@pytest.mark.parametrize("missing_library", [None, "pyarrow"])
def test_parquet_equals_csv(csv_path, monkeypatch, missing_library):
    pandas.read_csv(csv_path, index_col=0).to_parquet(path := csv_path.with_name("rows [1].pq"))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != missing_library)
    assert read_annotations(path).rows == read_annotations(csv_path).rows
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="could not be read as Parquet"):
        read_annotations(path)


def test_missing_parquet_library_error_suggests_package_extra(csv_path, monkeypatch):
    pandas.read_csv(csv_path).to_parquet(path := csv_path.with_suffix(".parquet"))
    monkeypatch.setitem(sys.modules, "pyarrow.dataset", None)
    with pytest.raises(PluginError, match=r"\[parquet\]"):
        read_annotations(path)


def test_nested_columns_round_trip_through_parquet_and_csv(tmp_path):
    record = {"vid": "a", "query": "x", "windows": [[1, 2], [3, 4]], "query_feat": [[1, 2], [3, 6]]}
    pandas.DataFrame([record]).to_parquet(parquet_path := tmp_path / "rows.parquet")
    pandas.DataFrame([record]).to_csv(csv_path := tmp_path / "rows.csv")
    tables = pandas.read_parquet(parquet_path), pandas.read_csv(csv_path)
    for source in (parquet_path, csv_path, *tables):
        dataset = GroundingDataset(source, {"a": np.ones((3, 2))})
        assert dataset.annotations.rows[0].windows == ((1, 2), (3, 4))
        assert dataset[0]["text_features"].tolist() == [2, 4]


def test_timedelta_columns_are_seconds():
    start, end = pandas.to_timedelta(["00:01:05.5", "00:02:00"])
    data_frame = pandas.DataFrame([{"video": 7, "text": "x", "start_ms": start, "end_ms": end}])
    assert read_annotations(data_frame).rows[0].windows == ((65.5, 120),)


def test_durations_accept_data_frame_and_series():
    data_frame = pandas.DataFrame({"video": ["a"], "duration": [12.0]})
    for durations in (
        data_frame,
        data_frame.set_index("video")["duration"],
        polars.from_pandas(data_frame),
    ):
        assert read_annotations([("a", "x")], durations=durations).rows[0].duration == 12


def test_data_frame_errors_include_columns_and_hint():
    data_frame = pandas.DataFrame({"video": ["a"], "prompt": ["x"]})
    with pytest.raises(InputError, match=r"no sentence.*Unrecognized columns: 'prompt'"):
        read_annotations(data_frame)
    with pytest.raises(InputError, match=r"a DataFrame, pass GroundingDataset"):
        SelfTrainer("match").fit(data_frame)


@pytest.mark.parametrize(
    "read_table",
    [
        pandas.read_csv,
        lambda path: pandas.read_csv(path, skip_blank_lines=False),
        lambda path: pandas.read_csv(path, converters={"sentence": str}),
        polars.read_csv,
    ],
    ids=["pandas", "blank lines", "empty strings", "polars"],
)
def test_blank_rows_are_skipped_as_in_csv(csv_path, read_table):
    csv_path.write_text("qid,video,sentence,duration\n7,1,a cat,9\n\n,,,\n8,2,a dog,5\n,, ,\n")
    expected = read_annotations(csv_path).rows
    assert [(row.qid, row.video) for row in expected] == [(7, "1"), (8, "2")]
    assert read_annotations(read_table(csv_path)).rows == expected


def test_error_after_blank_row_names_original_row_index():
    table = pandas.DataFrame({"video": ["a", None, "b"], "sentence": ["a cat", None, None]})
    with pytest.raises(InputError, match="record 2"):
        read_annotations(table)
