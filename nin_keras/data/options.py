"""The options that control how a dataset is read."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from nin_keras.config.settings import DATA_GROUP, get_setting_names, validate_overrides
from nin_keras.errors import NINError, check_choice
from nin_keras.utils.console import quote_argument


class AmbiguousData(NINError):
    """The data has several interpretations. `choices` are the changes to `LabelOptions` that select each."""

    def __init__(self, message: str, choices: Sequence[Mapping[str, Any]] = ()) -> None:
        super().__init__(message)
        self.choices = choices


@dataclass(frozen=True)
class LabelOptions:
    """The data settings, under the same names as in `Settings`.

    `known_tables` is not a setting. It lists the tables that a run read, so that tables added later are ignored.
    """

    task: str | None = None
    labels: str | None = None
    sheet_name: str | None = None
    file_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    label_depth: int | None = None
    label_pattern: str | None = None
    class_names: str | None = None
    multi_label: bool | None = None
    group_pattern: str | None = None
    exclude: Sequence[str] = ()
    known_tables: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.label_depth == 0:
            raise NINError("`label_depth` must be 1 or more, or -1 for each image's parent directory. Received 0.")
        source_options = self.get_overrides().keys() & {"label_column", "label_depth", "label_pattern"}
        if len(source_options) > 1:
            raise NINError(f"Labels have one source. Set only one of {' and '.join(sorted(source_options))}.")

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        names = [name for name in get_setting_names(DATA_GROUP) if settings.get(name) not in (None, "", [])]
        return cls(**{name: settings[name] for name in names})

    def get_overrides(self) -> dict[str, Any]:
        """Return the settings that are not at their defaults."""
        return {name: value for name, value in vars(self).items() if name != "known_tables" and value not in (None, ())}

    def format_command(self, source: Path, **changes: Any) -> str:
        """Return the command that trains on `source` with these options and `changes`, in backticks."""
        arguments = ["nin", "train", quote_argument(source)]
        for name, value in replace(self, **changes).get_overrides().items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                arguments.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                flag_values = value if name == "exclude" else [value]
                arguments += [f"--{flag} {quote_argument(flag_value)}" for flag_value in flag_values]
        return f"`{' '.join(arguments)}`"


def parse_label_options(keywords: Mapping[str, Any]) -> LabelOptions:
    """Validate `keywords`, which may contain only data settings, and return them as options."""
    for name in keywords:
        check_choice("data setting", name, sorted(get_setting_names(DATA_GROUP)))
    return LabelOptions.from_settings(validate_overrides(keywords))


def search_file_name(pattern: str, file_name: str) -> str | None:
    """Return the first group of `pattern` in `file_name`, or its whole match if it has no group."""
    try:
        match = re.search(pattern, file_name)
    except re.error as error:
        raise NINError(f"{pattern!r} is not a regular expression: {error}.") from error
    if match is None:
        return None
    return match[1 if match.re.groups else 0] or None
