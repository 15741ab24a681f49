"""The results of docs/search.md.

    python benchmarks/search.py corpus DATA --work DIR   # qvh-captions: recall and presence
    python benchmarks/search.py clips DATA --work DIR    # msrvtt and footage, zero-shot
    python benchmarks/search.py files DATA --work DIR    # `locate` on spliced video files
    python benchmarks/search.py speed                    # 100 hours of simulated features

DATA is the directory of the datasets. DIR keeps the model and the features between runs.
"""

import argparse
import csv
import json
import random
import resource
import statistics
import time
import warnings
from collections import defaultdict
from pathlib import Path

import attrs
import av
import numpy as np
import torch

from selftrain import (
    Grounder,
    GroundingDataset,
    SelfTrainer,
    VideoCorpus,
    evaluate_corpus,
    extract,
    locate,
    open_features,
)
from selftrain.data.provenance import get_store_encoder
from selftrain.metrics.functional import compute_iou
from selftrain.models.limitations import LowPresenceWarning
from selftrain.models.zero_shot import create_zero_shot_model

CORPUS_SIZE = 40
SUBSET_COUNT = 10
SPLICE_COUNT = 200
CLIP_FPS = 3  # of msrvtt's files
ABSENT_SENTENCES = Path(__file__).with_name("absent_sentences.txt").read_text().splitlines()


def print_hit_rate(name, hits):
    print(f"{name}: {100 * np.mean(hits):.1f}% of {len(hits):,}", flush=True)


def compute_best_iou(moment, windows):
    return compute_iou(np.array([moment.start, moment.end]), np.array(windows, float)).max()


def measure_corpus_search(options):
    directory, model_path = options.data / "qvh-captions", options.work / "qvh-captions"
    train, dev = (
        GroundingDataset(directory / f"{split}.jsonl", directory / "features.h5")
        for split in ("train", "dev")
    )
    if not model_path.exists():
        encoder = "sentence-transformers/all-MiniLM-L6-v2"
        SelfTrainer("match", text_encoder=encoder, quiet=True).fit(train).save(model_path)
    model, rows = Grounder.load(model_path), dev.annotations.rows
    shuffled_rows = random.Random(0).sample(rows, len(rows))
    mismatched_dataset = dev.replace_rows(
        attrs.evolve(row, sentence=shuffled_row.sentence)
        for row, shuffled_row in zip(rows, shuffled_rows, strict=True)
    )
    true_presence, mismatched_presence = (
        np.array(
            [prediction.moments[0].presence for prediction in model.predict_dataset(dataset, top=1)]
        )
        for dataset in (dev, mismatched_dataset)
    )
    print_hit_rate("true pairs with presence >= 0.5", true_presence >= 0.5)
    print_hit_rate("mismatched pairs with presence < 0.5", mismatched_presence < 0.5)
    print(evaluate_corpus(model, dev, ranks=(1, 5, 10)).as_json())


def read_captions(data_directory):
    with (data_directory / "msrvtt" / "captions.csv").open(newline="") as file:
        return dict(sorted((row["video"], row["sentence"]) for row in csv.DictReader(file)))


def sample_splice_segments(rng, durations, video, min_seconds=1, max_seconds=3):
    """Return (video, start, end) segments: a cut of `video` among uncut clips, and its index."""
    other_videos = rng.sample(sorted(durations.keys() - {video}), rng.choice([2, 4]))
    segments = [(other_video, 0, durations[other_video]) for other_video in other_videos]
    length = min(rng.uniform(min_seconds, max_seconds), durations[video])
    start, index = rng.uniform(0, durations[video] - length), rng.randrange(1, len(other_videos))
    segments.insert(index, (video, start, start + length))
    return segments, index


def compute_spliced_features_iou(model, features, segments, target_index, sentence):
    """Return the IoU on the rows that `extract` would sample, from the nearest stored ones."""
    edges = np.cumsum([0, *(end - start for _, start, end in segments)])
    row_count, rows = round(edges[-1]), []
    for seconds in (np.arange(row_count) + 0.5) * edges[-1] / row_count:
        video, start, _ = segments[segment_index := np.searchsorted(edges, seconds) - 1]
        frames = features.read(video)
        fraction = (start + seconds - edges[segment_index]) / features.get_recorded_duration(video)
        rows.append(frames[int(fraction * len(frames))])
    moment = model.predict(np.stack(rows), sentence, edges[-1])[0]
    return compute_best_iou(moment, [edges[target_index : target_index + 2]])


def measure_zero_shot_search(options):
    captions, rng = read_captions(options.data), random.Random(0)
    store_path = options.work / f"{(options.encoder or 'default').replace('/', '-')}.h5"
    directories = [options.data / name / "videos" for name in ("msrvtt", "footage")]
    extract(directories, store_path, options.encoder)
    features = open_features(store_path)
    model = create_zero_shot_model(get_store_encoder(features.extractor), features.widths[0])
    hits_by_metric = defaultdict(list)
    for _ in range(SUBSET_COUNT):
        corpus = VideoCorpus(features, model, video_ids=rng.sample(list(captions), CORPUS_SIZE))
        for video in corpus.video_ids:
            (result,) = corpus.search_moments(captions[video], 1, min_presence=0)
            hits_by_metric["own clip first"].append(result.video == video)
            hits_by_metric["and above the threshold"].append(
                result.video == video and result.presence >= 0.5
            )
        hits_by_metric["absent: not found"] += [
            not corpus.search_moments(absent_sentence, 1) for absent_sentence in ABSENT_SENTENCES
        ]
    durations = {video: features.get_recorded_duration(video) for video in captions}
    for video, other_video in zip(captions, [*captions][1:] + [*captions][:1], strict=True):
        sentences = [captions[video], captions[other_video], rng.choice(ABSENT_SENTENCES)]
        predictions = model.predict_many(features.read(video), sentences, durations[video])
        for name, moments in zip(("own", "another clip's", "absent"), predictions, strict=True):
            hits_by_metric[f"one clip, {name} sentence: presence >= 0.5"].append(
                moments[0].presence >= 0.5
            )
    for index in range(SPLICE_COUNT):
        video, sentence = list(captions.items())[index % len(captions)]
        for name, length_range in {"1-3 s cut": (1, 3), "8-30 s cut": (8, 30)}.items():
            segments_and_index = sample_splice_segments(rng, durations, video, *length_range)
            hits_by_metric[name].append(
                compute_spliced_features_iou(model, features, *segments_and_index, sentence) >= 0.5
            )
    for name, hits in hits_by_metric.items():
        print_hit_rate(name, hits)
    measure_footage(options.data, features, model)


def measure_footage(data_directory, features, model):
    questions = list(
        map(json.loads, (data_directory / "footage/questions.jsonl").read_text().splitlines())
    )
    corpus = VideoCorpus(features, model, video_ids={question["video"] for question in questions})
    counts = defaultdict(lambda: np.zeros(6, int))
    for question in questions:
        video, sentence, windows = (question[key] for key in ("video", "sentence", "windows"))
        moment = model.predict(
            features.read(video), sentence, features.get_recorded_duration(video)
        )[0]
        results = corpus.search_moments(sentence)
        source_video_results = [result for result in results if result.video == Path(video).stem]
        counts[question["kind"]] += [
            1,
            bool(windows) and compute_best_iou(moment, windows) >= 0.5,
            moment.presence >= 0.5,
            bool(results),
            len(windows),
            sum(
                any(
                    compute_best_iou(video_result, [window]) >= 0.3
                    for video_result in source_video_results
                )
                for window in windows
            ),
        ]
    print("kind: questions, locate IoU >= 0.5, presence >= 0.5, found, windows, found at IoU 0.3")
    for kind, kind_counts in counts.items():
        print(f"{kind}: {kind_counts.tolist()}")


def write_spliced_video(path, directory, segments):
    """Write the segments as one video file, and return their edges in seconds."""
    frame_counts = [0]
    with av.open(path, "w") as output:
        stream = output.add_stream("libx264", rate=CLIP_FPS, width=320, height=240)
        for video, start, end in segments:
            with av.open(directory / f"{video}.mp4") as source:
                images = [frame.to_ndarray(format="rgb24") for frame in source.decode(video=0)]
            first_index = int(start * CLIP_FPS)
            images = images[first_index : first_index + round((end - start) * CLIP_FPS)]
            for image in images:
                output.mux(stream.encode(av.VideoFrame.from_ndarray(image)))
            frame_counts.append(len(images))
        output.mux(stream.encode())
    return np.cumsum(frame_counts) / CLIP_FPS


def measure_locate_on_files(options):
    captions, rng, hits = read_captions(options.data), random.Random(1), []
    durations = dict.fromkeys(captions, 10.0)  # every clip is at least this long
    for video in rng.sample(list(captions), options.count):
        segments, index = sample_splice_segments(rng, durations, video)
        path = options.work / f"spliced-{video}.mp4"
        edges = write_spliced_video(path, options.data / "msrvtt" / "videos", segments)
        moment = locate(path, captions[video], options.encoder, cache=options.work, quiet=True)[0]
        hits.append(compute_best_iou(moment, [edges[index : index + 2]]) >= 0.5)
        print(video, edges[index : index + 2].round(1), moment, flush=True)
    print_hit_rate("1-3 s cut", hits)


def measure_search_speed(options):
    """Time a model without a text encoder, on random features with 20 injected matches."""
    rng, shape = (
        np.random.default_rng(0),
        (3600 * options.hours // options.rows, options.rows, options.dim),
    )
    features = rng.standard_normal(shape, np.float32)
    records = [{"vid": str(i), "query": f"word{i % 50} word{i % 49}"} for i in range(100)]
    train = GroundingDataset(records, {str(i): features[i, :20] for i in range(100)})
    model = SelfTrainer("match", recipe="backbone", epochs=1, quiet=True).fit(train)
    with torch.no_grad():
        sentence_embedding = model.backbone.embed_sentences(model.batch(features[0], ["word1"]))[
            0
        ].numpy()
    features[:20, 50:60] += options.dim**0.5 * sentence_embedding
    memory_before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start_time = time.process_time()
    corpus = VideoCorpus(dict(enumerate(features)), model, seconds_per_feature=1)
    print(f"loading: {time.process_time() - start_time:.1f} s")
    operations = {
        "matrix product": lambda: features.reshape(-1, options.dim) @ sentence_embedding,
        "query with 10 results": lambda: corpus.search_moments("word1"),
        "query with no result": lambda: corpus.search_moments("word2", min_presence=1),
    }
    timings_by_operation = defaultdict(list)
    for _ in range(15):
        for name, operation in operations.items():
            start_time = time.process_time()
            operation()
            timings_by_operation[name].append(time.process_time() - start_time)
    for name, timings in timings_by_operation.items():
        ratio = statistics.median(timings) / statistics.median(
            timings_by_operation["matrix product"]
        )
        print(f"{name}: {1000 * statistics.median(timings):.0f} ms ({ratio:.2f}x)")
    peak_bytes = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory_before)
    print(f"peak memory: {peak_bytes / features.nbytes:.2f} times the float32 features")


def main():
    measurements = {
        "corpus": measure_corpus_search,
        "clips": measure_zero_shot_search,
        "files": measure_locate_on_files,
        "speed": measure_search_speed,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--work", type=Path, default=Path("search-benchmark"))
    parser.add_argument("--encoder", help="clips, files: the image encoder")
    parser.add_argument("--count", type=int, default=12, help="files: the number of videos")
    parser.add_argument("--hours", type=int, default=100, help="speed: the size of the corpus")
    parser.add_argument("--dim", type=int, default=768, help="speed: the feature dimension")
    parser.add_argument("--rows", type=int, default=3600, help="speed: rows per video")
    options = parser.parse_args()
    if options.measurement != "speed":
        if options.data is None:
            parser.error(f"{options.measurement} requires DATA")
        options.work.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", LowPresenceWarning)
    measurements[options.measurement](options)


if __name__ == "__main__":
    main()
