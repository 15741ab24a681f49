"""Benchmark the speech modality on real subtitles and on simulated speech.

    python benchmarks/speech.py DATA WORK [--videos 6] [--skip 0] [--whisper-model NAME]

DATA has subtitles/VIDEO.srt and dev.jsonl. The steps, whose files are kept in WORK:

1. Extract the subtitles of dev.jsonl, and evaluate untrained Match on them.
2. Synthesize the shortest videos' subtitles with espeak-ng, transcribe them, and evaluate again.
3. Search those videos for each synthesized sentence of at least 6 words.
4. Transcribe synthetic audio without speech, in which every word is a hallucination.
"""

import argparse
import io
import re
import subprocess
import time
import wave
from pathlib import Path

import av
import numpy as np
from nltk import edit_distance

from selftrain import Grounder, GroundingDataset, VideoCorpus, extract
from selftrain.backbones import Match
from selftrain.io.features import open_modalities
from selftrain.metrics.functional import compute_iou
from selftrain.utils.console import print_stdout
from selftrain.video import DEFAULT_SPEECH_MODEL, DEFAULT_WHISPER_MODEL
from selftrain.video.subtitles import Cue, read_subtitles, write_subtitles

SAMPLE_RATE = 22_050  # of espeak-ng
WORDS_PER_MINUTE = 160


class ConstantExtractor:
    """Skips image encoding, since the simulated videos are blank."""

    model, text_encoder, side = "constant", None, 16

    def encode(self, images):
        return np.ones((len(images), 1))


def synthesize_speech(text, max_seconds):
    """Return espeak-ng's samples of `text`, spoken faster if they would exceed `max_seconds`."""
    words_per_minute = WORDS_PER_MINUTE
    for _ in range(2):
        command = ["espeak-ng", "-v", "en-us", "-s", str(words_per_minute), "--stdout", "--stdin"]
        output = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
        with wave.open(io.BytesIO(output.stdout)) as file:
            samples = np.trim_zeros(np.frombuffer(file.readframes(-1), np.int16)) / 2**15
        if len(samples) <= max_seconds * SAMPLE_RATE:
            break
        words_per_minute = int(words_per_minute * len(samples) / (max_seconds * SAMPLE_RATE)) + 5
    return samples[: int(max_seconds * SAMPLE_RATE)]


def synthesize_subtitle_audio(cues, duration):
    """Return the samples of a soundtrack, and the cues with the times at which they are spoken."""
    samples, synthesized_cues = np.zeros(round(duration * SAMPLE_RATE)), []
    for start, end, text in cues:
        if (available_seconds := min(end, duration - 0.1) - start) > 0:
            # The transcripts are tokenized: "we 're", "do n't".
            text = re.sub(r" (?=n't|')", "", text)
            speech_samples = synthesize_speech(text, available_seconds)
            start_index = int(start * SAMPLE_RATE)
            samples[start_index : start_index + len(speech_samples)] += speech_samples
            synthesized_cues.append(Cue(start, start + len(speech_samples) / SAMPLE_RATE, text))
    return samples, synthesized_cues


def write_blank_video(path, samples):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        return
    with av.open(path, "w") as container:
        video_stream = container.add_stream("libx264", 1, width=16, height=16)
        audio_stream = container.add_stream("aac", SAMPLE_RATE, layout="mono")
        for _ in range(round(len(samples) / SAMPLE_RATE)):
            image = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
            container.mux(video_stream.encode(image))
        frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), "fltp", "mono")
        frame.sample_rate, frame.pts = SAMPLE_RATE, 0
        container.mux([*video_stream.encode(), *audio_stream.encode(frame), *audio_stream.encode()])


def create_nonspeech_signals(seconds=30):
    rng, times = np.random.default_rng(0), np.arange(seconds * SAMPLE_RATE) / SAMPLE_RATE
    noise = rng.standard_normal(len(times))
    pink_noise = np.fft.irfft(np.fft.rfft(noise) / np.sqrt(np.arange(1, len(noise) // 2 + 2)))
    pitches = 220 * 2 ** (rng.integers(0, 12, 3 * seconds).repeat(SAMPLE_RATE // 3) / 12)
    phases = 2 * np.pi * np.cumsum(pitches * (1 + 0.02 * np.sin(35 * times))) / SAMPLE_RATE
    signals = {
        "white noise": noise,
        "pink noise": pink_noise,
        "noise bursts": pink_noise * (np.sin(2 * np.pi * 3 * times) > 0),
        "clicks": noise * np.exp(-40 * (times % 0.5)),
        "hum": sum(
            np.sin(2 * np.pi * 50 * harmonic * times) / harmonic for harmonic in range(1, 8)
        ),
        "siren": np.sin(2 * np.pi * 700 * times + 400 * np.sin(3 * times)),
        "melody": sum(np.sin(harmonic * phases) / harmonic for harmonic in range(1, 9))
        * np.exp(-3 * (times % (1 / 3))),
    }
    return {"silence": 0 * times} | {
        name: signal / abs(signal).max() / 2 for name, signal in signals.items()
    }


def compute_ious(model, annotations_path, features, video_ids):
    """Return the (N,) top-1 IoU of each sentence of `video_ids` with its window, in percent."""
    dataset = GroundingDataset(annotations_path, features)
    rows = [row for row in dataset.annotations.rows if row.video in video_ids]
    predictions = model.predict_dataset(dataset.replace_rows(rows), top=1)
    windows = np.array([(x.moments[0].start, x.moments[0].end) for x in predictions])
    return 100 * compute_iou(windows, np.array([row.windows[0] for row in rows]))


def split_words(cues):
    return re.findall(r"[\w']+", " ".join(cue.text for cue in cues).lower())


def format_search_recall(features, cues_by_id):
    """Format the fraction of synthesized sentences whose top-1 result has IoU >= 0.3."""
    corpus, hits = VideoCorpus(features), []
    for video_id, cues in cues_by_id.items():
        for cue in (cue for cue in cues if len(cue.text.split()) >= 6):
            results = corpus.search_moments(cue.text, top=1)
            spans = [(result.start, result.end) for result in results if result.video == video_id]
            hits.append(bool(spans) and compute_iou(np.array(spans[0]), np.array(cue[:2])) >= 0.3)
    return f"{np.mean(hits):.1%} of {len(hits)} sentences"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--videos", type=int, default=6)
    parser.add_argument("--skip", type=int, default=0, help="omit this many shortest videos")
    parser.add_argument("--whisper-model", default=DEFAULT_WHISPER_MODEL)
    arguments = parser.parse_args()
    annotations_path, work_directory = arguments.data / "dev.jsonl", arguments.work
    precomputed_dataset = GroundingDataset(annotations_path, arguments.data / "features.h5")
    durations = {row.video: row.duration for row in precomputed_dataset.annotations.rows}
    subtitle_paths = {
        video_id: arguments.data / "subtitles" / f"{video_id}.srt" for video_id in durations
    }
    model = Grounder.untrained(Match(), precomputed_dataset.features.widths, DEFAULT_SPEECH_MODEL)

    def report_mean_iou(label, features, video_ids, reference_ious=None):
        ious = compute_ious(model, annotations_path, features, video_ids)
        line = f"{label}: mIoU {ious.mean():.1f} on {len(ious)} sentences"
        if reference_ious is not None:
            differences = ious - reference_ious
            standard_error = differences.std(ddof=1) / len(ious) ** 0.5
            line += f", paired difference {differences.mean():+.1f} ± {standard_error:.1f}"
        print_stdout(line)
        return ious

    def transcribe_directory(name):
        store_path = work_directory / f"{name}.h5"
        result = extract(
            work_directory / name,
            store_path,
            extractor=ConstantExtractor(),
            transcribe=work_directory / f"{name}-transcripts",
            whisper_model=arguments.whisper_model,
            quiet=True,
        )
        assert not result.failed, result.failed
        paths = (work_directory / f"{name}-transcripts").glob("*.srt")
        return store_path, {path.stem: read_subtitles(path) for path in paths}

    subtitle_store = work_directory / "subtitles.h5"
    extract(subtitle_paths.values(), subtitle_store, quiet=True)
    report_mean_iou("precomputed features", precomputed_dataset.features, durations)
    report_mean_iou("subtitles", subtitle_store, durations)

    synthesized_cues_by_id = {}
    for video_id in sorted(durations, key=durations.get)[arguments.skip :][: arguments.videos]:
        cues = read_subtitles(subtitle_paths[video_id])
        samples, synthesized_cues_by_id[video_id] = synthesize_subtitle_audio(
            cues, durations[video_id]
        )
        write_subtitles(
            work_directory / "exact" / f"{video_id}.srt", synthesized_cues_by_id[video_id]
        )
        write_blank_video(work_directory / "spoken" / f"{video_id}.mp4", samples)
    start_time = time.process_time()
    store_path, transcripts = transcribe_directory("spoken")
    cpu_seconds = time.process_time() - start_time
    audio_seconds = sum(map(durations.get, synthesized_cues_by_id))
    print_stdout(f"transcription: {cpu_seconds:.0f} s of CPU for {audio_seconds:.0f} s of audio")
    reference_hypothesis_pairs = [
        (split_words(cues), split_words(transcripts[video_id]))
        for video_id, cues in synthesized_cues_by_id.items()
    ]
    error_rate = sum(edit_distance(*pair) for pair in reference_hypothesis_pairs) / sum(
        len(pair[0]) for pair in reference_hypothesis_pairs
    )
    print_stdout(f"word error rate: {error_rate:.1%}")
    features = open_modalities(store_path)["speech"]
    reference_ious = report_mean_iou(
        "subtitles of the spoken videos", subtitle_store, synthesized_cues_by_id
    )
    extract(work_directory / "exact", work_directory / "exact.h5", quiet=True)
    for label, store in (
        ("exact words at the spoken times", work_directory / "exact.h5"),
        ("their transcripts", features),
    ):
        report_mean_iou(label, store, synthesized_cues_by_id, reference_ious)

    for name, samples in create_nonspeech_signals().items():
        write_blank_video(work_directory / "nonspeech" / f"{name}.mp4", samples)
    word_counts = {
        video_id: len(split_words(cues))
        for video_id, cues in transcribe_directory("nonspeech")[1].items()
    }
    print_stdout(f"hallucinated words: {word_counts}")
    print_stdout(f"search: {format_search_recall(features, synthesized_cues_by_id)}")


if __name__ == "__main__":
    main()
