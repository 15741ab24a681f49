"""Loads a text encoder with transformers or sentence-transformers."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from selftrain import InputError, PretrainedModel, loading_pretrained, optional_module
from selftrain_backbones.match.direct_encoders import load_direct_encoder

MAX_BATCH_SIZE = 128  # sentences
_MAX_TOKEN_COUNT = 256  # limit for a model without modules.json
# Text encoding never reads these, and checkpoints of language models have no pooler.
_UNUSED_WEIGHT_PREFIXES = ("pooler.", "vision_model.", "visual_projection.", "logit_")


class EncoderModel(Protocol):
    """A loaded text encoder that truncates its input to `max_token_count` tokens."""

    max_token_count: int
    accepts_mixed_lengths: bool  # whether `encode` accepts different token counts

    def count_tokens(self, sentences: Sequence[str]) -> list[int]:
        """Return each sentence's number of tokens before truncation."""

    def encode(self, sentences: Sequence[str], device: torch.device) -> Tensor:
        """Return the (B, D) embeddings of `sentences`."""


def load_encoder_model(source: PretrainedModel) -> EncoderModel:
    """Load `source` on the CPU.

    Raises:
        InputError: Its safetensors weights or tokenizer files are missing or incomplete.
        PluginError: The `text` extra is not installed.
    """
    if direct_encoder := load_direct_encoder(source):
        return direct_encoder
    with loading_pretrained(f"text encoder {source.name}", "text") as transformers:
        directory = source.fetch_directory("tokenizer*.json")
        if source.uses_modules is not False and (directory / "modules.json").is_file():
            return _SentenceTransformer(directory, source.name)
        return _Transformer(transformers, directory, source.name)


class _SentenceTransformer:
    """A model with modules.json, which defines its pooling, dense layers and prompt."""

    accepts_mixed_lengths = False

    def __init__(self, directory: Path, name: str) -> None:
        module_paths = [
            module["path"] for module in json.loads((directory / "modules.json").read_bytes())
        ]
        for module_path in module_paths:
            for pickle_path in (
                (directory / module_path).rglob("pytorch_model.bin") if module_path else ()
            ):
                if not pickle_path.with_name("model.safetensors").is_file():
                    raise OSError(
                        f"{pickle_path} is a pickle; expected model.safetensors next to it."
                    )
        model_options = {"use_safetensors": True, "dtype": torch.float32}
        self._model = optional_module("sentence_transformers", "text").SentenceTransformer(
            str(directory),
            device="cpu",
            trust_remote_code=False,
            local_files_only=True,
            model_kwargs=model_options,
        )
        for module, module_path in zip(self._model, module_paths, strict=False):
            if (network := getattr(module, "auto_model", None)) is not None:
                # sentence-transformers discards the loading report, so it is requested again.
                _, loading_info = type(network).from_pretrained(
                    directory / module_path,
                    config=network.config,
                    output_loading_info=True,
                    **model_options,
                )
                _reject_missing_weights(name, loading_info["missing_keys"])
                _reject_empty_tokenizer(name, module.tokenizer)
        _make_heads_batch_independent(self._model)
        self._prompt = self._model.prompts.get(self._model.default_prompt_name) or ""
        self.max_token_count: int = self._model.max_seq_length or 2**31

    def count_tokens(self, sentences: Sequence[str]) -> list[int]:
        return [len(self._model.tokenizer.encode(self._prompt + text)) for text in sentences]

    def encode(self, sentences: Sequence[str], device: torch.device) -> Tensor:
        embeddings: Tensor = self._model.encode(
            list(sentences),
            batch_size=len(sentences),
            device=str(device),
            convert_to_tensor=True,
            show_progress_bar=False,
        )
        return embeddings


class _Transformer:
    """The text tower of a CLIP-like model, or the mean of any other model's token embeddings."""

    accepts_mixed_lengths = False

    def __init__(self, transformers: Any, directory: Path, name: str) -> None:
        config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
        is_t5 = config.model_type in ("t5", "mt5", "umt5")  # their decoder would need an input
        model_class = transformers.AutoModelForTextEncoding if is_t5 else transformers.AutoModel
        self._model, loading_info = model_class.from_pretrained(
            directory,
            trust_remote_code=False,
            use_safetensors=True,
            dtype=torch.float32,
            output_loading_info=True,
        )
        _reject_missing_weights(name, loading_info["missing_keys"])
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(
            directory, trust_remote_code=False
        )
        _reject_empty_tokenizer(name, self._tokenizer)
        _make_heads_batch_independent(self._model)
        # SigLIP was trained on lower case, and pools the last, padded, position.
        self._is_siglip = config.model_type.startswith("siglip")
        position_count = getattr(
            config.get_text_config(), "max_position_embeddings", _MAX_TOKEN_COUNT
        )
        self.max_token_count: int = min(
            position_count, self._tokenizer.model_max_length, _MAX_TOKEN_COUNT
        )

    def count_tokens(self, sentences: Sequence[str]) -> list[int]:
        return list(map(len, self._tokenize(sentences, verbose=False)["input_ids"]))

    def encode(self, sentences: Sequence[str], device: torch.device) -> Tensor:
        tokens = self._tokenize(
            sentences,
            padding="max_length" if self._is_siglip else False,
            truncation=True,
            max_length=self.max_token_count,
            return_tensors="pt",
        ).to(device)
        if self._model.device != device:
            self._model.to(device)
        if hasattr(self._model, "get_text_features"):
            embeddings = self._model.get_text_features(input_ids=tokens["input_ids"]).pooler_output
        else:
            embeddings = self._model(**tokens).last_hidden_state.mean(dim=1)
        return torch.as_tensor(embeddings)

    def _tokenize(self, sentences: Sequence[str], **options: Any) -> Any:
        texts = [text.lower() if self._is_siglip else text for text in sentences]
        return self._tokenizer(texts, **options)


def _make_heads_batch_independent(model: nn.Module) -> None:
    """Apply linear layers to pooled (B, D) inputs row by row: B = 1 would round differently."""

    def recompute_rows(layer: nn.Linear, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if output.ndim != 2 or not 1 < len(output) <= MAX_BATCH_SIZE:
            return output
        return torch.cat([layer.forward(row) for row in inputs[0].split(1)])

    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(recompute_rows)


def _reject_empty_tokenizer(name: str, tokenizer: Any) -> None:
    """Without its files, transformers creates a tokenizer that has only special tokens."""
    if tokenizer is not None and len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise InputError(
            f"The text encoder {name} has no tokenizer files, so every word would be unknown. "
            "Save its tokenizer into the same directory."
        )


def _reject_missing_weights(name: str, missing_keys: Iterable[str]) -> None:
    if required_keys := sorted(
        key for key in missing_keys if not key.startswith(_UNUSED_WEIGHT_PREFIXES)
    ):
        raise InputError(
            f"The text encoder {name} lacks weights, such as {required_keys[0]}, which would be "
            "randomly initialized. Provide a complete model whose weights match its config.json."
        )
