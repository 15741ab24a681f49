import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pytest import approx  # noqa: PT013

from selftrain import Grounder, InputError, Proposals, locate, read_predictions
from selftrain.backbones import Match
from selftrain.video.plotting import compute_frame_scores
from selftrain.video.timestamps import format_timestamp
from selftrain_plugins import extractors
from tests.manual import get_code_blocks, run_commands
from tests.tiny_encoders import EMBEDDING_DIM
from tests.video.clips import MeanColorExtractor, create_solid_image, write_video

# The tiny encoders have random weights, so their presence is arbitrary.
pytestmark = pytest.mark.filterwarnings("ignore:The video probably does not contain")

SCENE_COLORS = {
    "someone pours a coffee": (200, 30, 30),
    "the cat walks past the window": (30, 200, 30),
    "a rocket lifts off": (30, 30, 200),
    "snow falls": (220, 220, 220),
    "night": (10, 10, 10),
}
COFFEE_SENTENCE, CAT_SENTENCE, ROCKET_SENTENCE, SNOW_SENTENCE, NIGHT_SENTENCE = SCENE_COLORS


def write_scene_video(path, *shots):
    """Write (sentence, seconds) shots, each filled with its sentence's color."""
    images = [
        create_solid_image(SCENE_COLORS[sentence])
        for sentence, seconds in shots
        for _ in range(seconds)
    ]
    return write_video(path, images, 1, encoder_options={"preset": "ultrafast"})


class TextAlignedExtractor(MeanColorExtractor):
    """A fake pretrained encoder: each scene color matches only its sentence's embedding."""

    def __init__(self, text_encoder):
        super().__init__()
        self.text_encoder = text_encoder
        model = Grounder.untrained(Match(), [EMBEDDING_DIM], text_encoder)
        text_embeddings = [
            compute_frame_scores(model, np.eye(EMBEDDING_DIM), sentence)
            for sentence in SCENE_COLORS
        ]
        self.embeddings = np.linalg.pinv(text_embeddings).T

    def encode(self, images):
        distances = super().encode(images)[:, None] - np.array(list(SCENE_COLORS.values()))
        return self.embeddings[np.abs(distances).sum(axis=2).argmin(axis=1)]


@pytest.fixture
def extractor(siglip_directory):
    return TextAlignedExtractor(siglip_directory)


@pytest.fixture
def video_path(tmp_path):
    return write_scene_video(
        tmp_path / "new.mp4",
        (SNOW_SENTENCE, 6),
        (COFFEE_SENTENCE, 5),
        (CAT_SENTENCE, 9),
        (ROCKET_SENTENCE, 4),
    )


def locate_top_span(*arguments, **options):
    moment = locate(*arguments, quiet=True, **options)[0]
    return approx((moment.start, moment.end), abs=0.01)


@pytest.mark.parametrize("fps", [1, 2])
def test_zero_shot_locates_each_scene(video_path, extractor, fps):
    actual_spans = [
        locate_top_span(video_path, text, extractor=extractor, fps=fps)
        for text in (SNOW_SENTENCE, COFFEE_SENTENCE, CAT_SENTENCE, ROCKET_SENTENCE)
    ]
    assert actual_spans == [(0, 6), (6, 11), (11, 20), (20, 24)]


def test_short_moment_is_located_in_one_hour_video(tmp_path, extractor):
    video_path = write_scene_video(
        tmp_path / "v.mp4",
        (SNOW_SENTENCE, 1700),
        (CAT_SENTENCE, 1833),
        (ROCKET_SENTENCE, 5),
        (NIGHT_SENTENCE, 62),
    )
    assert locate_top_span(video_path, ROCKET_SENTENCE, extractor=extractor) == (3533, 3538)


def test_cached_features_are_reused_until_video_changes(video_path, extractor, cache_directory):
    locate(video_path, CAT_SENTENCE, extractor=extractor)
    extractor.encoded_images.clear()
    assert locate_top_span(video_path, COFFEE_SENTENCE, extractor=extractor) == (6, 11)
    assert not extractor.encoded_images
    assert cache_directory.stat().st_mode & 0o077 == 0
    write_scene_video(video_path, (COFFEE_SENTENCE, 4), (CAT_SENTENCE, 8))
    assert locate_top_span(video_path, COFFEE_SENTENCE, extractor=extractor) == (0, 4)
    (cache_path,) = cache_directory.glob("*.h5")
    cache_path.write_bytes(b"corrupted")
    assert locate_top_span(video_path, CAT_SENTENCE, extractor=extractor) == (4, 12)


def test_exact_extractor_does_not_use_approximate_cached_features(video_path, extractor):
    locate(video_path, CAT_SENTENCE, extractor=extractor)
    extractor.encoded_images.clear()
    extractor.exact = True
    locate(video_path, CAT_SENTENCE, extractor=extractor)
    assert extractor.encoded_images


def test_json_output_is_one_prediction_line(video_path, siglip_directory, cli, tmp_path):
    result = cli(
        "locate", video_path, CAT_SENTENCE, "--model", siglip_directory, "--json", "--top", 2
    )
    assert (result.status, result.stdout.count("\n")) == (0, 1)
    (tmp_path / "p.jsonl").write_text(result.stdout)
    (prediction,) = read_predictions(tmp_path / "p.jsonl")
    assert (prediction.video, prediction.sentence) == ("new", CAT_SENTENCE)
    expected = locate(video_path, CAT_SENTENCE, siglip_directory, top=2)
    assert [moment.end for moment in prediction.moments] == approx(
        [moment.end for moment in expected]
    )


def test_locate_accepts_non_utf8_file_name(video_path, siglip_directory, cli):
    non_utf8_path = video_path.rename(video_path.with_name(os.fsdecode(b"caf\xe9.mp4")))
    assert (
        json.loads(
            cli("locate", non_utf8_path, CAT_SENTENCE, "--model", siglip_directory, "--json").stdout
        )["query"]
        == CAT_SENTENCE
    )


def test_plot_contains_thumbnail_of_top_moment(video_path, extractor, tmp_path):
    locate(video_path, CAT_SENTENCE, extractor=extractor, top=1, picture=tmp_path / "plot.png")
    pixels = np.asarray(Image.open(tmp_path / "plot.png").convert("RGB"), int)
    pixel_fractions = {
        text: (np.abs(pixels - SCENE_COLORS[text]).max(axis=2) < 9).mean()
        for text in (CAT_SENTENCE, ROCKET_SENTENCE)
    }
    assert pixel_fractions[CAT_SENTENCE] > 0.02
    assert pixel_fractions[ROCKET_SENTENCE] == 0


def test_plot_title_is_escaped(video_path, extractor, tmp_path):
    locate(video_path, r"pays $\nothing$ <script>", extractor=extractor, picture=tmp_path / "a.svg")
    svg_text = (tmp_path / "a.svg").read_text()
    assert r"pays $\nothing$ &lt;script&gt;" in svg_text
    assert "<script>" not in svg_text


def test_frame_scores_sum_proposal_probabilities_when_backbone_has_no_similarity():
    class TwoProposalBackbone(torch.nn.Module):
        def proposals(self, batch):
            spans = torch.tensor([[[0.0, 0.5], [0.25, 0.75]]])
            return Proposals(spans, torch.tensor([[0.75, 0.25]]).log())

        def loss(self, batch, proposals, progress):
            return {}

    scores = compute_frame_scores(
        Grounder.untrained(TwoProposalBackbone(), [3]), np.ones((4, 3)), CAT_SENTENCE
    )
    assert scores == approx([0.75, 1, 0.25, 0], abs=1e-6)


def test_format_timestamp_rounds_and_omits_zero_hours():
    assert list(map(format_timestamp, [5, 59.96, 65.5, 3605])) == [
        "0:05.0",
        "1:00.0",
        "1:05.5",
        "1:00:05.0",
    ]


def test_invalid_arguments_are_rejected_before_encoding(video_path, extractor):
    for arguments, options, message in [
        ((video_path, " "), {}, "sentence is empty"),
        ((video_path.parent, CAT_SENTENCE), {}, "not a file"),
        (("pipe:0", CAT_SENTENCE), {}, "not a file"),
        ((video_path, CAT_SENTENCE), {"picture": video_path}, r"must end in one of: \.png"),
        ((video_path, CAT_SENTENCE), {"top": 0}, "at least 1"),
        ((video_path, CAT_SENTENCE), {"extractor": MeanColorExtractor()}, "no text encoder"),
        (
            (video_path, CAT_SENTENCE, Grounder.untrained(Match(), [3])),
            {},
            "not trained on a store",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            locate(*arguments, **{"extractor": extractor} | options)
    assert not extractor.encoded_images


@pytest.fixture
def zero_embedding_model_directory(siglip_directory, tmp_path):
    """The SigLIP test model with its text head zeroed, so that all text embeddings are 0."""
    from transformers import AutoModel

    directory = shutil.copytree(siglip_directory, tmp_path / "zero-text-model")
    model = AutoModel.from_pretrained(siglip_directory)
    for weight in model.text_model.head.parameters():
        weight.data.zero_()
    model.save_pretrained(directory)
    return str(directory)


def test_documented_workflow_trains_and_locates(
    video_path, zero_embedding_model_directory, cli, tmp_path, monkeypatch
):
    """With zero text embeddings, a correct prediction must come from training on the captions."""
    page = "docs/video.md"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(extractors, "DEFAULT_MODEL", zero_embedding_model_directory)
    write_scene_video(
        Path("videos/kitchen.mp4"), (COFFEE_SENTENCE, 5), (NIGHT_SENTENCE, 6), (CAT_SENTENCE, 4)
    )
    write_scene_video(Path("videos/trips/launch.mov"), (SNOW_SENTENCE, 7), (ROCKET_SENTENCE, 5))
    captions, rng = get_code_blocks(page, "csv")[0], np.random.default_rng(0)
    for index in range(40):
        sentences = rng.permutation(list(SCENE_COLORS))[:3]
        write_scene_video(
            Path(f"videos/{index}.mp4"), *zip(sentences, rng.integers(3, 9, 3), strict=True)
        )
        captions += "".join(f"{index},{sentence}\n" for sentence in sentences)
    Path("captions.csv").write_text(captions)

    result = run_commands(cli, get_code_blocks(page, "sh")[1])[-1]
    assert re.search(r"1 +0:06\.0 +0:11\.0", result.stdout)
    assert Image.open("plot.png").width > 1000
    assert Grounder.load("run").record["text_encoder"] == zero_embedding_model_directory
    result = cli("locate", video_path, CAT_SENTENCE, "--model", "run", "--fps", 2)
    assert re.search(r"1 +0:11\.0 +0:20\.0", result.stdout)

    namespace = {}
    for code in get_code_blocks(page, "python"):
        exec(code, namespace)
    assert (namespace["best"].start, namespace["best"].end, namespace["failed"]) == (
        approx(6),
        approx(11),
        {},
    )
    assert Path("histograms.h5").is_file()
