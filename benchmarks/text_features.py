"""Match with precomputed text features, against the same encoder by name and against no encoder.

    python benchmarks/text_features.py DATA OUT [--inputs NAME ...] [--recipe backbone] [--seeds 1]

DATA has features.h5, train.jsonl and dev.jsonl, with features in the space of `TEXT_ENCODER`. The
text features are written to OUT in Moment-DETR's layout, and reused.
"""

import argparse
import time
from pathlib import Path

import numpy as np

from selftrain import GroundingDataset, SelfTrainer, read_annotations

TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SPLITS = ("train", "dev")
TEXT_INPUT_KINDS = ("encoder", "features", "rotated", "none")


def write_text_features(annotations: Path, directory: Path) -> None:
    from sentence_transformers import SentenceTransformer

    rows = read_annotations(annotations).rows
    outputs = SentenceTransformer(TEXT_ENCODER).encode(
        [row.sentence for row in rows], output_value=None
    )
    directory.mkdir(parents=True)
    for row, output in zip(rows, outputs, strict=True):
        np.savez(
            directory / f"qid{row.qid}.npz",
            pooler_output=output["sentence_embedding"].cpu().numpy(),
            last_hidden_state=output["token_embeddings"][output["attention_mask"] > 0]
            .cpu()
            .numpy(),
        )


def rotate_features(directory: Path) -> dict[str, np.ndarray]:
    """Return the same information in an unrelated space of equal dimension."""
    vectors = {path.stem: np.load(path)["pooler_output"] for path in directory.iterdir()}
    dim = len(next(iter(vectors.values())))
    rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((dim, dim)))[0]
    return {key: vector @ rotation for key, vector in vectors.items()}


def open_split(
    data_directory: Path, output_directory: Path, split: str, input_kind: str
) -> GroundingDataset:
    annotations, directory = (
        data_directory / f"{split}.jsonl",
        output_directory / data_directory.name / split,
    )
    text_features = None
    if input_kind in ("features", "rotated"):
        if not directory.exists():
            write_text_features(annotations, directory)
        text_features = directory if input_kind == "features" else rotate_features(directory)
    return GroundingDataset(
        annotations, data_directory / "features.h5", text_features=text_features
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--inputs", nargs="+", choices=TEXT_INPUT_KINDS, default=TEXT_INPUT_KINDS)
    parser.add_argument("--recipe", default="backbone")
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    for input_kind in options.inputs:
        train, dev = (open_split(options.data, options.out, split, input_kind) for split in SPLITS)
        for seed in range(options.seeds):
            start_time = time.process_time()
            encoder = TEXT_ENCODER if input_kind == "encoder" else None
            model = SelfTrainer(
                "match", recipe=options.recipe, seed=seed, text_encoder=encoder, quiet=True
            ).fit(train)
            scores = model.evaluate(dev)
            formatted_scores = ", ".join(
                f"{name} {scores[name]:.2f}" for name in ("R1@0.5", "R1@0.7", "mIoU")
            )
            print(
                f"{input_kind}, seed {seed}: {formatted_scores}; frame space: "
                f"{model.backbone.sentences.is_in_frame_space}; "
                f"{time.process_time() - start_time:.0f} CPU s",
                flush=True,
            )


if __name__ == "__main__":
    main()
