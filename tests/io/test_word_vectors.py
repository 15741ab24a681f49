import pytest
from hypothesis import given
from hypothesis import strategies as st

from selftrain import InputError
from selftrain.io.word_vectors import read_word_vectors


def read_vector_lists(path, *words):
    return {word: vector.tolist() for word, vector in read_word_vectors(path, words).items()}


@given(
    st.integers(1, 5).flatmap(
        lambda vector_dim: st.dictionaries(
            st.text("abé字.#", min_size=1),
            st.lists(st.floats(-9, 9, width=32), min_size=vector_dim, max_size=vector_dim),
            min_size=1,
        )
    ),
    st.booleans(),
    st.sampled_from(["\n", " \n", "\r\n"]),
    st.sampled_from(" \t"),
)
def test_vectors_of_any_dimension_round_trip(
    write_file, vectors, has_header, line_ending, separator
):
    lines = [separator.join([word, *map(repr, vector)]) for word, vector in vectors.items()]
    header = [f"{len(vectors)} {len(next(iter(vectors.values())))}"] * has_header

    assert (
        read_vector_lists(write_file(line_ending.join(header + lines)), *vectors, "absent")
        == vectors
    )


def test_token_with_spaces_does_not_match_its_first_word(write_file):
    path = write_file(
        "the 0 0\n. . . 1 1\nroute 66 1 1\nat\xa0home 1 1\n. 2 2\nroute 3 3\nat 4 4\n"
    )

    assert read_vector_lists(path, ".", "route", "at") == {
        ".": [2, 2],
        "route": [3, 3],
        "at": [4, 4],
    }


def test_exact_match_takes_precedence_over_case_insensitive_match(write_file):
    path = write_file("Door 1\ndoor 2\nParis 3\nPARIS 4\ndoor 5\n")

    assert read_vector_lists(path, "door", "paris") == {"door": [2], "paris": [3]}


def test_only_requested_words_are_parsed(write_file):
    assert read_vector_lists(write_file("a 1 2\nb x y\nc 3 4\n"), "c") == {"c": [3, 4]}


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "empty.txt", "line 1"),
        ("just some words\n", "prose.txt", "line 1"),
        ("a 1 2\nc 1\nb 1 2\n", "short.txt", "line 2: 'c' is not followed by 2 numbers"),
        ("a 1 2\nb 0.1 0.2 0.3\n", "long.txt", "line 2: 'b' is not followed by 2 numbers"),
        ("a 1 2\nb 1 x\n", "text.txt", "line 2"),
        ("a 1 2\nb 1 1e99\n", "huge.txt", "line 2: .* not finite"),
        ("5 2\na 1 2\n", "cut.txt", "has 1 of the 5 words"),
        (b"\x80\x04", "glove.pkl", "could run code"),
    ],
)
def test_invalid_file_error_includes_path_and_cause(write_file, content, name, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_vector_lists(write_file(content, name), "b")
