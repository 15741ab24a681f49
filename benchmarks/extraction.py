"""Benchmark `extract` against a sequential decode-then-encode loop and the encoder alone.

    python benchmarks/extraction.py [--video FILE] [--seconds 64] [--repeats 3]

Without --video the input is synthetic: 720p H.264 at 30 fps, a moving texture with no duplicate
frames. Timings exclude model loading. Each is the median of interleaved repeats.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import av
import h5py
import numpy as np
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel

from selftrain import extract
from selftrain.utils.console import print_stdout, print_table
from selftrain.utils.devices import choose_device
from selftrain.video import DEFAULT_BATCH_SIZE
from selftrain.video.container import read_timeline
from selftrain.video.decoding import compute_sample_times, decode_images_at
from selftrain_plugins.extractors import DEFAULT_MODEL, HuggingFaceExtractor

FRAME_RATE, WIDTH, HEIGHT = 30, 1280, 720


def write_synthetic_video(path, seconds):
    rng = np.random.default_rng(0)
    size = (WIDTH + 2 * FRAME_RATE * seconds, HEIGHT)
    texture = np.zeros((size[1], size[0], 3), np.uint8)
    for cell_size in (4, 16, 64, 256):
        noise = rng.integers(0, 64, (size[1] // cell_size, size[0] // cell_size, 3), np.uint8)
        texture += np.asarray(Image.fromarray(noise).resize(size))
    with av.open(path, "w") as container:
        options = {"preset": "veryfast"}
        stream = container.add_stream("libx264", FRAME_RATE, options, width=WIDTH, height=HEIGHT)
        for left in range(0, 2 * FRAME_RATE * seconds, 2):
            image = texture[:, left : left + WIDTH].copy()
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image)))
        container.mux(stream.encode())
    return path


def split_into_batches(items):
    return [
        items[start : start + DEFAULT_BATCH_SIZE]
        for start in range(0, len(items), DEFAULT_BATCH_SIZE)
    ]


@torch.inference_mode()
def run_baseline(video_path, timestamps, processor, model):
    """Decode with all cores, select the same frames as `extract`, then encode them in batches."""
    with av.open(video_path) as container:
        container.streams.video[0].codec_context.thread_type = "AUTO"
        images = [
            frame.to_image() for frame in container.decode(video=0) if frame.pts in timestamps
        ]
    embeddings = []
    for batch in split_into_batches(images):
        inputs = processor(batch, return_tensors="pt").to(device=model.device, dtype=model.dtype)
        output = model.get_image_features(**inputs)
        embeddings.append(getattr(output, "pooler_output", output).float().cpu())
    return torch.cat(embeddings)


def run_benchmark(video_path, model_name, fps, repeat_count, temporary_directory):
    device = choose_device(None)
    extractor = HuggingFaceExtractor(model_name, device)
    processor = AutoImageProcessor.from_pretrained(model_name)
    timeline = read_timeline(video_path)
    times = compute_sample_times(video_path, timeline.duration, fps)
    timestamps = set(timeline.get_timestamps_at(times).tolist())
    images = list(decode_images_at(video_path, timeline, times, extractor.side))
    if len({id(image) for image in images}) < len(images):
        raise SystemExit(
            f"{video_path} has duplicate frames, which only `extract` skips. Pass another --video."
        )
    extractor.encode(images[:DEFAULT_BATCH_SIZE])

    def create_baseline_fn(dtype):
        model = AutoModel.from_pretrained(model_name, dtype=dtype, use_safetensors=True).to(device)
        run_baseline(video_path, {min(timestamps)}, processor, model)
        return lambda: run_baseline(video_path, timestamps, processor, model)

    def run_extract():
        with tempfile.TemporaryDirectory(dir=temporary_directory) as output_directory:
            extract(
                video_path, f"{output_directory}/f.h5", fps=fps, extractor=extractor, quiet=True
            )
            with h5py.File(f"{output_directory}/f.h5") as store:
                return torch.from_numpy(store[video_path.stem][:])

    def run_encoder_only():
        return torch.cat([extractor.encode(batch).cpu() for batch in split_into_batches(images)])

    functions_by_label = {
        f"plain loop, {dtype}": create_baseline_fn(dtype)
        for dtype in {torch.float32: 0, extractor.dtype: 0}
    }
    functions_by_label |= {
        f"encoder alone, {extractor.dtype}": run_encoder_only,
        "extract": run_extract,
    }
    wall_seconds, cpu_seconds, features = defaultdict(list), defaultdict(list), {}
    for _ in range(repeat_count):
        for label, function in functions_by_label.items():
            start_times = time.perf_counter(), time.process_time()
            features[label] = function()
            wall_seconds[label].append(time.perf_counter() - start_times[0])
            cpu_seconds[label].append(time.process_time() - start_times[1])

    print_stdout(
        f"{model_name}, {len(times)} frames, {device}, {torch.get_num_threads()} torch threads"
    )
    reference_features = features[f"plain loop, {torch.float32}"]
    median_seconds = {label: statistics.median(wall_seconds[label]) for label in functions_by_label}
    rows = [
        (
            label.replace("torch.", ""),
            f"{median_seconds[label]:.2f}",
            f"{statistics.median(cpu_seconds[label]):.2f}",
            f"{median_seconds[label] / median_seconds['extract']:.2f}",
            f"{torch.cosine_similarity(features[label], reference_features).min():.4f}",
        )
        for label in functions_by_label
    ]
    print_table(("", "wall s", "CPU s", "wall / extract's", "min cosine to float32"), rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--video", type=Path)
    parser.add_argument("--seconds", type=int, default=64, help="duration of the synthetic video")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--fps", type=float, default=1.0)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        video = arguments.video or write_synthetic_video(
            Path(temporary_directory, "synthetic.mp4"), arguments.seconds
        )
        run_benchmark(video, arguments.model, arguments.fps, arguments.repeats, temporary_directory)


if __name__ == "__main__":
    main()
