import av
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from selftrain import InputError
from selftrain.video.subtitles import Cue, read_subtitles, write_subtitles

EXPECTED_CUES = [
    Cue(1.5, 4.0, "Add the crème fraîche & sauté it."),
    Cue(62.0, 63.25, "350"),
    Cue(3600.0, 3601.0, "Bake if x < 3"),
]
CLEAN_SRT = """1
00:00:01,500 --> 00:00:04,000
Add the crème fraîche
& sauté it.

2
00:01:02,000 --> 00:01:03,250
350

3
01:00:00,000 --> 01:00:01,000
Bake if x < 3
"""
WEBVTT = """WEBVTT - a title
Kind: captions

STYLE
::cue { color: red }

intro
00:01.500 --> 00:04.000 align:start position:0%
<v Ann>Add the <c.loud>cr&egrave;me</c><00:02.000> fraîche
&amp;&nbsp;sauté it.

NOTE a comment
on two lines

7
01:02.000 --> 01:03.250
350

NOTE
another comment

01:00:00.000 --> 01:00:01.000
<b>Bake</b> if x &lt; 3

NOTE the end
"""
YOUTUBE_WEBVTT = """WEBVTT

00:00:00.000 --> 00:00:01.990 align:start position:0%
\x20
first<00:00:00.500><c> chop</c><00:00:01.000><c> it</c>

00:00:01.990 --> 00:00:02.000 align:start position:0%
first chop it
\x20

00:00:02.000 --> 00:00:03.990 align:start position:0%
first chop it
again

00:00:03.990 --> 00:00:04.000 align:start position:0%
again
\x20

00:00:04.000 --> 00:00:06.000 align:start position:0%
again
again
"""


def parse_subtitle_bytes(tmp_path, data):
    (tmp_path / "a.srt").write_bytes(data)
    return read_subtitles(tmp_path / "a.srt")


def round_trip_cues(tmp_path, cues):
    write_subtitles(tmp_path / "a.srt", cues)
    return read_subtitles(tmp_path / "a.srt")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("text", [CLEAN_SRT, WEBVTT], ids=["srt", "vtt"])
def test_encoding_and_line_endings_do_not_change_cues(tmp_path, text, encoding, newline):
    assert (
        parse_subtitle_bytes(tmp_path, text.replace("\n", newline).encode(encoding))
        == EXPECTED_CUES
    )


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("It’s a café, so sauté the onion and add the crème fraîche. " * 3 + "Stir.", "cp1252"),
        ("Привет, как дела сегодня", "cp1251"),
        ("今天我们做饺子，先准备面粉", "gbk"),
    ],
)
def test_legacy_code_page_is_detected(tmp_path, text, encoding):
    data = f"1\r\n00:00:01,000 --> 00:00:02,000\r\n{text}\r\n".encode(encoding)
    assert parse_subtitle_bytes(tmp_path, data) == [(1, 2, text)]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Café", "cp1252"), ("Add ½ cup", "cp1252"), ("Perché è così", "cp1252"), ("Да", "cp1251")],
)
def test_ambiguous_code_page_is_rejected(tmp_path, text, encoding):
    data = f"1\r\n00:00:01,000 --> 00:00:02,000\r\n{text}\r\n".encode(encoding)
    with pytest.raises(InputError, match=r"encoding is ambiguous.*Save it as UTF-8"):
        parse_subtitle_bytes(tmp_path, data)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN_SRT.replace("\n\n", "\n"),
        CLEAN_SRT.replace("\n", "\n\n"),
        CLEAN_SRT.replace("\n", " \t\n").rstrip(),
        CLEAN_SRT.replace("\n\n2\n", "\n\n").replace("\n\n3\n", "\n\n")[2:],
        CLEAN_SRT.replace("\n2\n", "\n\ufeff1\n"),
        CLEAN_SRT.replace(",", ".").replace(" --> ", "-->"),
        CLEAN_SRT.replace(",", ":"),
        CLEAN_SRT.replace("00:00:01,500", "0:0:1,5").replace("01:00:00,000", "1:00:00"),
        CLEAN_SRT.replace("04,000", "04,000  X1:10 X2:20 Y1:30 Y2:40"),
        CLEAN_SRT.replace("Add the", '{\\an8}<font color="red"><i>Add</i></font><br>the'),
        "\n\n".join(reversed(CLEAN_SRT.split("\n\n"))),
        CLEAN_SRT + "\n4\n01:00:02,000 --> 01:00:03,000\n\n5\n01:00:04,000 --> 01:00:05,000\n\x1a",
        CLEAN_SRT + "\n4\n",
        CLEAN_SRT.replace("\n2\n", "\n\u200f2\xa0\n"),
        CLEAN_SRT.replace("Add the", "<FONT COLOR=red><I>Add</I></FONT><BR>the"),
        CLEAN_SRT + "\n" + CLEAN_SRT,
    ],
)
def test_irregular_srt_has_the_cues_of_the_clean_file(tmp_path, text):
    assert parse_subtitle_bytes(tmp_path, text.encode()) == EXPECTED_CUES


@pytest.mark.parametrize("text", [CLEAN_SRT, WEBVTT], ids=["srt", "vtt"])
def test_cue_times_match_ffmpeg(tmp_path, text):
    cues = parse_subtitle_bytes(tmp_path, text.encode())
    with av.open(tmp_path / "a.srt") as container:
        times = [
            (packet.pts / 1000, (packet.pts + packet.duration) / 1000)
            for packet in container.demux()
            if packet.size
        ]
    assert [cue[:2] for cue in cues] == times


@pytest.mark.parametrize("data", [b"", b"\xef\xbb\xbf\r\n", b"WEBVTT\n\nNOTE nothing\n"])
def test_file_without_cues_is_empty(tmp_path, data):
    assert parse_subtitle_bytes(tmp_path, data) == []


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CLEAN_SRT.replace("01:03,250", "01:O3").encode(), "line 7: invalid timing"),
        (CLEAN_SRT.replace("01:03,250", "01:01,250").encode(), "line 7: invalid timing"),
        (CLEAN_SRT.replace("02,000 -->", "02,000 \u2192").encode(), "line 7: invalid timing"),
        (CLEAN_SRT.replace("02,000 -->", "02,000 -- >").encode(), "line 7: invalid timing"),
        (b"<html>404 Not Found</html>", "no timing line"),
        (bytes(range(256)), "no timing line"),
    ],
)
def test_malformed_file_is_rejected(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        parse_subtitle_bytes(tmp_path, data)


@pytest.mark.parametrize("text", ["Press <Enter>", "a List<String>", "if a<b and c>d"])
def test_angle_brackets_that_are_not_subtitle_markup_are_kept(tmp_path, text):
    assert round_trip_cues(tmp_path, [(1, 2, text)]) == [(1, 2, text)]


def test_youtube_captions_are_deduplicated(tmp_path):
    assert parse_subtitle_bytes(tmp_path, YOUTUBE_WEBVTT.encode()) == [
        (0, 2, "first chop it"),
        (2, 4, "again"),
        (4, 6, "again"),
    ]


@pytest.mark.parametrize(
    "rolling_cues",
    [
        [(0, 2, "a b c"), (2, 4, "a b c\nd e"), (4, 6, "a b c\nd e\nf"), (6, 8, "d e\nf\ng h")],
        [(0, 2, "a b c"), (2, 4, "a b c d e"), (4, 6, "c d e f"), (6, 8, "d e f g h")],
        [(0, 4, "a b c"), (2, 6, "d e"), (4, 8, "f"), (6, 8, "g h")],
    ],
    ids=["roll-up", "sliding window", "overlapping times"],
)
def test_rolling_captions_equal_plain_subtitles(tmp_path, rolling_cues):
    expected_cues = [(0, 2, "a b c"), (2, 4, "d e"), (4, 6, "f"), (6, 8, "g h")]
    assert round_trip_cues(tmp_path, rolling_cues) == expected_cues


@pytest.mark.parametrize("text", ["a b c d e", "a b c\nd e"])
def test_two_rolling_cues_are_deduplicated(tmp_path, text):
    cues = round_trip_cues(tmp_path, [(0, 2, "a b c"), (2, 4, text)])
    assert cues == [(0, 2, "a b c"), (2, 4, "d e")]


@pytest.mark.parametrize(
    "cues",
    [
        [(0, 9, "Let me finish the story."), (2, 4, "Go on.")],
        [(0, 4, "Ready?"), (2, 6, "Ready? I am."), (4, 8, "Then go.")],
        [(1, 4, "Good morning to you."), (2, 5, "Good morning to you.")],
        [(0, 3, "One."), (2, 6, "Two."), (5, 9, "Three."), (7, 12, "Four."), (11, 13, "Five.")],
    ],
    ids=["interjection", "echo", "unison", "dialog"],
)
def test_simultaneous_speakers_keep_their_words_and_times(tmp_path, cues):
    assert round_trip_cues(tmp_path, cues) == cues


def test_repetition_in_plain_subtitles_is_kept(tmp_path):
    texts = ["Come in.", "No.", "No. I will wait.", "As you like.", "Thank you."]
    cues = [(index, index + 1, text) for index, text in enumerate(texts)]
    assert round_trip_cues(tmp_path, cues) == cues


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(501, 10**7), st.text("az猫é09", min_size=1))))
def test_written_cues_are_read_back(tmp_path_factory, gaps_and_texts):
    cues, end = [], 0
    for milliseconds, text in gaps_and_texts:
        cues.append(Cue((end + milliseconds) / 1000, (end := end + 2 * milliseconds) / 1000, text))
    assert round_trip_cues(tmp_path_factory.mktemp("cues"), cues) == cues
