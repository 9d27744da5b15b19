"""Resolving a DATA argument to a manifest or a decoded dataset."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nin_keras.config.model_spec import ModelSpec
from nin_keras.config.resolution import DataProfile
from nin_keras.data.dataset import Dataset, decode_manifest
from nin_keras.data.manifest import Manifest, Targets
from nin_keras.data.options import LabelOptions
from nin_keras.data.readers.arrays import build_array_manifest, convert_to_named_arrays, read_npz
from nin_keras.data.readers.class_names import assign_class_names
from nin_keras.data.readers.file_sources import build_file_manifest
from nin_keras.data.readers.pipelines import build_loader_manifest, get_split_loaders
from nin_keras.data.readers.table_formats import TABLE_SUFFIXES
from nin_keras.data.readers.tfds import build_tfds_manifest
from nin_keras.errors import NINError
from nin_keras.images.decoding import choose_image_size
from nin_keras.images.image_rule import ImageRule, Size
from nin_keras.runs.directory import Run
from nin_keras.runs.records import RunRecord
from nin_keras.tasks import MULTICLASS, get_requested_task
from nin_keras.tasks.base import Task

SAMPLE_FILE = Path(__file__).parent / "sample" / "fashion_mnist.npz"
FILE_SOURCE_SUFFIXES = (".zip", *TABLE_SUFFIXES)
GENERAL_OPTIONS = {"task", "multi_label", "class_names"}  # the others are for files
# TFDS datasets in which a horizontal flip does not change an image's class.
FLIPPABLE_TFDS_NAMES = {
    *("cifar10", "cifar100", "stl10", "imagenette", "imagewang", "imagenet2012", "imagenet_resized", "caltech101"),
    *("cats_vs_dogs", "horses_or_humans", "tf_flowers", "oxford_flowers102", "oxford_iiit_pet", "stanford_dogs"),
    *("food101", "beans", "eurosat", "plant_village", "malaria"),
}


def get_source_paths(data: Any) -> list[Any]:
    """Return the DATA argument `data` as a list of paths, which is empty if `data` is not a path or several paths."""
    items = data if isinstance(data, list | tuple) else [data]
    return list(items) if all(isinstance(item, str | os.PathLike) for item in items) else []


def build_manifest(data: Any = None, options: LabelOptions | None = None, default_task: Task = MULTICLASS) -> Manifest:
    """List the samples of a DATA argument, without decoding any image.

    Args:
        data: `None` for the sample, arrays, loaders, an `.npz` file, a TFDS name, or directories, archives and label
            files.
        options: How to read the labels.
        default_task: Parses label arrays, unless `options` selects a task.
    """
    if isinstance(data, Manifest):
        return data
    options = options or LabelOptions()
    requested_task = get_requested_task(options.task, options.multi_label)
    if requested_task:
        options = replace(options, multi_label=requested_task.multi_label)
    paths = list(dict.fromkeys(Path(path).expanduser().resolve() for path in get_source_paths(data)))
    other_paths = [path for path in paths if not _is_file_source(path)]
    if paths and not other_paths:
        manifest = build_file_manifest(paths, options)
    elif len(paths) > 1:
        raise NINError(f"There is no directory, zip or label file {other_paths[0]}. Only those can be merged.")
    else:
        if paths and not paths[0].exists():
            manifest = _list_tfds_source(get_source_paths(data)[0], options)
        else:
            manifest = _list_array_source(paths[0] if paths else data, options, requested_task or default_task)
        if options.class_names:
            manifest = assign_class_names(manifest, Path(options.class_names))
    if requested_task is None or requested_task.name == manifest.task.name:
        return manifest
    return replace(
        manifest, targets=Targets(*requested_task.convert_labels(manifest.targets.label_set, manifest.source))
    )


def _is_file_source(path: Path) -> bool:
    """Return whether `path` is a directory, a zip or a label file."""
    return path.is_dir() or (path.is_file() and path.suffix.lower() in FILE_SOURCE_SUFFIXES)


def _list_array_source(data: Any, options: LabelOptions, task: Task) -> Manifest:
    if options.get_overrides().keys() - GENERAL_OPTIONS:
        raise NINError("The options for labels, groups and exclusions are for directories, zips and label files.")
    if data is None:
        return build_array_manifest(read_npz(SAMPLE_FILE), "sample", "sample", task)
    if isinstance(data, Path):
        return build_array_manifest(read_npz(data), str(data), "npz", task)
    if loaders := get_split_loaders(data):
        return build_loader_manifest(loaders, task)
    return build_array_manifest(convert_to_named_arrays(data), "arrays", "arrays", task)


def _list_tfds_source(name: Any, options: LabelOptions) -> Manifest:
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]*(/[\w=-]+)?(:[\d.*]+)?", name)):
        raise NINError(
            f"There is no file or directory {name}. DATA must be a directory, a zip, a table, an .npz or a TFDS name."
        )
    if file_options := options.get_overrides().keys() - GENERAL_OPTIONS - {"label_column"}:
        raise NINError(
            f"There is no file or directory {name}, and `{min(file_options)}` cannot apply to a TFDS dataset. "
            "Check the path, or remove the option."
        )
    return build_tfds_manifest(name, options.label_column)


def load_data(
    data: Any = None,
    size: Size | None = None,
    channels: int | None = None,
    verbose: bool = False,
    rule: ImageRule | None = None,
) -> Dataset:
    """List the samples of `data`, and decode their images.

    Args:
        data: A DATA argument or a manifest.
        size: The height and width to resize to. By default, small images keep their size and large ones are reduced.
        channels: The number of channels. The default is 1 if every image is grayscale, and otherwise 3.
        verbose: Whether to show progress.
        rule: How to decode and resize the images. By default, a rule is fitted to the training images.
    """
    manifest = build_manifest(data)
    if isinstance(manifest, Dataset):
        dataset = manifest.resize(size or manifest.images.size, verbose=verbose)
    else:
        size = size or get_fixed_image_size(manifest) or choose_image_size(manifest.reader.read_image_sizes())
        dataset = decode_manifest(manifest, size, rule, verbose)
    return replace(dataset, images=replace(dataset.images, channel_count=channels or dataset.images.channel_count))


def get_fixed_image_size(manifest: Manifest) -> Size | None:
    """Return the size that the images have been resized to already, by decoding or by the user's loader."""
    if isinstance(manifest, Dataset):
        return manifest.images.size
    return manifest.reader.read_image_sizes()[0] if manifest.image_rule else None


def adopt_model_spec(manifest: Manifest, spec: ModelSpec) -> Manifest:
    """Return `manifest` with the image rule of a model that the user built, and its class names if it has none."""
    manifest = replace(manifest, image_rule=manifest.image_rule and (spec.image_rule or manifest.image_rule))
    return name_numbered_classes(manifest, spec.class_names) if spec.has_class_names else manifest


def name_numbered_classes(manifest: Manifest, class_names: Sequence[str]) -> Manifest:
    """Return `manifest` with `class_names`, if its classes are only the indices of those names."""
    if manifest.targets.has_class_names or manifest.class_names != list(map(str, range(len(class_names)))):
        return manifest
    return replace(manifest, targets=replace(manifest.targets, class_names=list(class_names), has_class_names=True))


def get_recorded_source(record: RunRecord) -> Any:
    """Return the DATA argument that the run of `record` was trained on."""
    kind, source = record["data"]["kind"], record["data"]["source"]
    if kind == "arrays":
        raise NINError("This model was trained on data in memory. Pass the data again.")
    sources = record["data"]["sources"] or [source]
    if kind in ("folder", "npz") and (missing_paths := [path for path in sources if not Path(path).exists()]):
        raise NINError(f"This model's data is no longer at {missing_paths[0]}. Pass its new path.")
    return None if kind == "sample" else sources


def get_recorded_options(run: Run) -> LabelOptions:
    """Return the options that read the data of `run` as it did, ignoring tables that were added later."""
    return replace(LabelOptions.from_settings(run.record["settings"]), **run.record["data"]["reader_options"])


def resolve_label_options(data: Any, options: LabelOptions, run: Run | None) -> LabelOptions:
    """Return `options`, on top of those of `run` if `data` is the source that the run was trained on."""
    if run is None:
        return options
    sources = get_source_paths(data)  # a TFDS name is compared as it is, and a path once it is resolved
    recorded_sources = run.record["data"]["sources"] or [run.record["data"]["source"]]
    if recorded_sources not in (sources, [str(Path(source).resolve()) for source in sources]):
        return options
    overrides = options.get_overrides()
    return LabelOptions.from_settings(run.record["settings"] | overrides) if overrides else get_recorded_options(run)


def profile_data(manifest: Manifest) -> DataProfile:
    """Return what `resolve_settings` needs to know about `manifest`, which may be a decoded `Dataset`."""
    splits = manifest.splits
    training_indices = splits.get("train", np.zeros(0, "int64"))
    return DataProfile(
        task_name=manifest.task.name,
        task_settings=manifest.task.settings,
        class_names=manifest.class_names,
        original_sizes=manifest.reader.read_image_sizes(),
        split_sizes=splits.sizes,
        optimization_count=len(training_indices) - len(splits.calibration_holdout),
        is_imbalanced=is_imbalanced(manifest),
        allows_flip=manifest.kind == "tfds" and re.split("[/:]", manifest.source)[0] in FLIPPABLE_TFDS_NAMES,
        validation_fraction=splits.validation_fraction,
        image_size=get_fixed_image_size(manifest),
    )


def is_imbalanced(manifest: Manifest) -> bool:
    """Return whether one stratum has more than twice the training samples of another."""
    training_indices = manifest.splits.get("train", np.zeros(0, "int64"))
    stratum_counts = np.unique_counts(manifest.targets.strata[training_indices]).counts.tolist() or [0]
    return max(stratum_counts) > 2 * min(stratum_counts)


def load_sample_data() -> tuple[tuple[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """Return the built-in sample of Fashion-MNIST as two pairs, as `keras.datasets` does. Nothing is downloaded.

    Returns:
        `(x_train, y_train), (x_test, y_test)`: grayscale uint8 images, and class indices from 0 to 9.

    >>> (x_train, y_train), (x_test, y_test) = load_sample_data()
    >>> x_train.shape, y_train.shape, x_test.shape
    ((6000, 28, 28, 1), (6000,), (2000, 28, 28, 1))
    """
    arrays = read_npz(SAMPLE_FILE)
    return (arrays["x_train"], arrays["y_train"]), (arrays["x_test"], arrays["y_test"])
