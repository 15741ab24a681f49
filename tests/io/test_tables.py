import csv
import io
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from selftrain import InputError, Row, read_annotations
from selftrain.io.annotations.values import to_seconds

EXPECTED_ROWS = (
    Row(0, "00607", "he stirs, then pours", None, ((2.5, 65.0),)),
    Row(1, "50E06", "le café", None, ((0.0, 1250.5),)),
)
HEADER = "video,sentence,start,end\n"
FIRST_LINE, SECOND_LINE = '00607,"he stirs, then pours",2.5,65\n', "50E06,le café,0,1250.5\n"
TABLE_VARIANTS = {
    "plain": HEADER + FIRST_LINE + SECOND_LINE,
    "titles and blank rows": f"My clips, 2024\n,,,\n\n{HEADER}{FIRST_LINE},,,\n\n{SECOND_LINE}\n",
    "concatenated files": HEADER + FIRST_LINE + HEADER + SECOND_LINE,
    "CR line endings": (HEADER + FIRST_LINE + SECOND_LINE).replace("\n", "\r"),
    "units": 'Video ID, Caption, Start time (s), End time (s)\n00607, "he stirs, then pours", '
    "2.5 s, 65s\n50E06 , le\xa0café , 0, 1250.5,\n",
    "decimal commas": "sep=;\nid;text;from;to\n00607;he stirs, then pours;2,5;65\n"
    "50E06;le café;0;1.250,5\n",
    "thousands": HEADER + FIRST_LINE + '50E06,le café,0,"1,250.5"\n',
    "clocks": "file\tquery\tbegin\tstop\n00607\the stirs, then pours\t0:02.5\t1:05\n"
    "50E06\tle café\t00:00:00\t00:20:50,500\n",
    "milliseconds": 'id,end_ms,startMs,description,videoName\n1,65000,2500,"he stirs, then pours",'
    "00607\n2,1250500,0,le café,50E06\n",
    "data frame": ',vid,query,relevant_windows\n0,00607,"he stirs, then pours","[[2.5, 65]]"\n'
    '1,50E06,le café,"[0, 1250.5]"\n',
}


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_table_variants_yield_same_rows(write_file, variant):
    assert read_annotations(write_file(TABLE_VARIANTS[variant])).rows == EXPECTED_ROWS


@pytest.mark.parametrize(
    ("start", "end", "expected_window"),
    [
        ("0,5", "1,234", (0.5, 1.234)),
        ("0.5", "1,234", (0.5, 1234)),
        ("0,5", "1.234", (0.5, 1234)),
        ("0", "1.234", (0, 1.234)),
        ("0", "1,234", None),
    ],
)
def test_decimal_mark_is_inferred_from_other_cells(write_file, start, end, expected_window):
    annotations = read_annotations(write_file(f"video;text;start;end\na;b;{start};{end}"))

    assert annotations.rows[0].windows == (expected_window and (expected_window,))
    assert ["ambiguous" in text for text in annotations.timestamp_errors] == [True] * (
        expected_window is None
    )


def test_timestamps_are_optional_and_errors_include_line_number(write_file):
    annotations = read_annotations(
        write_file(HEADER + 'a,"two\nlines"\nb,x,-,N/A\nc,y,1:75,2\nd,z,3\n')
    )

    assert [row.windows for row in annotations.rows] == [None] * 4
    assert "line 5: '1:75' is not a time" in annotations.timestamp_errors[0]
    assert "line 6: the window ('3', '') lacks a start or an end" in annotations.timestamp_errors[1]


def test_qid_is_parsed_as_int_only_in_canonical_form(write_file):
    rows = read_annotations(write_file("qid,video,text\n7,a,b\n007,a,c\n")).rows

    assert [row.qid for row in rows] == [7, "007"]


def test_duration_is_cleared_when_equal_to_moment_length(write_file):
    annotations = read_annotations(
        write_file("video,text,start,end,duration\na,b,10,14,4\nc,d,0,3,3\n")
    )

    assert [row.duration for row in annotations.rows] == [None, None]
    assert "end minus start" in annotations.warnings[0]


def test_frame_number_columns_are_ignored(write_file):
    annotations = read_annotations(write_file("video,text,start_frame,end_frame\na,b,30,90\n"))

    assert annotations.rows[0].windows is None
    assert annotations.warnings == ("Ignored columns: 'start_frame', 'end_frame'.",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FIRST_LINE, "none of its first 50 lines is a header"),
        (HEADER, "has no rows"),
        (
            HEADER + "a,he stirs, then pours,2,7\n",
            "line 2: the row has 5 cells, but the header has 4",
        ),
        (HEADER + 'a,"never closed,2,7\n' + SECOND_LINE, "line 2: .*Close its quotes"),
        (HEADER + 'a,"never closed,2,7\n' + FIRST_LINE, "line 2: .*Close its quotes"),
        (HEADER + SECOND_LINE + 'a,"cut sho', "line 3: .*Close its quotes"),
        (
            "video,text,description\na,b,c\n",
            "line 1: .* ambiguous: it matches 'text', 'description'",
        ),
    ],
)
def test_ambiguous_table_is_rejected(write_file, content, message):
    with pytest.raises(InputError, match=message):
        read_annotations(write_file(content))


def test_oversized_cell_error_does_not_mention_quotes(write_file):
    with pytest.raises(InputError, match=r"line 3: a cell is longer .* 131,072") as error:
        read_annotations(write_file(HEADER + FIRST_LINE + f'a,"{"x" * 140_000}",1,2\n'))

    assert "quote" not in str(error.value)


def test_excel_workbook_is_rejected_with_export_hint(write_file):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")

    for data in (content.getvalue(), bytes.fromhex("d0cf11e0a1b11ae1") + bytes(504)):
        with pytest.raises(InputError, match=r"is an Excel workbook.*Save As > 'CSV UTF-8'"):
            read_annotations(write_file(data))


@pytest.mark.parametrize("encoding", ["cp1252", "mac_roman", "utf-16", "utf-16-le", "utf-16-be"])
def test_other_encodings_are_reported_without_raw_bytes(write_file, encoding):
    with pytest.raises(InputError, match=r"not UTF-8 text.*Save As > 'CSV UTF-8'") as error:
        read_annotations(write_file(TABLE_VARIANTS["plain"].encode(encoding)))

    assert "\\x" not in str(error.value)


cell_strategy = st.text('ab0 ,;|"\t\n=é字', min_size=1).map(str.strip).filter(bool)


@given(
    st.lists(
        st.tuples(cell_strategy, cell_strategy, st.floats(-9, 1e5), st.floats(0, 1e5)), min_size=1
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_csv_writer_output_round_trips(write_file, rows, delimiter, quoting):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting)
    writer.writerows([("video", "sentence", "start", "end"), *rows])

    actual = read_annotations(write_file(text.getvalue())).rows

    assert [(row.video, row.sentence, *row.windows[0]) for row in actual] == rows


@given(st.integers(0, 10**8))
def test_clock_time_is_parsed_exactly(milliseconds):
    minutes, remainder_ms = divmod(milliseconds, 60_000)
    seconds = f"{remainder_ms // 1000:02}.{remainder_ms % 1000:03}"

    assert to_seconds(f"{minutes}:{seconds}") == milliseconds / 1000
    assert to_seconds(f"{minutes // 60}:{minutes % 60:02}:{seconds}") == milliseconds / 1000
