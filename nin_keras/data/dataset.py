"""A manifest together with its decoded images."""

import hashlib
from dataclasses import dataclass, fields, replace
from typing import Self

from nin_keras.data.image_store import ImageStore
from nin_keras.data.manifest import AuditEntry, Manifest
from nin_keras.errors import NINError
from nin_keras.images.decoding import DEFAULT_IMAGE_RULE
from nin_keras.images.image_rule import ImageRule, Size
from nin_keras.images.rule_fitting import fit_image_rule


@dataclass(frozen=True, kw_only=True)
class Dataset(Manifest):
    """A manifest with decoded `images`. A sample that could not be decoded keeps its index, and is in no split."""

    images: ImageStore

    def resize(self, size: Size, image_rule: ImageRule | None = None, verbose: bool = False) -> Self:
        """Return the same samples and splits, decoded at `size` with `image_rule`, or with the current rule."""
        images = self.images.decode_again(self.reader, size, image_rule or self.images.image_rule, verbose)
        return replace(self, images=images)

    def compute_fingerprint(self) -> str:
        """Return a hash that changes with any image, label, class name or split."""
        digest = hashlib.sha256(repr(self.class_names).encode())
        for split, sample_indices in sorted(self.splits.items()):
            digest.update(split.encode())
            digest.update(self.images.pixel_hashes[sample_indices].tobytes())
            digest.update(self.targets.serialize_labels(sample_indices))
        return digest.hexdigest()[:32]


def decode_manifest(manifest: Manifest, size: Size, image_rule: ImageRule | None, verbose: bool) -> Dataset:
    """Decode every image of `manifest` at `size`.

    Without `image_rule` or a rule in `manifest`, one is fitted to the training images. Unless that is the default rule,
    the images are then decoded a second time.
    """
    image_rule = image_rule or manifest.image_rule
    decoded = manifest.reader.decode(size, image_rule or DEFAULT_IMAGE_RULE, verbose)
    if image_rule is None:
        training_indices = set(manifest.splits.get("train", ()))
        image_rule = fit_image_rule(
            statistics for index, statistics in decoded.pixel_statistics.items() if index in training_indices
        )
        if image_rule != DEFAULT_IMAGE_RULE:
            decoded = manifest.reader.decode(size, image_rule, verbose)
    error_entries = [
        AuditEntry("unreadable", manifest.names[index], reason) for index, reason in decoded.decode_errors.items()
    ]
    is_decoded = decoded.source_hashes != 0
    manifest = manifest.replace_splits(
        {split: indices[is_decoded[indices]] for split, indices in manifest.splits.items()}
    )
    if not manifest.splits:
        first_error = error_entries[0]
        raise NINError(
            f"No file in {manifest.source} is a readable image. The first is {first_error.name}: {first_error.reason}."
        )
    images = ImageStore(decoded.pixels, decoded.channel_count, image_rule, decoded.pixel_hashes, decoded.source_hashes)
    manifest_fields = {field.name: getattr(manifest, field.name) for field in fields(Manifest)}
    return Dataset(**{**manifest_fields, "audit": error_entries + manifest.audit}, images=images)
