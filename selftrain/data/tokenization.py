"""Tokenization, part-of-speech tagging and vocabulary selection."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Container, Iterable
from itertools import chain, filterfalse
from typing import Any

import attrs

from selftrain.core.backbone import PREPROCESSING_VERSION, Inputs
from selftrain.core.batch import Tag
from selftrain.utils.submodules import import_submodule

Words = tuple[str, ...]

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+")
# Thai, kana and Han are written without spaces, so each character becomes a token.
_UNSPACED_SCRIPTS = "[\u0e00-\u0e7f\u3000-\u30ff\u3400-\u9fff\uff00-\uff0f]"
_COMBINING_MARKS = (
    "[\u0300-\u036f\u0e31\u0e34-\u0e3a\u0e47-\u0e4e\u302a-\u302f\u3099\u309a"
    "\ufe00-\ufe0f\U000e0100-\U000e01ef]"
)
_PLAIN_TEXT = re.compile(r"[a-z ]*\.?")
# The only runs of plain letters that nltk splits.
_CONTRACTIONS = re.compile("cannot|gimme|gonna|gotta|lemme|wanna")
_PENN_TAGS = {
    "NN": Tag.NOUN,
    "VB": Tag.VERB,
    "JJ": Tag.ADJECTIVE,
    "RB": Tag.ADVERB,
    "CC": Tag.CONJUNCTION,
    **dict.fromkeys(("IN", "TO", "RP"), Tag.PREPOSITION),
    **dict.fromkeys(("DT", "CD", "PRP$"), Tag.DETERMINER),
    **dict.fromkeys(("PR", "WP"), Tag.PRONOUN),
}


@functools.cache
def _get_nltk_tokenizer() -> Any:
    return import_submodule("nltk.tokenize.destructive").NLTKWordTokenizer()


@functools.lru_cache(maxsize=2**19)
def tokenize(sentence: str, version: int = PREPROCESSING_VERSION) -> Words:
    """Return nltk's word tokens in lowercase, including punctuation.

    Version 1 splits combining marks from unspaced letters, and so treats them as punctuation.
    """
    text = unicodedata.normalize("NFC", sentence).lower().replace("’", "'").strip()
    # Fast path for most captions, 30 times faster than nltk.
    if _PLAIN_TEXT.fullmatch(text) and not _CONTRACTIONS.search(text):
        return tuple(text.replace(".", " .").split())
    character_pattern = (
        _UNSPACED_SCRIPTS if version == 1 else f"{_UNSPACED_SCRIPTS}{_COMBINING_MARKS}*"
    )
    parts = _SENTENCE_END.split(re.sub(character_pattern, r" \g<0> ", text))
    return tuple(word for part in parts for word in _get_nltk_tokenizer().tokenize(part))


@functools.lru_cache(maxsize=2**17)
def is_punctuation(word: str) -> bool:
    return not any(character.isalnum() for character in word)


@functools.lru_cache(maxsize=2**17)
def _get_lexicon_tag(word: str) -> Tag:
    if is_punctuation(word):
        return Tag.PUNCTUATION
    penn_tag = import_submodule("textblob.en").parser.find_tags([word])[0][1]
    return _PENN_TAGS.get(penn_tag) or _PENN_TAGS.get(penn_tag[:2], Tag.OTHER)


def tag_words(words: Words) -> list[Tag]:
    """Return part-of-speech tags from textblob's lexicon, correcting verbs tagged as nouns."""
    tags = [_get_lexicon_tag(word) for word in words]
    has_no_verb = Tag.VERB not in tags
    # The lexicon tags "drinks" in "a person drinks" as a noun.
    for index in range(1, len(words)):
        follows_subject = tags[index - 1] in (Tag.NOUN, Tag.PRONOUN, Tag.ADVERB)
        if follows_subject and tags[index] == Tag.NOUN and words[index].endswith(("s", "ing")):
            precedes_object = tags[index + 1 : index + 2] == [Tag.DETERMINER]
            if has_no_verb or precedes_object:
                tags[index], has_no_verb = Tag.VERB, False
    return tags


@attrs.frozen
class Vocabulary:
    """The mapping from words to ids. Id 0 is the padding and end token. `len` counts all ids.

    Attributes:
        words: The n known words, which have the ids 1 to n.
        has_unknown_id: Whether id n + 1 is reserved for unknown words.
        ids: Id by word.
    """

    words: Words = attrs.field(converter=tuple[str, ...], repr=False)
    has_unknown_id: bool = True
    ids: dict[str, int] = attrs.field(init=False, eq=False, repr=False)

    @ids.default
    def _create_ids(self) -> dict[str, int]:
        return {word: word_id for word_id, word in enumerate(self.words, start=1)}

    def __len__(self) -> int:
        return 1 + len(self.words) + self.has_unknown_id


def tokenize_input(sentence: str, inputs: Inputs, version: int) -> Words:
    """Tokenize `sentence`, dropping punctuation unless `inputs.punctuation` is set."""
    words = tokenize(sentence, version)
    return words if inputs.punctuation else tuple(filterfalse(is_punctuation, words))


def select_words(
    sentences: Iterable[str],
    inputs: Inputs,
    version: int,
    words_with_vectors: Container[str] | None,
) -> list[str]:
    """Return the words that get an id, most frequent first."""
    tokenized_sentences = (
        tokenize_input(text, inputs, version)[: inputs.max_words] for text in sentences
    )
    counts = Counter(chain.from_iterable(tokenized_sentences))
    # Words seen once train the unknown word's embedding, unless they exceed a fifth of all tokens.
    singleton_count = sum(count == 1 for count in counts.values())
    default_min_count = 2 if singleton_count <= counts.total() / 5 else 1

    def is_selected(word: str) -> bool:
        if words_with_vectors is not None and word in words_with_vectors:
            return counts[word] >= (inputs.min_word_count or 1)
        is_allowed = words_with_vectors is None or not inputs.require_word_vectors
        return is_allowed and counts[word] >= (inputs.min_word_count or default_min_count)

    return [word for word, _ in counts.most_common() if is_selected(word)][: inputs.vocabulary]
