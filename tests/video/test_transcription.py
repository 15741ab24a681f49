import math
import os
import shutil

import av
import numpy as np
import pytest
import torch
import transformers
from pytest import approx  # noqa: PT013

from benchmarks.speech import create_nonspeech_signals, synthesize_subtitle_audio, write_blank_video
from selftrain import InputError, extract
from selftrain.io.features import open_modalities
from selftrain.video import DEFAULT_WHISPER_MODEL, audio, whisper
from selftrain.video.audio import SAMPLE_RATE, SpeechChunk, decode_audio, find_speech_chunks
from selftrain.video.subtitles import Cue, read_subtitles, write_subtitles
from selftrain.video.whisper import Transcriber, _Segment
from tests.manual import get_code_blocks, run_commands
from tests.video.clips import MeanColorExtractor, create_solid_image, write_gray_video

requires_espeak = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
SCRIPT_CUES = [
    Cue(3, 8, "Now put the chicken in the oven."),
    Cue(14, 20, "Then wait for twenty minutes."),
]


def write_tone_video(path, audio_start, tone_time):
    """Write 4 s of video whose stereo audio track starts late and has one tone of 0.5 s."""
    times = audio_start + np.arange(2 * 44_100) / 44_100
    samples = np.sin(3000 * times) * (tone_time <= times) * (times < tone_time + 0.5) / 2
    with av.open(path, "w") as container:
        video_stream = container.add_stream("libx264", 5, width=64, height=48)
        audio_stream = container.add_stream("aac", 44_100, layout="stereo")
        for _ in range(20):
            container.mux(video_stream.encode(av.VideoFrame.from_ndarray(create_solid_image(9))))
        frame = av.AudioFrame.from_ndarray(np.float32([0 * samples, samples]), "fltp", "stereo")
        frame.sample_rate, frame.pts = 44_100, round(audio_start * 44_100)
        container.mux([*video_stream.encode(), *audio_stream.encode(frame), *audio_stream.encode()])
    return path


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_audio_is_aligned_with_the_video(tmp_path, suffix):
    path = write_tone_video(tmp_path / f"a{suffix}", audio_start=1.5, tone_time=2.5)
    tone_indices = np.flatnonzero(abs(np.concatenate(list(decode_audio(path)))) > 0.1)
    assert tone_indices[[0, -1]] / SAMPLE_RATE == approx([2.5, 3], abs=0.06)


def test_whisper_is_not_loaded_when_audio_has_no_speech(tmp_path):
    transcriber, thread_count = Transcriber(tmp_path / "missing"), torch.get_num_threads()
    for name, samples in create_nonspeech_signals(seconds=4).items():
        write_blank_video(tmp_path / f"{name}.mp4", samples)
        assert transcriber.transcribe_video(tmp_path / f"{name}.mp4") == []
    assert transcriber.transcribe_video(write_gray_video(tmp_path / "no audio.mp4", [9])) == []
    assert torch.get_num_threads() == thread_count


@requires_espeak
@pytest.mark.parametrize("block_seconds", [4, 300])
def test_speech_is_detected_across_block_boundaries(tmp_path, monkeypatch, block_seconds):
    samples, synthesized_cues = synthesize_subtitle_audio(SCRIPT_CUES, 22)
    write_blank_video(tmp_path / "a.mp4", samples)
    monkeypatch.setattr(audio, "_BLOCK_SECONDS", block_seconds)
    (chunk,) = find_speech_chunks(decode_audio(tmp_path / "a.mp4"))
    assert list(chunk.intervals) == [approx(cue[:2], abs=0.5) for cue in synthesized_cues]
    start, end = chunk.intervals[1]
    waveform = np.concatenate(list(decode_audio(tmp_path / "a.mp4")))
    expected_samples = waveform[round(start * SAMPLE_RATE) : round(end * SAMPLE_RATE)]
    np.testing.assert_array_equal(chunk.crop_to_interval(start, end).samples, expected_samples)


def test_chunk_times_skip_the_removed_silence():
    chunk = SpeechChunk(np.zeros(8 * SAMPLE_RATE, np.float32), ((10, 13), (15, 20)))
    times = [chunk.convert_to_video_time(seconds) for seconds in (0, 2, 4, 30, math.inf)]
    assert times == [10, 12, 16, 20, 20]


def transcribe_with_decoder(monkeypatch, decode_chunk):
    """Transcribe speech at 10-13 s and 15-20 s, with `decode_chunk` in place of the network."""
    chunk = SpeechChunk(np.zeros(8 * SAMPLE_RATE, np.float32), ((10, 13), (15, 20)))
    monkeypatch.setattr(whisper, "find_speech_chunks", lambda _: iter([chunk]))
    monkeypatch.setattr(
        Transcriber,
        "_decode_chunks",
        lambda _, chunks, language_token: (language_token, map(decode_chunk, chunks)),
    )
    return Transcriber("unused", "en").transcribe_video("unused.mp4")


def test_segment_is_split_at_a_pause_near_its_punctuation(monkeypatch):
    # Without the period, 3 of 8 s would be nearest to the end of "So".
    segments = [
        _Segment(Cue(10, 20, "Stir it all well. So bake the bread for an hour or so."), -0.1)
    ]
    assert transcribe_with_decoder(monkeypatch, lambda _: segments) == [
        (10, 13, "Stir it all well."),
        (15, 20, "So bake the bread for an hour or so."),
    ]


def create_tiny_whisper():
    torch.manual_seed(0)
    token_ids = {"decoder_start_token_id": 21, "eos_token_id": 20, "pad_token_id": 20}
    sizes = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 32}
    config = transformers.WhisperConfig(**sizes, **token_ids, bos_token_id=20, init_std=1.0)
    network = transformers.WhisperForConditionalGeneration(config).eval()
    network.generation_config = transformers.GenerationConfig(
        **token_ids, suppress_tokens=[3, 21], no_timestamps_token_id=22, is_multilingual=False
    )
    return network


def test_transcription_ignores_autocast_of_caller(monkeypatch):
    chunk = SpeechChunk(np.sin(np.arange(SAMPLE_RATE, dtype=np.float32)), ((0, 1),))
    transcriber, sequences = Transcriber("unused", "en", "cpu"), []
    transcriber._processor_and_network = (
        transformers.WhisperFeatureExtractor(),
        create_tiny_whisper(),
    )
    monkeypatch.setattr(whisper, "_MAX_TOKEN_COUNT", 4)
    monkeypatch.setattr(whisper, "find_speech_chunks", lambda _: iter([chunk]))
    monkeypatch.setattr(
        transcriber, "_parse_segments", lambda _, tokens: sequences.append(tokens) or []
    )
    for is_enabled in (False, True):
        with torch.autocast("cpu", torch.bfloat16, is_enabled):
            transcriber.transcribe_video("unused.mp4")
    assert sequences[0] == sequences[1] != []


def test_greedy_decoding_matches_transformers():
    network = create_tiny_whisper()
    audio_states = torch.randn(6, 5, 12)
    with torch.inference_mode():
        sequences = whisper._decode_greedily(network, audio_states, [21])
    timestamp_rules = transformers.WhisperTimeStampLogitsProcessor(network.generation_config, 1)
    expected_ids = transformers.GenerationMixin.generate(
        network,
        encoder_outputs=transformers.modeling_outputs.BaseModelOutput(audio_states),
        logits_processor=[timestamp_rules],
        max_new_tokens=224,
    )
    assert len(set(map(len, sequences))) > 1  # rows leave the batch at different steps
    for sequence, row in zip(sequences, expected_ids[:, 1:].tolist(), strict=True):
        assert [token_id for token_id, _ in sequence] + [20] * (len(row) - len(sequence)) == row


@pytest.mark.parametrize(
    "hallucination",
    [
        _Segment(Cue(13.1, 14.9, "Thank you."), -0.1),
        _Segment(Cue(20, 30, "Thanks for watching!"), -0.1),
        _Segment(Cue(19.8, 30, "Please subscribe to my channel."), -0.1),
        _Segment(Cue(19.8, 30, "you"), -0.1),
        _Segment(Cue(15, 20, "Improbable words."), -1.5),
        _Segment(Cue(15, 20, "..."), -0.1),
    ],
    ids=["in a pause", "after the audio", "too fast", "in the padding", "improbable", "no words"],
)
def test_hallucinated_segments_are_discarded(monkeypatch, hallucination):
    segments = [_Segment(Cue(10, 15.2, "Real words."), -0.3), hallucination]
    cues = transcribe_with_decoder(
        monkeypatch, lambda chunk: segments * (chunk.intervals[0][0] == 10)
    )
    assert cues == [(10, 13, "Real words.")]


def test_repetition_loop_is_retried_in_halves(monkeypatch):
    def decode_chunk(chunk):
        text = "again and " * 15 if len(chunk.intervals) > 1 else f"From {chunk.intervals[0][0]}."
        return [_Segment(Cue(chunk.intervals[0][0], math.inf, text), -0.1)]

    cues = transcribe_with_decoder(monkeypatch, decode_chunk)
    assert cues == [(10, 13, "From 10."), (15, 20, "From 15.")]


def test_speech_after_an_early_stop_is_decoded_again(monkeypatch):
    cues = transcribe_with_decoder(
        monkeypatch, lambda chunk: [_Segment(Cue(*chunk.intervals[0], "Words."), -0.1)]
    )
    assert cues == [(10, 13, "Words."), (15, 20, "Words.")]


@pytest.fixture
def run_extract(tmp_path, monkeypatch, sentence_encoder_directory):
    """Run `extract` on tmp_path/videos, with a transcriber that returns a file's size."""
    monkeypatch.setattr(Transcriber, "load_model", lambda _: None)
    monkeypatch.setattr(
        Transcriber,
        "transcribe_video",
        lambda _, path: [Cue(0, 1, f"size {path.stat().st_size}")] * (path.stem != "silent"),
    )
    write_gray_video(tmp_path / "videos" / "day" / "a.mp4", [20])
    return lambda directory="transcripts", **options: extract(
        tmp_path / "videos",
        tmp_path / "features.h5",
        extractor=MeanColorExtractor(),
        speech_model=sentence_encoder_directory,
        transcribe=tmp_path / directory,
        quiet=True,
        **options,
    )


@pytest.mark.parametrize("directory", ["transcripts", "videos", "videos/out/text"])
def test_only_videos_without_subtitles_are_transcribed_once(tmp_path, run_extract, directory):
    write_gray_video(tmp_path / "videos" / "silent.mp4", [60])
    write_gray_video(tmp_path / "videos" / "b.mp4", [100])
    write_subtitles(tmp_path / "videos" / "b.en.srt", [Cue(0, 1, "provided")])

    assert run_extract(directory).transcribed == ("day/a", "silent")
    assert (tmp_path / directory / "silent.srt").read_text() == ""
    assert not (tmp_path / directory / "b.srt").exists()
    result = run_extract(directory)
    assert (result.transcribed, result.extracted, result.failed) == ((), (), {})

    (tmp_path / "videos" / "day" / "a.mp4").rename(tmp_path / "videos" / "c.mp4")
    result = run_extract(directory)
    assert (result.transcribed, result.reused) == ((), ("c",))
    speech_features = open_modalities(tmp_path / "features.h5")["speech"]
    assert sorted(speech_features.list_videos()) == ["b", "c"]
    assert (
        speech_features.get_transcript("c", 0, 1)
        == read_subtitles(tmp_path / directory / "c.srt")[0].text
    )


def test_edited_transcript_is_kept_until_its_video_is_replaced(tmp_path, run_extract):
    run_extract()
    path = tmp_path / "transcripts" / "day" / "a.srt"
    write_subtitles(path, [Cue(0, 1, "corrected")])
    assert run_extract(overwrite=True).transcribed == ()
    assert read_subtitles(path)[0].text == "corrected"

    video_path = write_gray_video(tmp_path / "videos" / "day" / "a.mp4", [200, 100])
    (tmp_path / "features.h5").unlink()
    assert "transcript of a different video" in run_extract().failed[video_path]
    assert run_extract(overwrite=True).transcribed == ("day/a",)
    assert read_subtitles(path)[0].text == f"size {video_path.stat().st_size}"
    assert read_subtitles(path.with_name("a.srt.bak"))[0].text == "corrected"


@requires_espeak
@pytest.mark.skipif(not os.environ.get("SELFTRAIN_REAL_ENCODER"), reason="downloads Whisper")
def test_whisper_transcribes_simulated_speech_in_noise(tmp_path):
    samples, synthesized_cues = synthesize_subtitle_audio(SCRIPT_CUES, 30)
    write_blank_video(tmp_path / "a.mp4", samples + create_nonspeech_signals()["pink noise"] / 20)
    cues = Transcriber(DEFAULT_WHISPER_MODEL).transcribe_video(tmp_path / "a.mp4")
    assert [cue[:2] for cue in cues] == [approx(cue[:2], abs=0.6) for cue in synthesized_cues]
    assert ("oven" in cues[0].text, "minutes" in cues[1].text) == (True, True)
    with pytest.raises(InputError, match="cannot transcribe --language xx"):
        Transcriber(DEFAULT_WHISPER_MODEL, "xx").load_model()


def test_documented_commands_create_both_stores(
    tmp_path, run_extract, cli, monkeypatch, siglip_directory, sentence_encoder_directory
):
    monkeypatch.chdir(tmp_path)
    script = next(code for code in get_code_blocks("docs/video.md", "sh") if "--transcribe" in code)
    options = "--model", siglip_directory, "--speech-model", sentence_encoder_directory
    assert "1 transcribed" in run_commands(cli, script, *options)[0].stdout
    assert list(open_modalities("both.h5")) == ["image", "speech"]
    assert open_modalities("speech.h5")["speech"].list_videos() == ["day/a"]
