"""Predicate frames from tags and chunks: a verb with its subject, objects and phrases."""

import functools
from collections.abc import Sequence
from typing import Any

from selftrain import Tag

_GRAMMAR = """
NP: {<DETERMINER>*<ADVERB|ADJECTIVE>*<NOUN>+(<OTHER><ADJECTIVE>*<NOUN>+)?}
    {<DETERMINER><ADJECTIVE|VERB>+<NP>}
    {<PRONOUN>}
VP: {<ADVERB>*<VERB>(<ADVERB>*<VERB>)*}
PP: {<PREPOSITION>+<NP>}
"""
# The tagger labels these as prepositions, but they start a new clause.
_CLAUSE_OPENERS = frozenset({"while", "whilst", "because", "as", "although", "until", "whereas"})


@functools.cache
def _create_chunker() -> Any:
    from nltk import RegexpParser

    return RegexpParser(_GRAMMAR)


def _parse_chunks(words: Sequence[str], tags: Sequence[int]) -> list[tuple[str, list[int]]]:
    """Return the label and the word indices of each chunk."""
    tag_names = [
        "CONJUNCTION" if word in _CLAUSE_OPENERS else Tag(tag).name
        for word, tag in zip(words, tags, strict=True)
    ]
    return [
        (node[1], [node[0]])
        if isinstance(node, tuple)
        else (node.label(), [index for index, _ in node.leaves()])
        for node in _create_chunker().parse(list(enumerate(tag_names)))
    ]


def find_predicate_frames(words: Sequence[str], tags: Sequence[int]) -> list[list[int]]:
    """Return, for each verb group, the word indices of its subject, verbs and complements.

    `tags` has one `Tag` value per word. The result is empty if no word is a verb.
    """
    if Tag.VERB not in tags:
        return []
    chunks = _parse_chunks(words, tags)
    labels = [label for label, _ in chunks] + ["END", "END"]
    predicate_frames: list[list[int]] = []
    subject: list[int] = []
    current_frame: list[int] | None = None
    is_new_clause = True
    for index, (label, indices) in enumerate(chunks):
        if label == "VP":
            current_frame = subject + indices  # "sits and reads" share their subject
            predicate_frames.append(current_frame)
            is_new_clause = False
        elif label in ("CONJUNCTION", "PUNCTUATION"):
            # "a cup and a plate" continues the clause; "and a dog barks" or "and reads" does not.
            if labels[index + 1] != "NP" or labels[index + 2] == "VP":
                current_frame, is_new_clause = None, True
            elif current_frame is not None or not is_new_clause:
                (subject if current_frame is None else current_frame).extend(indices)
        elif current_frame is not None:
            current_frame.extend(indices)
        elif label == "NP" and is_new_clause:
            subject, is_new_clause = list(indices), False
        elif not is_new_clause:
            subject.extend(indices)
    return predicate_frames
