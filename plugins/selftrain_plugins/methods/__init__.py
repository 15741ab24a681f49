"""The built-in self-training methods. Each implements one value of `Recipe.teacher`."""

from selftrain_plugins.methods.alternating_teacher import AlternatingTeacher
from selftrain_plugins.methods.guided import Guided
from selftrain_plugins.methods.mean_teacher import MeanTeacher
from selftrain_plugins.methods.self_labeling import SelfLabeling

__all__ = ["AlternatingTeacher", "Guided", "MeanTeacher", "SelfLabeling"]
