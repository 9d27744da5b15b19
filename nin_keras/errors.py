"""Exceptions whose messages are written for the user."""

from collections.abc import Collection


class NINError(ValueError):
    """An error in the data, settings or files. The message states the cause and the remedy.

    >>> try:
    ...     load("nowhere")
    ... except NINError as error:
    ...     print(error)
    No model at nowhere. Pass a run directory, ...
    """


class TrainingError(NINError):
    """Training failed: the loss or the weights became non-finite, or accuracy stayed at the chance level.

    >>> issubclass(TrainingError, NINError)
    True
    """


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise `NINError` if `value` is not in `choices`. `name` describes the value in the message."""
    if value not in choices:
        raise NINError(f"Unknown {name} {value!r}. Choose one of: {', '.join(map(str, choices))}.")
