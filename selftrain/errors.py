"""User-facing exceptions. The command line prints a SelftrainError and exits with status 2."""


class SelftrainError(Exception):
    """An error that the user can fix. The message names the file, the location and the fix."""


class InputError(SelftrainError, ValueError):
    """A file, an array or a setting is invalid."""


class PluginError(SelftrainError):
    """A backbone or another plugin is missing or violates the protocol."""


class TrainingError(SelftrainError):
    """A run cannot continue: a loss is not finite, memory ran out or a save failed."""


class StopTraining(Exception):
    """Raised by a plugin to end a run early. `fit` then saves and returns the best model so far.

    The optional message is logged, and recorded in the model as `record["stopped"]`.
    """
