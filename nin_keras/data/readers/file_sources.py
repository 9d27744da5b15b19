"""A manifest of the images in directories, zips and label files."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nin_keras.data.cache import decode_with_cache, get_file_signature
from nin_keras.data.image_store import DecodedImages, compute_hash
from nin_keras.data.manifest import Manifest, Splits, Targets
from nin_keras.data.options import LabelOptions
from nin_keras.data.readers.class_names import assign_class_names
from nin_keras.data.readers.inventory import build_inventory
from nin_keras.data.readers.label_sources import SourceIndex, index_source
from nin_keras.data.readers.traversal import find_files, get_natural_sort_key
from nin_keras.errors import NINError
from nin_keras.images.decoding import UnreadableImage, catch_decode_errors, read_oriented_size
from nin_keras.images.image_rule import ImageRule, Size
from nin_keras.tasks import MULTICLASS, infer_task_from_labels
from nin_keras.utils.names import casefold_name


@dataclass(frozen=True)
class FileImageReader:
    """Decodes the image files at `paths`. `source` identifies them in the cache."""

    source: str
    paths: Sequence[str]

    def read_image_sizes(self) -> list[Size]:
        sampled_paths = self.paths[:: max(1, len(self.paths) // 64)]
        sizes = map(catch_decode_errors(read_oriented_size), sampled_paths)
        return [size for size in sizes if not isinstance(size, UnreadableImage)]

    def decode(self, size: Size, rule: ImageRule, verbose: bool) -> DecodedImages:
        file_signatures = (get_file_signature(Path(path)) for path in self.paths)
        return decode_with_cache(self.source, file_signatures, lambda: self.paths, len(self.paths), size, rule, verbose)


def build_file_manifest(sources: Sequence[Path], options: LabelOptions) -> Manifest:
    """List the images of `sources`, which are directories, zips or label files, merged by class name."""
    source_indexes = [index_source(build_inventory(source, options)) for source in sources]
    samples, names, paths, audit = [], [], [], []
    groups: list[Hashable] = []
    for source_index in source_indexes:
        inventory = source_index.inventory
        prefix = f"{inventory.source.name}/" if len(sources) > 1 else ""
        root = str(inventory.root).rstrip("/")
        samples += source_index.samples
        names += [prefix + sample.file for sample in source_index.samples]
        paths += [f"{root}/{sample.file}" for sample in source_index.samples]
        groups += [sample.group or (root, sample.file) for sample in source_index.samples]
        audit += [replace(entry, name=prefix + entry.name) for entry in inventory.audit]
    class_names, labels = _encode_labels(source_indexes)
    title = " + ".join(map(str, sources))
    has_groups = any(sample.group for sample in samples)
    if not has_groups and (options.group_pattern or options.group_column):
        raise NINError(f"No image of {title} has a group. Check --group-pattern, or --group-column and its table.")
    group_ids = np.array([compute_hash(repr(group).encode()) for group in groups], "uint64") if has_groups else None
    manifest = Manifest(
        source=title,
        sources=list(map(str, sources)),
        kind="folder",
        reader=FileImageReader(title, paths),
        names=names,
        targets=Targets(infer_task_from_labels(labels), labels, class_names),
        splits=Splits.from_names([sample.split for sample in samples]),
        user_group_ids=group_ids,
        audit=audit,
        warnings=[warning for source_index in source_indexes for warning in source_index.warnings],
        label_source=" and ".join(dict.fromkeys(source_index.label_source for source_index in source_indexes)),
        tables=[table for source_index in source_indexes for table in source_index.tables],
    )
    first_inventory = source_indexes[0].inventory
    if first_inventory.class_names_file:
        return assign_class_names(manifest, first_inventory.root / first_inventory.class_names_file)
    return manifest


def _find_canonical_names(source_indexes: Sequence[SourceIndex]) -> dict[str, str]:
    """Return the class name for each label. Labels of different splits or sources may differ in letter case."""
    names_by_casefold: dict[str, list[str]] = defaultdict(list)
    canonical_names: dict[str, str] = {}
    for source_index in source_indexes:
        for split in ("train", "validation", "test"):
            labels = {label for sample in source_index.samples if sample.split == split for label in sample.labels}
            labels |= set(source_index.empty_classes)
            for label in sorted(labels - canonical_names.keys()):
                spellings = names_by_casefold[casefold_name(label)]
                other_spellings = [name for name in spellings if name not in labels]
                if len(other_spellings) == 1:
                    canonical_names[label] = other_spellings[0]
                else:
                    canonical_names[label] = label
                    spellings.append(label)
    return canonical_names


def _encode_labels(source_indexes: Sequence[SourceIndex]) -> tuple[list[str], np.ndarray]:
    """Return the class names, and the labels: class indices if every sample has exactly one, or else multi-hot."""
    canonical_names = _find_canonical_names(source_indexes)
    class_names = sorted(set(canonical_names.values()), key=get_natural_sort_key)
    class_indices = {name: class_index for class_index, name in enumerate(class_names)}
    encoded_labels = [
        [class_indices[canonical_names[label]] for label in sample.labels]
        for source_index in source_indexes
        for sample in source_index.samples
    ]
    if all(len(sample_labels) == 1 for sample_labels in encoded_labels):
        return class_names, np.array(encoded_labels, "int64")[:, 0]
    multi_hot = np.zeros((len(encoded_labels), len(class_names)), bool)
    for sample_index, sample_labels in enumerate(encoded_labels):
        multi_hot[sample_index, sample_labels] = True
    return class_names, multi_hot


def build_unlabeled_manifest(root: Path) -> Manifest:
    """List every file under `root`, at any depth, as a training image of one unnamed class."""
    files = find_files(root).files if root.is_dir() else []
    if not files:
        raise NINError(f"{root} is not a directory that contains images.")
    return Manifest(
        source=str(root),
        kind="folder",
        reader=FileImageReader(f"{root}/**", [str(root / file) for file in files]),
        names=files,
        targets=Targets(MULTICLASS, np.zeros(len(files), "int64"), [""]),
        splits=Splits({"train": np.arange(len(files))}),
    )
