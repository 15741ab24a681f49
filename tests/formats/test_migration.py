"""Records that lack a setting added later are completed with its default."""

import attrs

from selftrain import Recipe, Schedule
from selftrain.backbones import SQRT
from selftrain.models.migration import fill_missing_settings


def test_missing_settings_get_defaults_and_not_the_current_values():
    def create_record():
        return {
            "backbone": {
                "arguments": SQRT("small", reconstruction_settings={"hide": 0.5}).arguments()
            },
            "schedule": attrs.asdict(Schedule(epochs=3)),
            "recipe": attrs.asdict(Recipe(passes=9)),
        }

    old_record = create_record()
    del old_record["schedule"]["weak_mask"], old_record["recipe"]["momentum"]
    del old_record["backbone"]["arguments"]["reconstruction_settings"]["max_words"]
    current_backbone = SQRT("small", reconstruction_settings={"max_words": 7})
    assert (
        fill_missing_settings(old_record, current_backbone, attrs.asdict(Recipe()))
        == create_record()
    )
