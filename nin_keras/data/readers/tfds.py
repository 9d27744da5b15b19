"""Image-classification datasets of TensorFlow Datasets. TFDS is imported only on a cache miss."""

import functools
import io
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nin_keras.data.cache import decode_with_cache, get_file_signature
from nin_keras.data.image_store import DecodedImages, compute_hash
from nin_keras.data.manifest import Manifest, Splits, Targets
from nin_keras.errors import NINError
from nin_keras.images.decoding import UnreadableImage, read_oriented_size
from nin_keras.images.image_rule import ImageRule, Size
from nin_keras.tasks import MULTICLASS
from nin_keras.utils.files import open_cache_directory, read_json, write_json
from nin_keras.utils.names import format_names

# The manifest's split for each TFDS split.
TFDS_SPLITS = {"train": "train", "extra": "train", "validation": "validation", "val": "validation", "test": "test"}
MEASURED_IMAGE_COUNT = 64  # for the default image size


def _get_data_directory() -> Path:
    return Path(os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")).expanduser()


def _find_prepared_directory(name: str) -> Path | None:
    """Return the directory of the newest prepared version of `name`, in the default config unless it names one."""
    name_and_config, _, version = name.partition(":")
    directory = _get_data_directory() / name_and_config
    with suppress(OSError, ValueError, LookupError):
        directory /= read_json(directory / ".config" / "metadata.json")["default_config_name"]
    version_directories = [path.parent for path in directory.glob(f"{version or '*.*.*'}/dataset_info.json")]
    return max(version_directories, key=_get_version_sort_key, default=None)


def _get_version_sort_key(version_directory: Path) -> list[str]:
    return [component.zfill(9) for component in version_directory.name.split(".")]


def _open_builder(name: str, label_column: str | None) -> Any:
    """Return the TFDS builder of `name`, downloading and preparing the dataset if necessary."""
    try:
        import tensorflow  # noqa: F401  (TFDS reads its files with it)
        import tensorflow_datasets as tfds

        prepared_directory = _find_prepared_directory(name)
        builder_name = name.split("/")[0].split(":")[0]
        is_available = bool(prepared_directory) or builder_name in tfds.list_builders(with_community_datasets=False)
    except Exception as error:  # a protobuf mismatch is not an ImportError
        raise NINError(
            f"There is no file or directory {name!r}, and TFDS cannot be imported to look up that name ({error}). "
            "Check the path, install tensorflow and tensorflow-datasets, or pass arrays from `keras.datasets`."
        ) from error
    if not is_available:
        raise NINError(f"There is no file, directory or TFDS dataset {name!r}. Check the path or the name.")
    if prepared_directory:
        return tfds.builder_from_directory(prepared_directory)
    try:
        builder = tfds.builder(name, data_dir=_get_data_directory())
        _get_feature_keys(builder, label_column)  # rejects an unsuitable dataset before the download
        builder.download_and_prepare()
    except NINError:
        raise
    except Exception as error:  # downloads raise many exception types
        raise NINError(
            f"TFDS could not download and prepare {name!r}: {type(error).__name__}: {str(error).strip()[:400]}. "
            f"Run `tfds.builder({name!r}).download_and_prepare()` on a connected machine and copy the result into "
            f"{_get_data_directory()} (or set TFDS_DATA_DIR), or pass the images as class directories or an .npz file."
        ) from error
    return builder


def _get_feature_keys(builder: Any, label_column: str | None) -> tuple[str, str]:
    """Return the keys of the image and label features of `builder`. `label_column` overrides the latter."""
    import tensorflow_datasets as tfds

    features = builder.info.features
    # A third supervised key is a sample weight.
    image_key, default_label_key = (builder.info.supervised_keys or ("image", "label"))[:2]
    class_label_keys = [key for key in features if isinstance(features[key], tfds.features.ClassLabel)]
    if label_column is not None and label_column not in class_label_keys:
        raise NINError(
            f"{builder.name!r} has no class label {label_column!r}. It has: {format_names(class_label_keys)}."
        )
    label_key = label_column or default_label_key
    has_image = (
        isinstance(image_key, str) and image_key in features and isinstance(features[image_key], tfds.features.Image)
    )
    if not has_image or label_key not in class_label_keys:
        raise NINError(
            f"{builder.name!r} is not an image-classification dataset: it has no image with one class label."
        )
    return image_key, label_key


def _iterate_records(builder: Any, label_column: str | None) -> Iterator[tuple[str, int, bytes, int]]:
    """Yield the TFDS split, the index in that split, the encoded bytes and the class index of each labeled image."""
    image_key, label_key = _get_feature_keys(builder, label_column)
    for split in TFDS_SPLITS:
        if split not in builder.info.splits:
            continue
        for index, (image_bytes, label) in enumerate(_read_split(builder, split, image_key, label_key)):
            if label >= 0:  # some test splits have no labels
                yield split, index, image_bytes, int(label)


def _read_split(builder: Any, split: str, image_key: str, label_key: str) -> Iterator[tuple[bytes, int]]:
    import tensorflow as tf
    import tensorflow_datasets as tfds

    decoders = {image_key: tfds.decode.SkipDecoding()}
    if builder.info.file_format in tfds.core.FileFormat.with_random_access():  # `as_dataset` cannot read ArrayRecord
        records = builder.as_data_source(split, decoders=decoders)
        return ((record[image_key], record[label_key]) for record in records)
    with tf.device("CPU"):
        records = builder.as_dataset(split, decoders=decoders, read_config=tfds.ReadConfig(try_autocache=False))
        batches = records.map(lambda record: (record[image_key], record[label_key])).batch(64).as_numpy_iterator()
    return (pair for batch in batches for pair in zip(*batch, strict=True))


class TFDSIndex(NamedTuple):
    """The content of a prepared dataset, without its pixels. It is cached as a JSON list, in this order."""

    class_names: list[str]
    split_names: list[str]
    samples: list[tuple[str, int, int]]  # the TFDS split, the index in that split, and the class index
    image_sizes: list[Size]  # of the first `MEASURED_IMAGE_COUNT` images


@dataclass(frozen=True)
class TFDSImageReader:
    """Decodes the images in the record files of a prepared dataset."""

    directory: Path
    get_builder: Callable[[], Any]
    label_column: str | None
    tfds_index: TFDSIndex

    def read_image_sizes(self) -> list[Size]:
        return [(height, width) for height, width in self.tfds_index.image_sizes]

    def decode(self, size: Size, rule: ImageRule, verbose: bool) -> DecodedImages:
        def get_encoded_images() -> Iterator[io.BytesIO]:
            records = _iterate_records(self.get_builder(), self.label_column)
            return (io.BytesIO(image_bytes) for _, _, image_bytes, _ in records)

        source = f"{self.directory} {self.label_column}"
        file_signature = get_file_signature(self.directory / "dataset_info.json")
        image_count = len(self.tfds_index.samples)
        return decode_with_cache(source, file_signature, get_encoded_images, image_count, size, rule, verbose)


def _load_index(directory: Path, get_builder: Callable[[], Any], label_column: str | None) -> TFDSIndex:
    """Return the index of the dataset in `directory`. It is cached, since importing TFDS takes seconds."""
    file_signature = list(get_file_signature(directory / "dataset_info.json"))
    with open_cache_directory("tfds") as cache_directory:
        cache_key = compute_hash(os.fsencode(f"{directory} {label_column}"))
        cache_path = cache_directory / f"nin-{cache_key:016x}.json"
        with suppress(OSError, ValueError, TypeError):
            cached_signature, cached_index = read_json(cache_path)
            if cached_signature == file_signature:
                return TFDSIndex(*cached_index)
        tfds_index = _build_index(get_builder(), label_column)
        write_json(cache_path, [file_signature, tfds_index])
        return tfds_index


def _build_index(builder: Any, label_column: str | None) -> TFDSIndex:
    _, label_key = _get_feature_keys(builder, label_column)
    samples, image_sizes = [], []
    for split, index, image_bytes, label in _iterate_records(builder, label_column):
        samples.append((split, index, label))
        if len(samples) <= MEASURED_IMAGE_COUNT:
            with suppress(UnreadableImage):
                image_sizes.append(read_oriented_size(io.BytesIO(image_bytes)))
    return TFDSIndex(builder.info.features[label_key].names, list(builder.info.splits), samples, image_sizes)


def build_tfds_manifest(name: str, label_column: str | None = None) -> Manifest:
    """List the TFDS dataset `name`. `label_column` names the label feature, and defaults to its supervised key."""
    get_builder = functools.cache(lambda: _open_builder(name, label_column))
    directory = _find_prepared_directory(name) or Path(get_builder().data_dir)
    tfds_index = _load_index(directory, get_builder, label_column)
    warnings = []
    if unknown_splits := [split for split in tfds_index.split_names if split not in TFDS_SPLITS]:
        warnings.append(
            f"Skipped the splits {format_names(unknown_splits)} of {name}, which are none of {', '.join(TFDS_SPLITS)}."
        )
    if not tfds_index.samples:
        raise NINError(" ".join([f"The TFDS dataset {name!r} has no labeled image.", *warnings]))
    labels = np.array([label for _, _, label in tfds_index.samples], "int64")
    return Manifest(
        source=name,
        kind="tfds",
        reader=TFDSImageReader(directory, get_builder, label_column, tfds_index),
        names=[f"{split}[{index}]" for split, index, _ in tfds_index.samples],
        targets=Targets(MULTICLASS, labels, tfds_index.class_names),
        splits=Splits.from_names([TFDS_SPLITS[split] for split, _, _ in tfds_index.samples]),
        warnings=warnings,
        label_source="TFDS",
    )
