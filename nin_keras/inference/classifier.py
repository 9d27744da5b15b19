"""One interface to a trained model, whichever runtime runs it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np

from nin_keras.errors import NINError
from nin_keras.images.image_rule import ImageRule
from nin_keras.inference.inputs import InputReader
from nin_keras.runs.records import ModelMetadata
from nin_keras.tasks import get_task
from nin_keras.tasks.base import Task
from nin_keras.utils.arrays import count_images_within

# Takes a batch and the names of some outputs, and returns those outputs.
Runner = Callable[[Any, Sequence[str]], list[np.ndarray]]
MAX_BATCH_SIZE, MAX_BATCH_PIXELS = 64, 2**17  # so that a batch's feature maps stay in the processor's cache
# TensorFlow repacks every kernel on each call, so it needs larger batches.
TENSORFLOW_BATCH_PIXELS = 2**20
MISSING_OUTPUT_REASONS = {
    "class_maps": "This model has a dense head, which mixes all positions, so it has no class maps. "
    "Train with `--head gap`.",
    "unfamiliarity": "This model has no unfamiliarity score, since it is from an earlier version or was last trained "
    "by your own `fit`. `nin_keras.calibrate` adds it.",
    "embedding": "This file is from an earlier version, and has no embedding. Export it again.",
}


class RankedClass(TypedDict):
    label: str
    score: float


@dataclass(frozen=True)
class Classifier:
    """What `load` returns.

    Each method takes one image or many: paths, file contents as bytes, Pillow images, or arrays in 0-255 with the
    channels last, in RGB order. A uint16 array is scaled as a 16-bit file is. An image of any size is resized by the
    model's image rule. The result always has one row per image.

    Args:
        facts: The model's metadata, as in `nin_keras.json`.
        run: Runs uint8 batches of the model's input shape.
        lacking: The error message for each output that the model has and this file omits.
        run_encoded: Runs a list of JPEG or PNG file contents, if the model decodes them itself.
        batch_pixels: The maximum number of pixels in a batch of more than one image.

    >>> model = load("runs/photos")
    >>> model.labels("new.jpg"), model.predict(x).shape, model.input_shape
    (['red'], (48, 3), (16, 16, 3))
    """

    facts: ModelMetadata
    run: Runner
    lacking: Mapping[str, str] = field(default_factory=dict)
    run_encoded: Runner | None = None
    batch_pixels: int = MAX_BATCH_PIXELS

    @property
    def task(self) -> Task:
        """The model's task, with its decision thresholds."""
        return get_task(self.facts["task"], self.facts["thresholds"])

    @property
    def class_names(self) -> list[str]:
        """The name of each output."""
        return self.facts["class_names"]

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """The height, width and number of channels that images are converted to."""
        height, width, channel_count = self.facts["input_shape"]
        return height, width, channel_count

    @property
    def named(self) -> bool:
        """False if the model was built without class names, so that `class_names` are only output indices."""
        return self.facts["named"]

    @property
    def image_rule(self) -> ImageRule:
        """How images are decoded and resized for this model."""
        return ImageRule(**self.facts["reading"])

    @property
    def has_class_maps(self) -> bool:
        """Whether `class_maps` is available."""
        return self.get_unavailable_reason("class_maps") is None

    @property
    def batch_size(self) -> int:
        """The number of images that the runtime gets at a time."""
        return min(MAX_BATCH_SIZE, count_images_within(self.batch_pixels, self.input_shape[:2]))

    def get_unavailable_reason(self, output: str) -> str | None:
        """Return why the model cannot give `output`, or None if it can."""
        if output in self.facts["outputs"]:
            return self.lacking.get(output)
        return MISSING_OUTPUT_REASONS.get(
            output, f"The model has no output {output!r}. It has {self.facts['outputs']}."
        )

    def predict(self, images: Any) -> np.ndarray:
        """Return probabilities of shape `(images, classes)`, in the order of `class_names`."""
        return self.outputs(images, self.task.output_name)[0]

    def labels(self, images: Any) -> list[Any]:
        """Return each image's class name or, for a multi-label model, a list of them."""
        return self.task.decode_labels(self.predict(images), self.class_names)

    def top_k(self, images: Any, k: int) -> list[list[RankedClass]]:
        """Return each image's `k` highest-ranked classes, as a `label` and its `score`. The first is the prediction."""
        check_top_k(k)
        return [self.rank_classes(outputs, k) for outputs in self.predict(images)]

    def rank_classes(self, outputs: np.ndarray, k: int) -> list[RankedClass]:
        """Return the result of `top_k` for one row of `predict`."""
        class_indices = np.argsort(-self.task.compute_decision_scores(outputs), kind="stable")[:k]
        return [RankedClass(label=self.class_names[index], score=float(outputs[index])) for index in class_indices]

    def unfamiliarity(self, images: Any) -> np.ndarray:
        """Return each image's out-of-distribution score. Above 1, it is unlike the training images."""
        return self.outputs(images, "unfamiliarity")[0]

    def predict_with_unfamiliarity(self, images: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the results of `predict` and, if the model has it, `unfamiliarity`, from one pass."""
        if self.get_unavailable_reason("unfamiliarity"):
            return self.predict(images), None
        outputs, ood_scores = self.outputs(images, self.task.output_name, "unfamiliarity")
        return outputs, ood_scores

    def embed(self, images: Any) -> np.ndarray:
        """Return the pooled input of the class layer, of shape `(images, features)`, for search or clustering."""
        return self.outputs(images, "embedding")[0]

    def class_maps(self, images: Any) -> np.ndarray:
        """Return maps of shape `(images, rows, columns, classes)`. The mean of each is that class's logit."""
        return self.outputs(images, "class_maps")[0]

    def outputs(self, images: Any, *names: str) -> list[np.ndarray]:
        """Return the outputs called `names`, from one pass."""
        if reason := next(filter(None, map(self.get_unavailable_reason, names)), None):
            raise NINError(reason)
        batches = InputReader(self.input_shape, self.image_rule, self.batch_size).iterate_batches(images)
        batch_outputs = [self.run(batch, names) for batch in batches]
        if not batch_outputs:
            raise NINError("There are no images to classify.")
        return [np.concatenate(arrays) for arrays in zip(*batch_outputs, strict=True)]


def check_top_k(top_k: int | None) -> None:
    if top_k is not None and not (isinstance(top_k, int | np.integer) and top_k >= 1):
        raise NINError(f"`top_k` must be an integer of at least 1. Received top_k={top_k!r}.")
