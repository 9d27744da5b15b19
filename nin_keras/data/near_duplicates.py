"""Finding near-duplicate images: burst frames, other exposures, and re-encoded or resized copies."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from nin_keras.data.dataset import Dataset
from nin_keras.images.decoding import GRAYSCALE_WEIGHTS

THUMBNAIL_SIZE = 32
# Thresholds on the cosine similarity of two descriptors.
NEAR_DUPLICATE_SIMILARITY = 0.5  # unrelated camera images seldom reach it, but simple drawings of one class do
ROTATED_SIMILARITY = 0.8  # higher, since eight orientations give more matches by chance
EDITED_COPY_SIMILARITY = 0.9
COPY_SIMILARITY = 0.97  # of a copy that was only re-encoded
BASELINE_MARGIN = 0.2  # above the 99th percentile of an image's similarity to typical training images
CHUNK_SIZE = 2048


def has_only_thumbnails(dataset: Dataset) -> bool:
    """Return whether the original images of `dataset` are no larger than `THUMBNAIL_SIZE`."""
    original_sizes = dataset.reader.read_image_sizes() or [dataset.images.size]
    return max(map(max, original_sizes)) <= THUMBNAIL_SIZE


def compute_descriptors(dataset: Dataset, sample_indices: np.ndarray) -> np.ndarray:
    """Return a float16 unit vector of length `THUMBNAIL_SIZE**2` for each of the `sample_indices` of `dataset`.

    The descriptor is the high-pass filtered logarithm of a grayscale thumbnail, which exposure hardly changes.
    """
    size = dataset.images.size
    if min(size) < 2 * THUMBNAIL_SIZE and set(dataset.reader.read_image_sizes()) != {size}:
        # Decode the originals again, since images resized to so small a size have lost the detail to compare.
        dataset = dataset.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    resize_y, resize_x = map(_build_resize_matrix, dataset.images.size)
    blur = _build_blur_matrix(stddev=2)
    channel_weights = np.array(GRAYSCALE_WEIGHTS if dataset.images.channel_count == 3 else [1], "float32")
    descriptors = np.empty((len(sample_indices), THUMBNAIL_SIZE**2), "float16")
    start = 0
    for batch in dataset.images.iterate_batches(sample_indices):
        thumbnails = resize_y @ (batch @ channel_weights) @ resize_x.T
        log_thumbnails = np.log(thumbnails + 4)
        high_pass = log_thumbnails - blur @ log_thumbnails @ blur.T
        descriptors[start : start + len(batch)] = _normalize_vectors(high_pass.reshape(len(batch), -1))
        start += len(batch)
    return descriptors


def _build_resize_matrix(length: int) -> np.ndarray:
    """Return the matrix that resizes one axis from `length` to `THUMBNAIL_SIZE`."""
    identity = Image.fromarray(np.eye(length, dtype="float32"))
    return np.asarray(identity.resize((length, THUMBNAIL_SIZE), Image.Resampling.BILINEAR))


def _build_blur_matrix(stddev: int) -> np.ndarray:
    """Return the matrix of a Gaussian blur with `stddev` along one axis of a thumbnail, with symmetric padding."""
    radius = 4 * stddev
    kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) / stddev) ** 2)
    kernel /= kernel.sum()
    impulses = np.pad(np.eye(THUMBNAIL_SIZE), ((0, 0), (radius, radius)), "symmetric")
    return np.array([np.convolve(impulse, kernel, "valid") for impulse in impulses], "float32").T


def iterate_orientations(descriptors: np.ndarray) -> Iterator[np.ndarray]:
    """Yield `descriptors` unchanged, then flipped horizontally, then in the six other orientations."""
    for rotation_count in range(4):
        rotated = np.rot90(descriptors.reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE), rotation_count, axes=(1, 2))
        yield rotated.reshape(descriptors.shape)
        yield rotated[:, :, ::-1].reshape(descriptors.shape)


def center_descriptors(descriptors: np.ndarray, center: np.ndarray) -> np.ndarray:
    """Return `descriptors` minus `center`, the dataset's mean descriptor, as unit vectors.

    A pattern that is in every image, such as a vignette, then adds nothing to their similarity.
    """
    return _normalize_vectors(descriptors.astype("float32") - center)


def _normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-3)


def find_near_duplicates(
    candidates: Dataset, candidate_indices: np.ndarray, dataset: Dataset, reference_indices: np.ndarray
) -> np.ndarray:
    """Return whether each candidate is a near-duplicate of a reference image, in any orientation.

    Args:
        candidates: The dataset of the candidates.
        candidate_indices: The samples of `candidates` to check.
        dataset: The dataset of the reference images. Its training split gives the baseline similarity.
        reference_indices: The samples of `dataset` to compare with.
    """
    training_descriptors = compute_descriptors(dataset, dataset.select_balanced_indices("train", CHUNK_SIZE))
    center = training_descriptors.mean(axis=0, dtype="float32")
    training_descriptors = center_descriptors(training_descriptors, center)
    reference_descriptors = center_descriptors(compute_descriptors(dataset, reference_indices), center)
    baselines = [
        np.quantile(chunk @ training_descriptors.T, 0.99, axis=1) for chunk in _split_into_chunks(reference_descriptors)
    ]
    thresholds = np.clip(np.concatenate(baselines) + BASELINE_MARGIN, NEAR_DUPLICATE_SIMILARITY, EDITED_COPY_SIMILARITY)
    # Another image of the same scene may be flipped, but only a copy is rotated, so a rotated match must be closer.
    rotated_thresholds = np.maximum(thresholds, ROTATED_SIMILARITY)

    chunk_matches = []
    for chunk in _split_into_chunks(candidate_indices):
        is_match = np.zeros(len(chunk), bool)
        for orientation_index, oriented in enumerate(iterate_orientations(compute_descriptors(candidates, chunk))):
            min_similarities = thresholds if orientation_index < 2 else rotated_thresholds
            is_match |= (center_descriptors(oriented, center) @ reference_descriptors.T >= min_similarities).any(axis=1)
        chunk_matches.append(is_match)
    # The descriptor of a uniform image is zero, so only its hash can match.
    is_identical = np.isin(
        candidates.images.pixel_hashes[candidate_indices], dataset.images.pixel_hashes[reference_indices]
    )
    return np.concatenate(chunk_matches) | is_identical


def _split_into_chunks(values: np.ndarray) -> list[np.ndarray]:
    return np.split(values, range(CHUNK_SIZE, len(values), CHUNK_SIZE))
