"""Write the `1-text` fixtures: runs whose text processing changed after release 0.1.0.

Run in that directory, with that release installed: python -m tests.formats.make_text
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

from selftrain import Grounder, GroundingDataset, SelfTrainer
from tests.formats.make import Stopper
from tests.tiny_encoders import EMBEDDING_DIM, create_sentence_transformer

SENTENCES = ["ข้าว cat", "ขาว dog", "ข่าว bird", "a fish"]
NEW_SENTENCES = ["one zebra", "two yaks", "three emus", "four owls"]


def create_inputs():
    """Write a CLS-pooled encoder and word vectors into the working directory."""
    create_sentence_transformer("encoder", pooling="cls")
    words = ["ข", "า", "ว", "ข้", "cat", "dog"]
    Path("vectors.txt").write_text(
        "".join(f"{word} {index} 1\n" for index, word in enumerate(words)), "utf-8"
    )


def train_model(interrupter, output_directory, initial_model=None):
    """Train a new Match, or `initial_model` on new words, for four steps."""
    options = {"text_encoder": "encoder", "word_vectors": "vectors.txt", "settings": {"width": 4}}
    videos = dict(
        enumerate(
            np.sin(np.arange(4 * 6 * EMBEDDING_DIM) ** 2).reshape(4, 6, EMBEDDING_DIM).round(3)
        )
    )
    rows = list(zip("0123", NEW_SENTENCES if initial_model else SENTENCES, strict=True))
    trainer = SelfTrainer(
        initial_model or "match",
        recipe="backbone",
        epochs=2,
        batch_size=2,
        plugins=[interrupter],
        out=output_directory,
        resume=True,
        device="cpu",
        quiet=True,
        **{} if initial_model else options,
    )
    return trainer.fit(GroundingDataset(rows, videos))


def describe_text_processing(model):
    batch = model.batch(np.eye(EMBEDDING_DIM), SENTENCES)
    return {
        "vocabulary": list(model.preparation.vocabulary.words),
        "word_ids": batch.word_ids.tolist(),
        "embeddings": model.backbone.similarity(batch).tolist(),
    }


def main():
    output_directory = Path.cwd()
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        create_inputs()
        model = train_model(Stopper(), "complete")
        model.save(output_directory / "model")
        (output_directory / "expected.json").write_text(json.dumps(describe_text_processing(model)))
        for name, initial_model in [("new", None), ("continued", Grounder.load("complete"))]:
            with contextlib.suppress(KeyboardInterrupt):
                train_model(Stopper(3), name, initial_model)
            shutil.copy(f"{name}/checkpoint.safetensors", output_directory / f"{name}.safetensors")


if __name__ == "__main__":
    main()
