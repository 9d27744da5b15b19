"""Copying images into one directory per predicted label, for `nin predict --sort-into`."""

import filecmp
import hashlib
import itertools
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

from nin_keras.data.readers.traversal import SORTED_COPIES_FILE, WHOLE_DIRECTORY
from nin_keras.tasks.base import list_reported_labels
from nin_keras.utils.files import clear_partial_files, write_atomically
from nin_keras.utils.names import casefold_name
from nin_keras.workflows.predict import Prediction

OOD_DIRECTORY = "_unfamiliar"
NO_LABEL_DIRECTORY = "_no label"
# Matches the characters that some file system rejects, or that would make the name refer to another path. A leading
# underscore is reserved for the two directories above.
UNSAFE_CHARACTER_PATTERN = re.compile(
    r'[\x00-\x1f\x7f<>:"/\\|?*\ud800-\udfff]|^[._ ]|[. ]$|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$)).', re.I
)
MAX_NAME_BYTES = 200


def build_directory_names(class_names: Sequence[str]) -> dict[str, str]:
    """Return a directory name for each of `class_names` that is valid and unique on every file system."""
    escaped_names = [_escape_class_name(class_name) for class_name in class_names]
    name_counts = Counter(map(casefold_name, escaped_names))
    directory_names = {}
    for class_index, (class_name, escaped_name) in enumerate(zip(class_names, escaped_names, strict=True)):
        is_unique = name_counts[casefold_name(escaped_name)] == 1
        directory_names[class_name] = escaped_name if is_unique else f"_{class_index} {escaped_name}"
    return directory_names


def _escape_class_name(class_name: str) -> str:
    """Percent-encode the unsafe characters of `class_name`, as in a URL, and truncate it to `MAX_NAME_BYTES`."""

    def encode_character(match: re.Match[str]) -> str:
        character = match[0]
        return f"%{ord(character):02X}" if character.isascii() else quote(character, errors="surrogatepass")

    escaped_name = UNSAFE_CHARACTER_PATTERN.sub(encode_character, class_name)
    return escaped_name.encode()[:MAX_NAME_BYTES].decode(errors="ignore") or "%"


class ImageSorter:
    """Copies images into subdirectories of `output_directory`, which the caller must lock.

    It never moves or overwrites a file, and it skips an image that it has already copied.
    """

    def __init__(self, output_directory: Path, class_names: Sequence[str]) -> None:
        self.output_directory = output_directory
        self.directory_names = build_directory_names(class_names)
        is_empty = all(path.name == ".nin.lock" for path in output_directory.iterdir())
        if is_empty:
            self._record_copy(WHOLE_DIRECTORY)
        for directory_name in (*self.directory_names.values(), OOD_DIRECTORY, NO_LABEL_DIRECTORY):
            clear_partial_files(output_directory / directory_name)

    def _record_copy(self, relative_path: str) -> None:
        """Append `relative_path` to `SORTED_COPIES_FILE`, so that the copy is never read as labeled data."""
        with (self.output_directory / SORTED_COPIES_FILE).open("ab") as file:
            file.write(os.fsencode(f"{relative_path}\0"))

    def sort_image(self, prediction: Prediction) -> Prediction:
        """Copy the image of `prediction` into the directory of each of its labels, and return `prediction`."""
        labels = list_reported_labels(prediction)
        directory_names = [self.directory_names[label] for label in labels]
        if prediction["unfamiliar"]:
            directory_names = [OOD_DIRECTORY]
        elif not directory_names:
            directory_names = [NO_LABEL_DIRECTORY]
        for directory_name in directory_names:
            (self.output_directory / directory_name).mkdir(exist_ok=True)
            self._copy_image(Path(prediction["path"]), directory_name)
        return prediction

    def _copy_image(self, image_path: Path, directory_name: str) -> None:
        for file_name in _generate_file_names(image_path):
            target_path = self.output_directory / directory_name / file_name
            if not os.path.lexists(target_path):
                self._record_copy(f"{directory_name}/{file_name}")
                with write_atomically(target_path, sync=False) as temporary_path:
                    shutil.copy2(image_path, temporary_path)
                return
            if target_path.is_file() and filecmp.cmp(image_path, target_path, shallow=False):
                return


def _generate_file_names(image_path: Path) -> Iterator[str]:
    """Yield candidate names for a copy of `image_path`: the original name, then names with a hash of its content."""
    yield image_path.name
    truncated_stem = os.fsencode(image_path.stem)[:MAX_NAME_BYTES].decode(errors="ignore")
    content_hash = hashlib.sha256(image_path.read_bytes()).hexdigest()[:6]
    yield f"{truncated_stem}-{content_hash}{image_path.suffix}"
    for copy_number in itertools.count(2):
        yield f"{truncated_stem}-{content_hash}-{copy_number}{image_path.suffix}"
