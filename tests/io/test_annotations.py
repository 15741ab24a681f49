import json
from importlib.metadata import EntryPoint

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from selftrain import InputError, PluginError, Row, read_annotations
from selftrain.io import text_files
from selftrain.utils import registry

SENTENCE = "person folds a map."
EXPECTED_WINDOWS = ((2.0, 7.5),)


def create_video_keyed_json(**video_fields):
    return json.dumps({"00607": {"sentences": [f" {SENTENCE}\n"], **video_fields}})


RECORD = {"vid": "00607", "query": SENTENCE, "duration": 30.5, "relevant_windows": [[2, 7.5]]}
CONTENT_BY_LAYOUT = {
    "charades": f"00607 2.0 7.5##{SENTENCE}\n",
    "cpl": json.dumps([["00607", 30.5, [2.0, 7.5], SENTENCE]]),
    "activitynet": create_video_keyed_json(duration=30.5, timestamps=[[2, 7.5]]),
    "tacos": create_video_keyed_json(fps=20, num_frames=610, timestamps=[[40, 150]]),
    "charades-cd": create_video_keyed_json(
        video_duration=30.5, timestamps=[[2, 7.5]], decode_fps=16.0
    ),
    "jsonl": json.dumps(RECORD) + "\n",
    "json": json.dumps([RECORD], indent=2),
    "csv": f"video,sentence,start,end,duration\n00607,{SENTENCE},2,7.5,30.5\n",
    "tsv": f"video\tsentence\tstart\tend\tduration\n00607\t{SENTENCE}\t2\t7.5\t30.5\n",
}


@pytest.mark.parametrize("layout", CONTENT_BY_LAYOUT)
@pytest.mark.parametrize("has_bom_and_crlf", [False, True])
def test_every_layout_is_detected_and_yields_same_row(write_file, layout, has_bom_and_crlf):
    text = CONTENT_BY_LAYOUT[layout]
    path = write_file("\ufeff" + text.replace("\n", "\r\n") if has_bom_and_crlf else text)

    annotations = read_annotations(path, durations={"00607": 30.5})

    assert annotations.layout == layout
    assert annotations.rows == (Row(0, "00607", SENTENCE, 30.5, EXPECTED_WINDOWS),)
    assert read_annotations(path, layout=layout, durations={"00607": 30.5}) == annotations


def test_layout_can_be_overridden(write_file):
    path = write_file(create_video_keyed_json(fps=10, duration=30.5, timestamps=[[20, 75]]))

    assert read_annotations(path).rows[0].windows == ((20, 75),)
    assert read_annotations(path, layout="tacos").rows[0].windows == EXPECTED_WINDOWS
    with pytest.raises(InputError, match="tacos"):
        read_annotations(path, layout="taco")


def test_ambiguous_time_unit_is_reported(write_file):
    path = write_file(
        create_video_keyed_json(fps=10, num_frames=305, duration=30.5, timestamps=[[20, 75]])
    )

    assert "--layout tacos" in read_annotations(path).timestamp_errors[0]


def test_qids_keep_type_and_default_to_row_index(write_file):
    records = [RECORD | {"qid": "7"}, RECORD | {"qid": 7}, RECORD, RECORD | {"qid": 9.0}]

    rows = read_annotations(write_file("\n\n".join(map(json.dumps, records)))).rows

    assert [repr(row.qid) for row in rows] == ["'7'", "7", "2", "9"]


def test_python_records_are_converted_to_rows():
    rows = read_annotations(
        [
            ("a", " one "),
            {"video": np.int64(7), "caption": "two", "start": np.float32(1), "end": "0:02"},
            {"vid": "c", "query": "three", "relevant_windows": np.array([[1, 2], [3, 4]])},
            {"video": "d", "sentence": "four", "start": np.nan, "end": None, "duration": np.nan},
            Row("x", "a", "five", 9),
        ]
    ).rows

    assert rows == (
        Row(0, "a", "one", 9),  # the video's other row has its duration
        Row(1, "7", "two", None, ((1, 2),)),
        Row(2, "c", "three", None, ((1, 2), (3, 4))),
        Row(3, "d", "four"),
        Row("x", "a", "five", 9),
    )


@pytest.mark.parametrize("window_count", [1, 2])
def test_windows_may_be_an_array_of_arrays(window_count):
    windows = np.empty(window_count, object)
    windows[:] = [np.array([2, 7.5])] * window_count
    assert read_annotations([RECORD | {"relevant_windows": windows}]).rows[0].windows == (
        EXPECTED_WINDOWS * window_count
    )


@pytest.mark.parametrize(
    "windows", ["soon", [[1]], [[1, None]], [[1, 2, 3]], [[float("inf"), 2]], [[10**400, 2]], 5, {}]
)
def test_invalid_timestamps_are_recorded_without_raising(write_file, windows):
    path = write_file(f"{json.dumps(RECORD)}\n{json.dumps(RECORD | {'relevant_windows': windows})}")

    annotations = read_annotations(path)

    assert [row.windows for row in annotations.rows] == [EXPECTED_WINDOWS, None]
    assert [text.startswith(f"{path}, line 2: ") for text in annotations.timestamp_errors] == [True]


def test_reversed_and_out_of_bounds_windows_are_preserved(write_file):
    rows = read_annotations(
        write_file("a 9 3##one\na -1 900##two ## halves\n"), durations={"a": 5}
    ).rows

    assert [row.windows for row in rows] == [((9, 3),), ((-1, 900),)]
    assert rows[1].sentence == "two ## halves"


def test_timestamps_are_invalid_when_count_differs_from_sentences(write_file):
    annotations = read_annotations(
        write_file(create_video_keyed_json(duration=9, timestamps=[[1, 2], [3, 4]]))
    )

    assert annotations.rows[0].windows is None
    assert "Make the lengths equal" in annotations.timestamp_errors[0]


def test_duration_tables_are_merged_by_string_id(write_file):
    first_path = write_file(
        'id,script,length\n00607,"sits,\nstands",30.5\n607,other,1\n', "first.csv"
    )
    second_path = write_file("Video;Duration\n50E06.mp4;1:05\n", "second.csv")
    pairs = [("00607", "a"), ("50E06", "b"), ("unknown", "c")]

    rows = read_annotations(pairs, durations=[first_path, second_path]).rows

    assert [row.duration for row in rows] == [30.5, 65, None]
    with pytest.raises(InputError, match=r"third.csv, line 2: .* duration 31 s, .* has 30.5"):
        read_annotations(
            pairs, durations=[first_path, write_file("id,length\n00607,31", "third.csv")]
        )


VALID_LINE = json.dumps(RECORD) + "\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n", "is empty"),
        ("[]", "has no rows"),
        (VALID_LINE + VALID_LINE[:30], "line 2, column .*not valid JSON"),
        (VALID_LINE[:30] + "\n" + VALID_LINE, "line 1, column .*not valid JSON"),
        (CONTENT_BY_LAYOUT["activitynet"][:-9], "line 1, column .*truncated"),
        (VALID_LINE + '{"vid": "a"}', "line 2: no sentence"),
        (VALID_LINE + '{"vid": "a", "query": " "}', "line 2: ' ' is not a sentence"),
        (VALID_LINE + '{"vid": 1.5, "query": "b"}', "line 2: 1.5 is not a video id"),
        (VALID_LINE + '{"vid": "a", "query": "b", "duration": -3}', "line 2: the duration -3"),
        (VALID_LINE + '{"vid": "a", "query": "b", "qid": [1]}', "line 2: .* is not a qid"),
        ('{"a": {"sentences": ["x"]}, "a": {"sentences": ["y"]}}', "'a' appears twice"),
        ('{"a": {"duration": 3}}', "video 'a': \"sentences\" is missing"),
        (create_video_keyed_json(fps=0, num_frames=9), '"fps" is 0'),
        ('[["a", 3, "b"]]', "item 1: .* is not a row"),
        ('[{"video": "a", "description": "b", "num_segments": 6}]', "DiDeMo"),
        (CONTENT_BY_LAYOUT["charades"] + "AB12C 2.0 folds\n", "line 2: .* not a Charades-STA row"),
        ("AB12C folds\n" + CONTENT_BY_LAYOUT["charades"], "line 1: .* not a Charades-STA row"),
        ("```json\n[]\n```", "Remove that line"),
        ("video,sentence\na,café\n".encode("cp1252"), "not UTF-8 .*caf"),
        ("video,sentence\na,b".encode("utf-16"), "not UTF-8"),
        pytest.param("[" * 100_000, "nested above the limit", id="nesting"),
        pytest.param(VALID_LINE + "x" * 2**21, "line 2: longer than the limit", id="line"),
        pytest.param(json.dumps([["a", "b" * 200_000]]), "item 1: .* limit", id="sentence"),
    ],
)
def test_invalid_file_error_includes_path_and_location(write_file, content, message):
    path = write_file(content)

    with pytest.raises(InputError, match=message) as error:
        read_annotations(path)

    assert str(path) in str(error.value)


def test_files_above_size_limits_are_rejected(write_file, monkeypatch):
    with (path := write_file("")).open("r+b") as file:
        file.truncate(text_files.MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="larger than the limit"):
        read_annotations(path)

    monkeypatch.setattr(text_files, "MAX_JSON_CHARACTERS", 20)
    with pytest.raises(InputError, match="JSON lines"):
        read_annotations(write_file(CONTENT_BY_LAYOUT["cpl"]))


def test_nesting_limit_ignores_brackets_in_strings(write_file):
    sentence = '\\"[' * 500

    assert read_annotations(write_file(json.dumps([["a", sentence]]))).rows[0].sentence == sentence


def read_arrow_separated_rows(path):
    return [line.split(" -> ") for line in path.read_text().splitlines()]


def test_installed_reader_is_used_only_when_named(write_file, monkeypatch):
    entry_point = EntryPoint(
        "reader.arrows", f"{__name__}:read_arrow_separated_rows", registry.ENTRY_POINT_GROUP
    )
    extension = registry.Extension("reader", "arrows", "third-party", "1", entry_point)
    monkeypatch.setattr(registry, "list_extensions", lambda: (extension,))
    path = write_file("a -> one\nb -> two")

    assert read_annotations(path, layout="arrows").rows == (Row(0, "a", "one"), Row(1, "b", "two"))
    assert (
        read_annotations(path, layout=read_arrow_separated_rows).layout
        == "read_arrow_separated_rows"
    )
    with pytest.raises(InputError, match="header"):
        read_annotations(path)
    with pytest.raises(PluginError, match="ZeroDivisionError"):
        read_annotations(path, layout=lambda path: 1 / 0)


text_strategy = st.text(st.characters(exclude_categories=["Cs", "Zs"]), min_size=1).map(str.strip)
time_strategy = st.floats(-1e4, 1e4)
row_strategy = st.builds(
    Row,
    st.integers() | st.text(),
    text_strategy.filter(bool),
    text_strategy.filter(bool),
    st.floats(0.01, 1e5),
    st.none()
    | st.lists(st.tuples(time_strategy, time_strategy), min_size=1, max_size=3).map(tuple),
)


@given(st.lists(row_strategy, min_size=1, max_size=4), st.booleans())
def test_jsonl_rows_round_trip(write_file, rows, as_ascii):
    keys = ("qid", "vid", "query", "duration", "relevant_windows")
    row_tuples = ((row.qid, row.video, row.sentence, row.duration, row.windows) for row in rows)
    lines = (
        json.dumps(dict(zip(keys, row_values, strict=True)), ensure_ascii=as_ascii)
        for row_values in row_tuples
    )

    assert list(read_annotations(write_file("\n".join(lines))).rows) == rows


@pytest.mark.parametrize("layout", CONTENT_BY_LAYOUT)
@given(st.integers(0, 200), st.integers(0, 9), st.text('[]{}",:#;\t\n\0 0e-.x', max_size=4))
def test_corrupted_file_yields_rows_or_input_error(
    write_file, layout, offset, deleted_count, inserted_text
):
    text = CONTENT_BY_LAYOUT[layout]
    offset %= len(text)
    path = write_file(text[:offset] + inserted_text + text[offset + deleted_count :])

    try:
        name_or_message = read_annotations(path).name
    except InputError as error:
        name_or_message = str(error)

    assert name_or_message.startswith(str(path))


def test_windows_are_seconds_beside_start_and_end_in_milliseconds():
    record = {"vid": "a", "query": SENTENCE, "start_ms": 2000, "end_ms": 7500}

    rows = read_annotations([record, record | {"relevant_windows": [[2, 7.5]]}]).rows

    assert [row.windows for row in rows] == [EXPECTED_WINDOWS] * 2
