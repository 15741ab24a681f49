"""The default encoder on real photographs, which scikit-image ships.

These run only with SELFTRAIN_REAL_ENCODER=1, scikit-image installed and the model downloaded.
"""

import importlib.util
import os
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import try_to_load_from_cache
from PIL import Image, ImageOps

from selftrain import locate
from selftrain_plugins.extractors import DEFAULT_MODEL
from tests.video.clips import write_video

SCENES = [  # (file name, duration in seconds, sentence)
    ("astronaut.png", 6.4, "an astronaut in an orange suit"),
    ("chelsea.png", 5.0, "a cat"),
    ("coffee.png", 9.2, "a cup of coffee"),
    ("rocket.jpg", 5.6, "a rocket on a launch pad"),
    ("motorcycle_left.png", 7.0, "a motorcycle in a garage"),
    ("coins.png", 4.2, "old coins"),
    ("camera.png", 8.0, "a man with a camera on a tripod"),
    ("hubble_deep_field.jpg", 5.0, "galaxies in deep space"),
]


@pytest.fixture(scope="module")
def photos():
    package = importlib.util.find_spec("skimage")
    is_downloaded = isinstance(try_to_load_from_cache(DEFAULT_MODEL, "model.safetensors"), str)
    if not (os.environ.get("SELFTRAIN_REAL_ENCODER") and package and is_downloaded):
        pytest.skip(f"needs SELFTRAIN_REAL_ENCODER=1, scikit-image and {DEFAULT_MODEL} downloaded")
    directory = Path(package.origin).with_name("data")
    return [
        np.asarray(ImageOps.fit(Image.open(directory / name).convert("RGB"), (400, 300)))
        for name, _, _ in SCENES
    ]


def test_default_encoder_locates_each_scene(photos, tmp_path):
    """The camera pans, so every frame differs, and the cuts fall between the sampled frames."""
    images = [
        photo[offset : offset + 240, offset : offset + 320]
        for photo, (_, seconds, _) in zip(photos, SCENES, strict=True)
        for offset in range(round(seconds * 5))
    ]
    video, start = write_video(tmp_path / "v.mp4", images, 5), 0.0
    for _, seconds, sentence in SCENES:
        moment, end = locate(video, sentence)[0], start + seconds
        iou = (min(end, moment.end) - max(start, moment.start)) / (
            max(end, moment.end) - min(start, moment.start)
        )
        print(f"{sentence}: {moment.start:.1f}-{moment.end:.1f} s, IoU {iou:.2f}")
        assert iou >= 0.7
        start = end


def test_default_encoder_locates_short_moment_in_one_hour_video(photos, tmp_path):
    """The background is a cycle of static images, so few frames need encoding."""
    cat_photo, background_photos = photos[1], [photos[0], *photos[2:]]
    images = [background_photos[second // 47 % len(background_photos)] for second in range(3600)]
    images[3533:3538] = [cat_photo] * 5
    video = write_video(
        tmp_path / "v.mp4", images, 1, encoder_options={"qp": "0", "preset": "ultrafast"}
    )
    moment = locate(video, "a cat")[0]
    print(f"a cat: {moment.start:.1f}-{moment.end:.1f} s")
    assert (moment.start, moment.end) == pytest.approx((3533, 3538), abs=1)
