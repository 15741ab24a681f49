"""Time `extract`, `locate` and `search` with the default encoders.

    python benchmarks/video_speed.py extract DATA RELEASE_PYTHON --work DIR [--count 10]
    python benchmarks/video_speed.py query DATA RELEASE_PYTHON --work DIR
    python benchmarks/video_speed.py scale DATA --work DIR
    python benchmarks/video_speed.py transcribe DATA --work DIR

DATA is the directory of the datasets. RELEASE_PYTHON is the interpreter of an environment with
release 0.1.0. Run `extract` before `query` and `scale`, which search its store in DIR. Times are
CPU seconds (user + system). It needs Linux, and `transcribe` needs espeak-ng.
"""

import argparse
import resource
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
from release_speed import run_python
from speech import split_words, synthesize_subtitle_audio, write_blank_video

from selftrain import VideoCorpus
from selftrain.video.subtitles import read_subtitles

SENTENCES = ("a man is singing", "a dog's red ball, rolling", "two people cook", "fireworks")


def time_command(python, options, *arguments):
    return run_python(python, options.work, "-m", "selftrain", *map(str, arguments))[1]


def time_warm_queries(python, options, *arguments):
    """Return the median time of a new process for each sentence after the first."""
    seconds = [time_command(python, options, *arguments, sentence) for sentence in SENTENCES]
    return statistics.median(seconds[1:])


def list_videos(options):
    return sorted((options.data / "msrvtt" / "videos").glob("*.mp4"))[: options.count]


def measure_extract(options):
    seconds, features, videos = {}, {}, list_videos(options)
    for name, python in {"release": options.release_python, "current": sys.executable}.items():
        (path := options.work / f"{name}.h5").unlink(missing_ok=True)
        seconds[name] = time_command(python, options, "extract", *videos, "--out", path)
        with h5py.File(path) as store:
            features[name] = np.concatenate([store[video.stem][()] for video in videos])
        print(f"{name}: {seconds[name]:.1f} s for {len(features[name])} frames", flush=True)
    similarity = (features["release"] * features["current"]).sum(axis=1)
    print(f"speedup: {seconds['release'] / seconds['current']:.2f}")
    print(f"cosine similarity: mean {similarity.mean():.4f}, minimum {similarity.min():.4f}")


def measure_query(options):
    store, speech_store = options.work / "current.h5", options.work / "speech.h5"
    shutil.copy(store, speech_store)
    subtitles = sorted((options.data / "youcook2-speech" / "subtitles").glob("*.srt"))[:3]
    time_command(sys.executable, options, "extract", *subtitles, "--out", speech_store)
    locate_arguments = ("locate", "--cache", options.work / "cache", list_videos(options)[0])
    release_seconds = time_warm_queries(options.release_python, options, *locate_arguments)
    print(f"release locate: {release_seconds:.2f} s", flush=True)
    for name, arguments in {
        "locate": locate_arguments,
        "search": ("search", store),
        "search with speech": ("search", speech_store),
    }.items():
        seconds = time_warm_queries(sys.executable, options, *arguments)
        print(f"{name}: {seconds:.2f} s ({seconds / release_seconds:.2f})", flush=True)


def write_simulated_store(source_path, path, video_count, row_count):
    """Write a store whose videos are random samples of the rows of a real one."""
    rng = np.random.default_rng(0)
    with h5py.File(source_path) as source, h5py.File(path, "w") as store:
        store.attrs.update(source.attrs)
        datasets = list(source.values())
        rows = np.concatenate([dataset[()] for dataset in datasets])
        for index in range(video_count):
            dataset = store.create_dataset(f"v{index}", data=rng.choice(rows, row_count))
            dataset.attrs.update({**datasets[0].attrs, "duration": float(row_count)})


def measure_corpus_scaling(options):
    for video_count, row_count in ((100, 15), (1000, 15), (10_000, 15), (10, 3600), (100, 3600)):
        path = options.work / f"simulated-{video_count}-{row_count}.h5"
        write_simulated_store(options.work / "current.h5", path, video_count, row_count)
        start_time = time.process_time()
        corpus = VideoCorpus(path)
        loading_seconds, query_seconds = time.process_time() - start_time, []
        for sentence in SENTENCES:
            start_time = time.process_time()
            corpus.search_moments(f"{sentence} {video_count + row_count}", min_presence=0)
            query_seconds.append(time.process_time() - start_time)
        arguments = ("search", path, SENTENCES[0], "--min-presence", 0)
        print(
            f"{video_count} videos of {row_count} s: loading {loading_seconds:.2f} s, "
            f"query {statistics.median(query_seconds):.2f} s, "
            f"command {time_command(sys.executable, options, *arguments):.1f} s",
            flush=True,
        )
        path.unlink()


def measure_transcription(options):
    """Time `extract --transcribe` on a blank video whose soundtrack is synthesized subtitles."""
    paths = sorted((options.data / "youcook2-speech" / "subtitles").glob("*.srt"))
    cues = next(cues for cues in map(read_subtitles, paths) if cues[-1].end >= 300)
    for duration in (30, 300):  # ascending, since ru_maxrss is the maximum over all children
        with tempfile.TemporaryDirectory(dir=options.work) as directory:
            complete_cues = [cue for cue in cues if cue.end <= duration]
            samples, spoken_cues = synthesize_subtitle_audio(complete_cues, duration)
            write_blank_video(path := Path(directory, "a.mp4"), samples)
            arguments = (path, "--out", path.with_suffix(".h5"), "--transcribe", directory)
            seconds = time_command(sys.executable, options, "extract", *arguments)
            spoken_word_count, transcribed_word_count = (
                len(split_words(word_cues))
                for word_cues in (spoken_cues, read_subtitles(path.with_suffix(".srt")))
            )
        print(
            f"{duration} s, {spoken_word_count} words spoken and {transcribed_word_count} "
            f"transcribed: {seconds:.1f} s, "
            f"{resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024} MiB",
            flush=True,
        )


def main():
    parts = {
        "extract": measure_extract,
        "query": measure_query,
        "scale": measure_corpus_scaling,
        "transcribe": measure_transcription,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=lambda text: Path(text).absolute())
    parser.add_argument("release_python", type=lambda text: Path(text).absolute(), nargs="?")
    parser.add_argument("--work", type=lambda text: Path(text).absolute(), required=True)
    parser.add_argument("--count", type=int, default=10, help="extract: the number of clips")
    options = parser.parse_args()
    if options.part in ("extract", "query") and options.release_python is None:
        parser.error(f"{options.part} requires RELEASE_PYTHON")
    options.work.mkdir(parents=True, exist_ok=True)
    parts[options.part](options)


if __name__ == "__main__":
    main()
