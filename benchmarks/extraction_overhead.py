"""Time the parts of `extract` other than the frame encoder, at two sizes each.

    python benchmarks/extraction_overhead.py DATA

DATA is the directory of the datasets. Each case is a new process, whose frame encoder returns
constants. Times are CPU seconds (user + system), with imports. It needs Linux.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import av
from release_speed import run_python

EXTRACTION_SCRIPT = """
import resource, sys
import numpy as np
from selftrain import extract

class ConstantExtractor:
    model, text_encoder, side = "constant", None, 448
    def encode(self, images):
        return np.ones((len(images), 768))

assert not extract(*sys.argv[1:], extractor=ConstantExtractor(), quiet=True).failed
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
"""


def write_distinct_copies(paths, directory, indices):
    """Copy `paths` cyclically. A trailing MP4 box makes each video distinct."""
    directory.mkdir(exist_ok=True)
    for index in indices:
        path = paths[index % len(paths)]
        box = b"\0\0\0\x0cfree" + index.to_bytes(4) if path.suffix == ".mp4" else b""
        (directory / f"{index}{path.suffix}").write_bytes(path.read_bytes() + box)


def write_looped_video(source_path, path, repeat_count):
    """Repeat the packets of a video, and return the duration in seconds."""
    with av.open(source_path) as source, av.open(path, "w") as output:
        source_stream = source.streams.video[0]
        stream = output.add_stream_from_template(source_stream)
        for index in range(repeat_count):
            source.seek(0)
            for packet in source.demux(source_stream):
                if packet.size:
                    packet.pts += index * source_stream.duration
                    packet.dts += index * source_stream.duration
                    packet.stream = stream
                    output.mux(packet)
        return float(repeat_count * source_stream.duration * source_stream.time_base)


def benchmark_extraction(label, path):
    output, seconds = run_python(
        sys.executable, path.parent, "-c", EXTRACTION_SCRIPT, path, f"{path}.h5"
    )
    print(f"{label}: {seconds:.1f} s, {output.strip()} MiB", flush=True)


def run_benchmark(data_directory, work_directory):
    for pattern, file_counts in (
        ("msrvtt/videos/*.mp4", (100, 1000)),
        ("youcook2-speech/subtitles/*.srt", (2, 20)),
    ):
        paths = sorted(data_directory.glob(pattern))
        for file_count in file_counts:
            write_distinct_copies(
                paths, directory := work_directory / str(file_count), range(file_count)
            )
            benchmark_extraction(f"{file_count} files of {pattern}", directory)
            benchmark_extraction("  nothing new", directory)
            write_distinct_copies(paths, directory, [file_count])
            benchmark_extraction("  one new file", directory)
    for repeat_count in (1, 10):
        source_path = data_directory / "footage/videos/one-by-one-person-detection.mp4"
        duration = write_looped_video(
            source_path, path := work_directory / f"{repeat_count}.mp4", repeat_count
        )
        benchmark_extraction(f"one video of {duration:.0f} s", path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    with tempfile.TemporaryDirectory() as work_directory:
        run_benchmark(parser.parse_args().data, Path(work_directory))


if __name__ == "__main__":
    main()
