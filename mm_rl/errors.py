"""The errors that users see as one message, without a traceback."""


class InputError(Exception):
    """A recipe, file or argument is wrong. The message names it and the fix; commands exit with 2."""


class RunError(Exception):
    """A run cannot go on although its input was accepted. Commands exit with 1."""


class RowError(InputError):
    """One data row is unusable; the other rows of its file may be fine."""


class SelfCheckError(RunError):
    """The engine and the trainer disagree, so training on would give wrong results."""


class OutOfMemory(RunError):
    """A dry run did not fit on the device."""


class DefaultFailed(SelfCheckError):
    """A default failed its start-up check on this device. New workers can run with `key` set to `value`."""

    def __init__(self, cause: str, key: str, value: object) -> None:
        super().__init__(cause, key, value)
        self.cause, self.key, self.value = cause, key, value

    def __str__(self) -> str:
        return f"{self.cause} Setting {self.key} to {str(self.value).lower()} avoids that."
