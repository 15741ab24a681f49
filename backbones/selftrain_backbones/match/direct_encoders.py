"""The two default text encoders in plain torch, on memory-mapped weights.

Importing transformers takes several times as long as a query. A model takes this path only if its
configuration files are byte for byte those of a default, so no setting can be misread.
"""

import contextlib
import functools
import re
from collections.abc import Sequence
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from selftrain import SIGLIP_DIGESTS, PretrainedLayers, PretrainedModel, optional_module

_SIGLIP_DIGESTS = SIGLIP_DIGESTS | {
    "tokenizer_config.json": "14afe629fe4959b9",
    "tokenizer.model": "61a7b147390c6458",
    "tokenizer.json": None,
}
# sentence-transformers/all-MiniLM-L6-v2
_MINILM_DIGESTS = {
    "config.json": "953f9c0d463486b1",
    "model.safetensors": "a1621c79b67c1aa2",
    "tokenizer_config.json": "acb92769e8195aab",
    "tokenizer.json": "be50c3628f2bf5bb",
}
_MINILM_MODULE_DIGESTS = {
    "modules.json": "84e40c8e006c9b1d",
    "1_Pooling/config.json": "4be450dde3b0273b",
    "sentence_bert_config.json": "fc1993fde0a95c24",
    "config_sentence_transformers.json": "061ca9d39661d6c6",
}
# Special tokens and runs of whitespace, which tokenizer.model and tokenizer.json split differently.
_AMBIGUOUS_TEXT_PATTERN = re.compile(r"[<\[▁]|\s\s|[^\S ]")
_PAD_ID, _END_ID = 0, 1  # of SigLIP 2


def load_direct_encoder(source: PretrainedModel) -> SiglipEncoder | BertEncoder | None:
    """Return an `EncoderModel` if `source` is a default encoder or a copy of one, or else None."""
    module_digests = {} if source.uses_modules is False else _MINILM_MODULE_DIGESTS
    with contextlib.suppress(safetensors.SafetensorError):  # the general loader reports it
        if directory := source.find_matching_directory(_MINILM_DIGESTS | module_digests):
            return BertEncoder(directory)
        if directory := source.find_matching_directory(_SIGLIP_DIGESTS):
            return SiglipEncoder(directory)
    return None


class BertEncoder:
    """The mean of BERT's token embeddings. A batch's tokens are concatenated, without padding."""

    accepts_mixed_lengths = True

    def __init__(self, directory: Path, head_count: int = 12, max_token_count: int = 256) -> None:
        self.max_token_count = max_token_count
        self._layers = PretrainedLayers(directory, "", head_count, epsilon=1e-12)
        self._tokenizer = _load_json_tokenizer(directory)

    def count_tokens(self, sentences: Sequence[str]) -> list[int]:
        return list(map(len, self._tokenizer.encode_batch_fast(sentences)))

    def encode(self, sentences: Sequence[str], device: torch.device) -> Tensor:
        raw_ids = [encoding.ids for encoding in self._tokenizer.encode_batch_fast(sentences)]
        ids = [[*row[:-1][: self.max_token_count - 1], row[-1]] for row in raw_ids]  # keeps [SEP]
        layers = self._layers
        layers.convert_weights(device)
        word_embeddings, type_embeddings, position_embeddings = (
            layers.weights[f"embeddings.{name}_embeddings.weight"]
            for name in ("word", "token_type", "position")
        )
        lengths = list(map(len, ids))
        shapes = [(len(list(run)), length) for length, run in groupby(lengths)]
        states = (
            word_embeddings[torch.tensor(list(chain.from_iterable(ids)), device=device)]
            + type_embeddings[0]
        )
        states += torch.cat([position_embeddings[:length] for length in lengths])
        states = layers.apply_norm(states, "embeddings.LayerNorm")
        for index in range(layers.layer_count):
            prefix = f"encoder.layer.{index}"
            hidden = self._apply_attention(states, f"{prefix}.attention.self", shapes)
            states = layers.apply_linear(hidden, f"{prefix}.attention.output.dense").add_(states)
            states = layers.apply_norm(states, f"{prefix}.attention.output.LayerNorm")
            hidden = torch.ops.aten.gelu_(
                layers.apply_linear(states, f"{prefix}.intermediate.dense")
            )
            states = layers.apply_linear(hidden, f"{prefix}.output.dense").add_(states)
            states = layers.apply_norm(states, f"{prefix}.output.LayerNorm")
        return torch.stack([tokens.mean(dim=0) for tokens in states.split(lengths)])

    def _apply_attention(self, states: Tensor, name: str, shapes: list[tuple[int, int]]) -> Tensor:
        """Apply self-attention to (N, D) `states`: consecutive batches of `shapes` (B, L)."""
        sizes = [count * length for count, length in shapes]
        names = tuple(f"{name}.{role}" for role in ("query", "key", "value"))
        projections = [tensor.split(sizes) for tensor in self._layers.apply_linears(states, names)]
        outputs = [
            self._layers.apply_attention(*(tensor.unflatten(0, shape) for tensor in inputs))
            for shape, *inputs in zip(shapes, *projections, strict=True)
        ]
        return torch.cat([output.flatten(0, 1) for output in outputs])


class SiglipEncoder:
    """SigLIP's text tower, which reads lower case and pools the last, padded, position."""

    accepts_mixed_lengths = False

    def __init__(self, directory: Path, head_count: int = 12) -> None:
        self._directory = directory
        self._layers = PretrainedLayers(directory, "text_model.", head_count)
        self.max_token_count = len(self._layers.weights["embeddings.position_embedding.weight"])

    def count_tokens(self, sentences: Sequence[str]) -> list[int]:
        return [len(self.tokenize_sentence(sentence)) + 1 for sentence in sentences]

    def tokenize_sentence(self, sentence: str) -> list[int]:
        """Return the token ids of `sentence`, without the end token."""
        if _AMBIGUOUS_TEXT_PATTERN.search(text := sentence.lower()):
            return list(self._json_tokenizer.encode(text, add_special_tokens=False).ids)
        return list(self._sentencepiece.encode(text))

    def encode(self, sentences: Sequence[str], device: torch.device) -> Tensor:
        ids = torch.full((len(sentences), self.max_token_count), _PAD_ID)
        for row, sentence in zip(ids, sentences, strict=True):
            tokens = [*self.tokenize_sentence(sentence)[: self.max_token_count - 1], _END_ID]
            row[: len(tokens)] = torch.tensor(tokens)
        layers = self._layers
        layers.convert_weights(device)
        states = layers.weights["embeddings.token_embedding.weight"][ids.to(device)]
        states = layers.apply_siglip_encoder(states, "tanh")
        pooled_states = layers.apply_norm(states[:, -1], "final_layer_norm")
        # Row by row, since a batch of one would round differently.
        return torch.cat([layers.apply_linear(row, "head") for row in pooled_states.split(1)])

    @functools.cached_property
    def _sentencepiece(self) -> Any:
        """The SentencePiece tokenizer, which loads 30 times as fast as tokenizer.json (34 MB)."""
        model = (self._directory / "tokenizer.model").read_bytes()
        return optional_module("sentencepiece", "text").SentencePieceProcessor(model_proto=model)

    @functools.cached_property
    def _json_tokenizer(self) -> Any:
        return _load_json_tokenizer(self._directory)


def _load_json_tokenizer(directory: Path) -> Any:
    tokenizers = optional_module("tokenizers", "text")
    tokenizer = tokenizers.Tokenizer.from_buffer((directory / "tokenizer.json").read_bytes())
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
