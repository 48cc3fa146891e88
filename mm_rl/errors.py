"""The errors that users see as one message, without a traceback."""


class InputError(Exception):
    """A recipe, file or argument is wrong. The message names it and the cure; commands exit with 2."""


class RunError(Exception):
    """A run cannot go on although its input was accepted. Commands exit with 1."""


class RowError(InputError):
    """One data row is unusable; the other rows of its file may be fine."""


class SelfCheckError(RunError):
    """The engine and the trainer disagree, so training on would give wrong results."""
