"""Comparing and listing class names."""

import unicodedata
from collections.abc import Sequence

import numpy as np

from nin_keras.errors import NINError


def casefold_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def match_classes(
    class_names: Sequence[str], reference_names: Sequence[str], source_description: str, reference_description: str
) -> np.ndarray:
    """Return the index of each of `class_names` in `reference_names`, or raise `NINError` if any is missing.

    Letter case is ignored, unless two reference names differ only in case.

    Args:
        class_names: The names to look up.
        reference_names: The names to search.
        source_description: The origin of `class_names` for the error message, such as a path.
        reference_description: The origin of `reference_names` for the error message, such as "the model".
    """
    indices_by_name = {name: index for index, name in enumerate(reference_names)}
    indices_by_folded_name: dict[str, int | None] = {}
    for index, name in enumerate(reference_names):
        folded_name = casefold_name(name)
        is_ambiguous = folded_name in indices_by_folded_name
        indices_by_folded_name[folded_name] = None if is_ambiguous else index

    class_indices = [indices_by_name.get(name, indices_by_folded_name.get(casefold_name(name))) for name in class_names]
    if missing_names := [name for name, index in zip(class_names, class_indices, strict=True) if index is None]:
        raise NINError(
            f"{source_description} has classes that are missing from {reference_description}: "
            f"{format_names(missing_names)}. Classes are matched by name, so rename or remove them. "
            f"Known classes: {format_names(reference_names)}."
        )
    return np.array(class_indices, "int64")


def format_names(names: Sequence[str], max_count: int = 10) -> str:
    """Return the first `max_count` of `names`, quoted and comma-separated, followed by the number of omitted ones."""
    listed_names = ", ".join(map(repr, names[:max_count]))
    omitted_count = len(names) - max_count
    return f"{listed_names} and {omitted_count} more" if omitted_count > 0 else listed_names


def format_negative_class(class_name: str) -> str:
    """Return the name of the other class, in a binary model that was given only the name of its positive class."""
    return f"not {class_name}"
