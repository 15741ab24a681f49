"""The named recipes, which are the entry points `recipe.NAME`."""

from selftrain import Recipe

BACKBONE = Recipe(teacher="none", self_train=False, views="")
CONTROL = Recipe(teacher="none", views="")
AUGMENT = Recipe(teacher="none")
PSEUDO_LABEL = Recipe(teacher="self", weighting="none", reconstruction=False)
PSEUDO_LABEL_U = Recipe(teacher="self", weighting="falling", reconstruction=False)
MEAN_TEACHER = Recipe(teacher="mean", weighting="none", reconstruction=False)
MEAN_TEACHER_U = Recipe(teacher="mean", weighting="falling", reconstruction=False)
PAPER = Recipe()
GUIDED = Recipe(teacher="advisor", weighting="falling", views="")
