"""Which directories of a source are wrappers, splits and classes."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from nin_keras.data.readers.traversal import get_directory, get_file_name, is_image

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "eval", "evaluation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}
FILLER_WORDS = re.compile("(data|set|images?|imgs?|split|labels?|list|annotations?)+$")
TRAINING_AND_VALIDATION = re.compile("train[ _-]?val(id)?", re.IGNORECASE)
CODE_SUFFIXES = (".py", ".ipynb")
MIN_REPOSITORY_FRACTION = 0.98  # of the images, for one directory of a code repository to be its dataset


def parse_split(name: str, allow_other_words: bool = False) -> str | None:
    """Return the split that `name` stands for, as `val` or `TrainingSet` do, or with `allow_other_words` `seg_test`."""
    raw_words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    words = {FILLER_WORDS.sub("", word.casefold()) for word in raw_words} - {""}
    splits = {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 and (allow_other_words or words <= SPLIT_WORDS.keys()) else None


def parse_sibling_splits(names: Iterable[str]) -> dict[str, str]:
    """Return the split of each of `names` that has one.

    A name with other words, such as `test_rig`, counts only if the names have a training split, or both other splits.
    """
    candidate_splits = {name: parse_split(name, allow_other_words=True) for name in names}
    if "train" not in candidate_splits.values():
        candidate_splits |= {name: "train" for name in candidate_splits if TRAINING_AND_VALIDATION.fullmatch(name)}
    is_split_set = "train" in candidate_splits.values() or set(candidate_splits.values()) == {"validation", "test"}
    return {name: split for name, split in candidate_splits.items() if split and (is_split_set or parse_split(name))}


class Layout:
    """The directory tree of `images`. A directory is its path in the root, ending in a slash.

    Attributes:
        direct_image_counts: The number of images directly in each directory.
        subdirectories: For each directory, the number of images under each of its subdirectories, by name.
        dataset_root: The directory inside any wrapper directories.
        splits: The split of each subdirectory of `dataset_root` that is named as one.
        has_class_directories: False if there are split directories, and these have no subdirectories.
    """

    def __init__(self, images: Sequence[str], all_files: Iterable[str]) -> None:
        image_files = list(filter(is_image, images)) or images
        self.direct_image_counts = Counter(map(get_directory, image_files))
        self.subdirectories: dict[str, Counter[str]] = defaultdict(Counter)
        for directory, image_count in self.direct_image_counts.items():
            parent = ""
            for name in directory.split("/")[:-1]:
                self.subdirectories[parent][name] += image_count
                parent += f"{name}/"
        code_directories = {get_directory(file) for file in all_files if file.endswith(CODE_SUFFIXES)}
        self.dataset_root = self._find_dataset_root(code_directories)
        names = self.subdirectories[self.dataset_root]
        self.splits = parse_sibling_splits(names) if len(names) > 1 else {}
        distinct_splits = set(self.splits.values())
        are_all_splits = 0 < len(self.splits) == len(names)
        is_nested = any(self.subdirectories[f"{self.dataset_root}{name}/"] for name in self.splits)
        # Beside `bus` and `car`, a directory of images called `train` is a class.
        self._are_splits_classes = not (is_nested and (len(distinct_splits) > 1 or are_all_splits))
        self.has_class_directories = is_nested or not (are_all_splits or {"train", "validation"} <= distinct_splits)
        self._class_parents = {} if self._are_splits_classes else self._find_class_parents()

    def _find_dataset_root(self, code_directories: set[str]) -> str:
        """Descend through wrapper directories, which have one subdirectory with all the images, and return the last."""
        root = ""
        while image_counts := self.subdirectories[root]:
            ((name, image_count),) = image_counts.most_common(1)
            is_repository = root in code_directories and len(parse_sibling_splits(image_counts)) < 2
            min_fraction = MIN_REPOSITORY_FRACTION if is_repository else 1
            has_all_images = image_count >= min_fraction * image_counts.total()
            if not (has_all_images and self.subdirectories[f"{root}{name}/"]):
                break
            root += f"{name}/"
        return root

    def _find_class_parents(self) -> dict[str, str]:
        """Return the parent of each split's class directories, such as `train/train/`. An unlabeled split has none."""
        parents = {}
        training_classes: set[str] = set()
        for split_name in sorted(self.splits, key=lambda name: self.splits[name] != "train"):
            parent = f"{self.dataset_root}{split_name}/"
            while len(names := list(self.subdirectories[parent])) == 1 and names[0].casefold() not in training_classes:
                if not self.subdirectories[f"{parent}{names[0]}/"]:
                    break
                parent += f"{names[0]}/"
            if self.splits[split_name] == "train":
                training_classes.update(map(str.casefold, names))
            elif len(names) == 1 and training_classes and names[0].casefold() not in training_classes:
                continue  # such as test/unknown
            parents[split_name] = parent
        return parents

    def _get_top_level_name(self, file: str) -> str | None:
        name, slash, _ = file[len(self.dataset_root) :].partition("/")
        return name if slash and file.startswith(self.dataset_root) else None

    def get_split(self, file: str, has_directory_labels: bool = False) -> str | None:
        """Return the split of the top-level directory that contains `file`. A deeper directory is never a split."""
        if has_directory_labels and self._are_splits_classes:
            return None
        return self.splits.get(self._get_top_level_name(file) or "")

    def get_label(self, file: str, depth: int) -> str | None:
        """Return the name of the ancestor of `file` that is `depth` levels below its split or `dataset_root`.

        A `depth` of -1 selects the file's parent directory.
        """
        parent: str | None = self.dataset_root
        if not self._are_splits_classes:
            parent = self._class_parents.get(self._get_top_level_name(file) or "")
        if parent is None or not (self.has_class_directories and file.startswith(parent)):
            return None
        names = file[len(parent) :].split("/")[:-1]
        if len(names) < abs(depth):
            return None
        return unicodedata.normalize("NFC", names[depth - 1 if depth > 0 else -1]).strip() or None

    def count_classes(self, depth: int) -> int:
        return len({self.get_label(directory, depth) for directory in self.direct_image_counts} - {None})

    def find_nested_dataset(self) -> str | None:
        """Return a directory that would be read as a class or as part of one, but contains splits or is a split."""
        if not self._are_splits_classes:
            return None
        for name in self.splits:
            directory = f"{self.dataset_root}{name}/"
            if len(self.subdirectories[directory]) > 1 and directory not in self.direct_image_counts:
                return directory
        for directory in sorted(self.subdirectories, key=lambda directory: directory.count("/")):
            distinct_splits = set(map(parse_split, self.subdirectories[directory])) - {None}
            if (
                directory.startswith(self.dataset_root)
                and directory != self.dataset_root
                and {"train"} < distinct_splits
            ):
                return directory
        return None

    def find_empty_classes(self, empty_directories: Iterable[str], depth: int) -> list[str]:
        """Return the names of those of `empty_directories` that are where a training class would be."""
        return [
            label
            for directory in empty_directories
            if self.get_split(f"{directory}/", has_directory_labels=True) in (None, "train")
            and (label := self.get_label(f"{directory}/", depth)) == get_file_name(directory).strip()
        ]
