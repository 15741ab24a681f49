"""The auxiliary teacher of `guided` with non-default data and settings."""

from unittest import mock

import attrs
import pytest
from torch.utils.data import DataLoader

from selftrain import Grounder, InputError, Phase, Update
from selftrain.data import preprocessing
from selftrain.training import data_module
from selftrain_plugins.methods import guided_teachers
from tests.tiny_encoders import create_sentence_encoder
from tests.toys import EventRecorder, Toy, create_toy_data, create_trainer, fit_toy_model

TRAIN_DATASET = create_toy_data()[0]


class AdvisorPlugin:
    """Provides a Toy as the advisor, and records the rows of its training batches."""

    def __init__(self):
        self.batches = []

    def advisor(self):
        batches = self.batches

        class RecordingToy(Toy):
            def loss(self, batch, proposals, progress):
                batches.append(batch.rows.tolist())
                return super().loss(batch, proposals, progress)

        return RecordingToy()


def record_advisor_batches(data=TRAIN_DATASET, **options):
    plugin = AdvisorPlugin()
    fit_toy_model(data, recipe="guided", plugins=[plugin], **options)
    return plugin.batches


def test_advisor_labels_each_row_twice_and_never_a_video_that_it_was_trained_on():
    labeled_rows = []

    class VideoRecordingToy(Toy):
        trained_videos = frozenset()

        def loss(self, batch, proposals, progress):
            self.trained_videos |= set(batch.videos.tolist())
            return super().loss(batch, proposals, progress)

    class VideoRecordingAdvisorPlugin:
        def advisor(self):
            return VideoRecordingToy()

    def record_rows(model, batch, **options):
        assert model.backbone.trained_videos.isdisjoint(batch.videos.tolist())
        labeled_rows.extend(batch.rows.tolist())
        return sample_spans(model, batch, **options)

    sample_spans = guided_teachers.sample_spans
    with mock.patch.object(guided_teachers, "sample_spans", record_rows):
        fit_toy_model(recipe="guided", plugins=[VideoRecordingAdvisorPlugin()])
    assert sorted(labeled_rows) == sorted(2 * list(range(len(TRAIN_DATASET))))


def test_advisor_rebatches_rows_of_custom_sampler():
    # Batch.rows are indices into the sampled rows 2, 4 and 7.
    batches = record_advisor_batches(DataLoader(TRAIN_DATASET, batch_sampler=[[7], [2], [4]]))
    assert {row for rows in batches for row in rows} == {0, 1, 2}
    assert max(map(len, batches)) > 1


def test_long_videos_limit_advisor_batch_size(monkeypatch):
    assert max(map(len, record_advisor_batches())) > 4
    monkeypatch.setattr(data_module, "_MAX_AUXILIARY_BATCH_ELEMENT_COUNT", 1)
    assert max(map(len, record_advisor_batches())) == 4


@pytest.mark.parametrize("plugins", [[], [AdvisorPlugin()]])
def test_single_video_gives_no_pseudo_label_any_weight(plugins):
    rows = TRAIN_DATASET.annotations.rows
    single_video_dataset = TRAIN_DATASET.replace_rows(
        attrs.evolve(row, video=rows[0].video) for row in rows
    )
    trainer = create_trainer(recipe="guided", plugins=plugins)
    assert trainer.fit(single_video_dataset).record.get("check", {}).get("failure") is None
    assert trainer.history[-1]["losses"]["self/overlap"] == 0


def test_incompatible_text_encoder_is_rejected_before_pretraining(tmp_path):
    recorder, encoder = EventRecorder(), create_sentence_encoder(tmp_path)
    with pytest.raises(InputError, match="embedding dimension 16"):
        fit_toy_model(recipe="guided", text_encoder=encoder, plugins=[recorder])
    assert not recorder.get_events("step")


def test_text_encoder_is_inherited_from_trained_model():
    pretrained_model = fit_toy_model(rounds=0)
    pretrained_model = Grounder(
        pretrained_model.backbone,
        pretrained_model.preparation,
        {"text_encoder": "recorded-encoder"},
    )
    assert fit_toy_model(backbone=pretrained_model).record["text_encoder"] == "recorded-encoder"


def test_word_vectors_are_read_once_for_both_models(tmp_path, monkeypatch):
    calls, read_vectors = [], preprocessing.read_word_vectors
    monkeypatch.setattr(
        preprocessing, "read_word_vectors", lambda *args: calls.append(args) or read_vectors(*args)
    )
    (tmp_path / "glove.txt").write_text("the 1 2\ndoor 3 4\n")
    assert record_advisor_batches(backbone="cpl", word_vectors=tmp_path / "glove.txt")
    assert len(calls) == 1


def collect_guided_loss_names(backbone=Toy, **settings):
    trainer = create_trainer(
        backbone, recipe="guided", plugins=[AdvisorPlugin()], settings=settings
    )
    trainer.fit(TRAIN_DATASET)
    return {name for name in trainer.history[-1]["losses"] if name.startswith("self/")}


def test_disabled_terms_are_omitted():
    class ToyWithoutEngineTerms(Toy):
        def phases(self):
            return [Phase([Update(self.parameters(), engine_terms=())])]

    assert collect_guided_loss_names() - collect_guided_loss_names(reconstruction=False) == {
        "self/reconstruction"
    }
    assert not collect_guided_loss_names(ToyWithoutEngineTerms)
