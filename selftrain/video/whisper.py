"""Speech recognition with Whisper, restricted to detected voice activity."""

import functools
import itertools
import math
import statistics
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from selftrain.errors import InputError
from selftrain.utils import quantization
from selftrain.utils.devices import choose_device
from selftrain.utils.filesystem import PathLike
from selftrain.utils.pretrained import PretrainedModel
from selftrain.utils.registry import loading_pretrained, optional_module
from selftrain.video.audio import SAMPLE_RATE, SpeechChunk, decode_audio, find_speech_chunks
from selftrain.video.subtitles import Cue

_ENGLISH_TOKEN = "<|en|>"
_ENGLISH_PRIOR_ODDS = 20.0  # short accented English is often detected as another language
_BATCH_SIZE = 8
_SECONDS_PER_TIMESTAMP = 0.02
_MAX_TOKEN_COUNT = 224
# Whisper's own thresholds for a failed decoding (Radford et al., 2022, section 4.5).
_MIN_LOG_PROBABILITY = -1.0
_MAX_COMPRESSION_RATIO = 2.4
_MAX_WORDS_PER_SECOND = 8.0  # of voice activity; fast speech has 4 to 5
_MIN_VOICED_SECONDS = 0.4  # detected intervals are padded by 0.3 s on each side
_MIN_RETRY_SECONDS = 1.5
_MIN_OVERLAP_SECONDS = 0.7  # of a cue with an interval that determines its start or end
_MAX_PAUSE_SECONDS = 1.5  # within a cue
_PUNCTUATION_BONUS_SECONDS = 0.8  # how far the split at a pause may move to reach punctuation

type _Token = tuple[int, float]  # the id and its log probability


@attrs.frozen
class _Segment:
    """Decoded text between two timestamp tokens, with the mean log probability of its tokens."""

    cue: Cue
    log_probability: float


class Transcriber:
    """A Whisper model, whose weights are loaded on first use.

    Whisper produces fluent text for silence, noise and music, with high probability. It therefore
    receives only detected speech, and its output is filtered again by `_create_valid_cues`.

    Args:
        model: A Hub id with an optional `@revision`, or a directory.
        language: A language code such as "en". None detects it in each video.
        device: The PyTorch device. None selects a GPU if one is available.
    """

    def __init__(
        self, model: PathLike, language: str | None = None, device: str | None = None
    ) -> None:
        self._model_name = model
        self._language_token = language and f"<|{language.lower().partition('-')[0]}|>"
        self._device = choose_device(device, allow_any_type=True)
        self._dtype = torch.float16 if self._device.type == "cuda" else torch.float32

    def load_model(self) -> None:
        """Load the weights now. Raise `InputError` if the model or the language is invalid."""
        config = self._processor_and_network[1].generation_config
        language_tokens = config.lang_to_id if config.is_multilingual else [_ENGLISH_TOKEN]
        if self._language_token and self._language_token not in language_tokens:
            language_codes = " ".join(sorted(token.strip("<|>") for token in language_tokens))
            raise InputError(
                f"{self._model_name} cannot transcribe --language "
                f"{self._language_token.strip('<|>')}. Pass one of: {language_codes}"
            )

    def transcribe_video(self, path: Path) -> list[Cue]:
        """Return the video's speech in order of time; an empty list if it has no speech or audio.

        Raises:
            InputError: The video cannot be decoded.
        """
        cues, language_token = [], self._language_token
        chunks, queue = find_speech_chunks(decode_audio(path)), list[SpeechChunk]()
        while queue := [*queue, *itertools.islice(chunks, max(0, _BATCH_SIZE - len(queue)))]:
            batch, queue = queue[:_BATCH_SIZE], queue[_BATCH_SIZE:]
            # The spectrogram, which is computed on the CPU, and `Float16Linear` require float32.
            with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
                language_token, segments_by_chunk = self._decode_chunks(batch, language_token)
            for chunk, segments in zip(batch, segments_by_chunk, strict=True):
                chunk_cues = _create_valid_cues(chunk, segments)
                cues += chunk_cues
                queue += _get_retry_chunks(chunk, chunk_cues)
        return sorted(cues)

    @torch.inference_mode()
    def _decode_chunks(
        self, chunks: Sequence[SpeechChunk], language_token: str | None
    ) -> tuple[str, list[list[_Segment]]]:
        """Return `language_token`, or the first chunk's if None, and each chunk's segments."""
        processor, network = self._processor_and_network
        config = network.generation_config
        waveforms = [chunk.samples for chunk in chunks]
        inputs = processor(waveforms, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        spectrograms = inputs.input_features.to(self._device, self._dtype)
        # One at a time on a CPU, so that activations stay in its cache.
        batches = spectrograms.split(1 if self._device.type == "cpu" else _BATCH_SIZE)
        audio_states = torch.cat([network.model.encoder(batch)[0] for batch in batches])
        language_token = language_token or _detect_language(network, audio_states[:1])
        prompt_ids = [config.decoder_start_token_id]
        if config.is_multilingual:
            prompt_ids += config.lang_to_id[language_token], config.task_to_id["transcribe"]
        sequences = _decode_greedily(network, audio_states, prompt_ids)
        return language_token, list(map(self._parse_segments, chunks, sequences, strict=True))

    def _parse_segments(self, chunk: SpeechChunk, tokens: Sequence[_Token]) -> list[_Segment]:
        processor, network = self._processor_and_network
        first_timestamp_id = network.generation_config.no_timestamps_token_id + 1
        token_ids, log_probabilities = zip(*tokens, strict=True)
        # Text ids precede the end-of-text id, and timestamp ids follow it.
        end_id = processor.tokenizer.eos_token_id
        times_by_index = {
            index: chunk.convert_to_video_time(
                (token_id - first_timestamp_id) * _SECONDS_PER_TIMESTAMP
                if token_id >= first_timestamp_id
                else math.inf
            )
            for index, token_id in enumerate(token_ids)
            if token_id >= end_id
        }
        segments = []
        for (first_index, start), (last_index, end) in itertools.pairwise(times_by_index.items()):
            if text_ids := list(token_ids[(text_slice := slice(first_index + 1, last_index))]):
                text = processor.decode(text_ids, clean_up_tokenization_spaces=False)
                log_probability = statistics.fmean(log_probabilities[text_slice])
                segments.append(_Segment(Cue(start, end, " ".join(text.split())), log_probability))
        return segments

    @functools.cached_property
    def _processor_and_network(self) -> tuple[Any, Any]:
        """The processor, and the network in eval mode. On an x86 CPU it is quantized."""
        with loading_pretrained(f"Whisper model {self._model_name}", "video") as transformers:
            directory = PretrainedModel.from_name(self._model_name).fetch_directory(
                "generation_config.json", "preprocessor_config.json", "tokenizer*.json"
            )
            network, loading_info = transformers.WhisperForConditionalGeneration.from_pretrained(
                directory, use_safetensors=True, dtype=self._dtype, output_loading_info=True
            )
            if loading_info["missing_keys"]:
                raise InputError(
                    f"{self._model_name} lacks weights such as "
                    f"{min(loading_info['missing_keys'])}. Pass a Whisper model as --whisper-model."
                )
            processor = transformers.WhisperProcessor.from_pretrained(directory)
        if self._device.type == "cpu" and quantization.has_fast_int8():
            quantization.quantize_linear_layers(network.model.encoder, quantization.Int8Linear)
        if self._device.type == "cpu" and quantization.has_packed_float16():
            # Whisper was published in float16, so this loses nothing.
            quantization.quantize_linear_layers(network, quantization.Float16Linear)
        return processor, network.to(self._device).eval()


def _detect_language(network: Any, audio_states: Tensor) -> str:
    """Return the token of the most probable language of (1, 1500, D) encoder outputs."""
    config = network.generation_config
    if not config.is_multilingual:
        return _ENGLISH_TOKEN
    start_ids = torch.tensor([[config.decoder_start_token_id]], device=audio_states.device)
    output = network(encoder_outputs=(audio_states,), decoder_input_ids=start_ids)
    logits = output.logits[0, -1].tolist()
    scores: dict[str, float] = {token: logits[index] for token, index in config.lang_to_id.items()}
    scores[_ENGLISH_TOKEN] += math.log(_ENGLISH_PRIOR_ODDS)
    return max(scores, key=scores.__getitem__)


def _decode_greedily(
    network: Any, audio_states: Tensor, prompt_ids: Sequence[int]
) -> list[list[_Token]]:
    """Return the tokens after `prompt_ids` for each row of (B, 1500, D) encoder outputs.

    Unlike `generate`, it removes finished rows from the batch and keeps no scores.
    """
    config = network.generation_config
    end_ids = torch.tensor(config.eos_token_id, device=audio_states.device)  # one or several
    processor_class = optional_module("transformers", "video").WhisperTimeStampLogitsProcessor
    apply_timestamp_rules = processor_class(config, begin_index=len(prompt_ids))
    sequences: list[list[_Token]] = [[] for _ in audio_states]
    token_ids = torch.tensor([prompt_ids] * len(sequences), device=audio_states.device)
    unfinished_sequences, input_ids, cache = sequences, token_ids, None
    for _ in range(_MAX_TOKEN_COUNT):
        output = network.model.decoder(
            input_ids, encoder_hidden_states=audio_states, cache=cache, use_cache=True
        )
        cache = output.cache
        logits = network.proj_out(output.last_hidden_state[:, -1]).float()
        logits[:, config.suppress_tokens or []] = -math.inf
        log_probabilities, next_ids = apply_timestamp_rules(token_ids, logits).log_softmax(1).max(1)
        tokens = zip(next_ids.tolist(), log_probabilities.tolist(), strict=True)
        for sequence, token in zip(unfinished_sequences, tokens, strict=True):
            sequence.append(token)
        token_ids = torch.cat([token_ids, next_ids[:, None]], dim=1)
        unfinished_rows = torch.isin(next_ids, end_ids, invert=True).nonzero()[:, 0]
        if not len(unfinished_rows):
            break
        if len(unfinished_rows) < len(token_ids):
            unfinished_sequences = [unfinished_sequences[row] for row in unfinished_rows.tolist()]
            token_ids, audio_states = token_ids[unfinished_rows], audio_states[unfinished_rows]
            cache.batch_select_indices(unfinished_rows)
        input_ids = token_ids[:, -1:]
    return sequences


def _create_valid_cues(chunk: SpeechChunk, segments: Sequence[_Segment]) -> list[Cue]:
    """Return the plausible segments of `chunk`, trimmed to its voice activity."""
    cues: list[Cue] = []
    for segment in segments:
        start, end, text = segment.cue
        voiced_seconds = chunk.count_voiced_seconds(start, end)
        if (
            segment.log_probability >= _MIN_LOG_PROBABILITY
            and len(text.split()) <= _MAX_WORDS_PER_SECOND * voiced_seconds
            and voiced_seconds >= _MIN_VOICED_SECONDS
            and any(map(str.isalnum, text))
        ):
            cues += _split_words_at_pauses(text.split(), chunk.intersect_intervals(start, end))
    text_bytes = " ".join(cue.text for cue in cues).encode()
    is_repetition_loop = len(text_bytes) > _MAX_COMPRESSION_RATIO * len(zlib.compress(text_bytes))
    return [] if is_repetition_loop else cues


def _split_words_at_pauses(
    words: Sequence[str], intervals: Sequence[tuple[float, float]]
) -> Iterator[Cue]:
    """Split a segment at the long pauses between `intervals`, which Whisper did not receive."""
    # Whisper's timestamps often include the edge of the adjacent utterance.
    intervals = [
        (start, end) for start, end in intervals if end - start >= _MIN_OVERLAP_SECONDS
    ] or intervals
    total_seconds = sum(end - start for start, end in intervals)
    character_counts = [0, *itertools.accumulate(len(word) + 1 for word in words)]
    word_times = np.array(character_counts) * total_seconds / character_counts[-1]
    is_clause_end = np.array([False, *(not word[-1].isalnum() for word in words)])
    cue_start, first_index, elapsed_seconds = intervals[0][0], 0, 0.0
    for (start, end), (next_start, _) in itertools.pairwise([*intervals, (math.inf, math.inf)]):
        elapsed_seconds += end - start
        if next_start - end > _MAX_PAUSE_SECONDS:
            costs = abs(word_times - elapsed_seconds) - _PUNCTUATION_BONUS_SECONDS * is_clause_end
            last_index = len(words) if next_start == math.inf else int(costs.argmin())
            if last_index > first_index:
                yield Cue(cue_start, end, " ".join(words[first_index:last_index]))
            cue_start, first_index = next_start, last_index


def _get_retry_chunks(chunk: SpeechChunk, cues: Sequence[Cue]) -> list[SpeechChunk]:
    """Return shorter chunks to decode again: the speech after `cues`, or both halves if none."""
    if cues:
        is_incomplete = chunk.count_voiced_seconds(cues[-1].end, math.inf) >= _MIN_RETRY_SECONDS
        return [chunk.crop_to_interval(cues[-1].end, math.inf)] if is_incomplete else []
    if len(chunk.intervals) == 1:
        return []
    split_seconds = chunk.intervals[len(chunk.intervals) // 2][0]
    return [
        chunk.crop_to_interval(0, split_seconds),
        chunk.crop_to_interval(split_seconds, math.inf),
    ]
