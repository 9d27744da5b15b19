"""Write the built-in sample: the first 600 training and 200 test images of each Fashion-MNIST class.

python scripts/make_sample.py /usr/share/datasets/fashion-mnist    # Debian's dataset-fashion-mnist
"""

import argparse
import gzip
from pathlib import Path

import numpy as np

from nin_keras.data.sources import SAMPLE_FILE

CLASS_NAMES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]


def read_idx_values(path: Path, header_bytes: int) -> np.ndarray:
    """Return the values of a gzipped IDX file as a flat uint8 array."""
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def read_balanced_subset(directory: Path, split_prefix: str, images_per_class: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first `images_per_class` images of each class, in their original order, and their labels."""
    labels = read_idx_values(directory / f"{split_prefix}-labels-idx1-ubyte.gz", header_bytes=8)
    pixels = read_idx_values(directory / f"{split_prefix}-images-idx3-ubyte.gz", header_bytes=16)
    images = pixels.reshape(-1, 28, 28, 1)
    indices_by_class = [np.flatnonzero(labels == label)[:images_per_class] for label in range(len(CLASS_NAMES))]
    sample_indices = np.sort(np.concatenate(indices_by_class))
    return images[sample_indices], labels[sample_indices]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="the directory of Fashion-MNIST's four IDX files")
    directory = parser.parse_args().directory
    x_train, y_train = read_balanced_subset(directory, "train", 600)
    x_test, y_test = read_balanced_subset(directory, "t10k", 200)
    np.savez_compressed(
        SAMPLE_FILE, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test, class_names=CLASS_NAMES
    )


if __name__ == "__main__":
    main()
