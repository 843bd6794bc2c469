"""Errors that a user can cause. Each message is one line that names the cause."""


class Error(Exception):
    """The base of every error that hotcold raises on purpose."""


class InputError(Error, ValueError):
    """A prompt, text file or setting that cannot be used."""


class PromptTooLong(InputError):
    """A prompt that does not fit the context."""


class ModelError(Error):
    """A model that is missing, damaged or unsupported."""


class WeightsLost(ModelError):
    """A loaded model that can never run again, because its file changed or cannot be read."""


class StorageError(Error):
    """A file that could not be written or removed."""
