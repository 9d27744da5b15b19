"""Per-image augmentation that runs on the device and compiles under XLA."""

from typing import Any

import keras
from keras import ops

from nin_keras.layers.common import Float32Layer, get_attribute_config, serializable
from nin_keras.utils.arrays import Tensor


def _gather_per_image(images: Tensor, indices: Tensor) -> Tensor:
    """Return `images[i, indices[i]]` for each image `i`.

    No index crosses the batch axis, so the devices of a data-parallel run exchange no data.
    """
    if keras.backend.backend() == "tensorflow":  # its `take_along_axis` would compute an index for every element
        import tensorflow as tf

        return tf.gather(images, indices, batch_dims=1)
    trailing_axes = tuple(range(2, len(images.shape)))
    return ops.take_along_axis(images, ops.expand_dims(indices, trailing_axes), axis=1)


@serializable
class Augmentation(Float32Layer):
    """Applies random transformations to each image of a training batch. It does nothing at inference.

    Called with `return_transform=True`, it also returns an affine matrix of shape `(2, 3)` for each image. The matrix
    maps a point `(x, y, 1)` of the input to its `(x, y)` in the output, both as fractions of the width and height.

    Args:
        shift: The maximum translation, as a fraction of the height and width. The border is padded by reflection.
        flip: Whether to flip each image horizontally with probability 0.5.
        cutout: The size of a random patch that is filled with the image's mean, as a fraction of the height and width.
        color: The color jitter. Brightness and contrast change by up to this fraction, and saturation by twice as much.
        seed: The random seed.
        crop: The maximum fraction of the height and width that a random resized crop removes.
        shrink: The fraction by which the height and width of a training image are reduced, to make a step faster.
            The network must accept any image size.

    >>> Augmentation(shift=1 / 8, flip=True)(keras.Input((32, 32, 3)), training=True).shape
    (None, 32, 32, 3)
    """

    def __init__(
        self,
        shift: float = 0.0,
        flip: bool = False,
        cutout: float = 0.0,
        color: float = 0.0,
        seed: int | None = None,
        crop: float = 0.0,
        shrink: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.shift = shift
        self.flip = flip
        self.cutout = cutout
        self.color = color
        self.seed = seed
        self.crop = crop
        self.shrink = shrink
        self.seed_generator = keras.random.SeedGenerator(seed)

    def call(self, inputs: Tensor, training: bool | None = None, return_transform: bool = False) -> Any:
        images = ops.cast(inputs, "float32")
        batch_size = ops.shape(images)[0]
        # Each axis is transformed separately: `output = scale * input + offset`, with y first.
        scales, offsets = ops.ones((2, batch_size, 1), "float32"), ops.zeros((2, batch_size, 1), "float32")
        if training:
            # Per image: two values for the translation, one for the flip, three for the color and two for the cutout.
            uniforms = keras.random.uniform((8, batch_size, 1), dtype="float32", seed=self.seed_generator)
            if self.crop or self.shrink:
                crop_uniforms = keras.random.uniform((4, batch_size, 1), dtype="float32", seed=self.seed_generator)
                crop_sizes = 1 - self.crop * crop_uniforms[:2]
                crop_starts = crop_uniforms[2:] * (1 - crop_sizes)
                images = self._apply_resized_crop(images, crop_starts, crop_sizes)
                scales, offsets = 1 / crop_sizes, -crop_starts / crop_sizes
            if self.shift or self.flip:
                images, signs, translations = self._apply_translation_and_flip(images, uniforms[:2], uniforms[2])
                scales, offsets = signs * scales, signs * offsets + translations
            if self.color:
                images = self._apply_color_jitter(images, 2 * uniforms[3:6, :, :, None, None] - 1)
            if self.cutout:
                images = self._apply_cutout(images, uniforms[6], uniforms[7])
        if not return_transform:
            return images
        zeros = ops.zeros_like(scales[0])
        x_row = [scales[1], zeros, offsets[1]]
        y_row = [zeros, scales[0], offsets[0]]
        matrices = ops.concatenate([*x_row, *y_row], axis=1)
        return images, ops.reshape(matrices, (-1, 2, 3))

    def compute_output_spec(self, inputs: Tensor, training: bool | None = None, return_transform: bool = False) -> Any:
        images = keras.KerasTensor(inputs.shape, "float32")
        return (images, keras.KerasTensor((inputs.shape[0], 2, 3), "float32")) if return_transform else images

    def _apply_resized_crop(self, images: Tensor, starts: Tensor, sizes: Tensor) -> Tensor:
        """Resample a window of each image bilinearly, along y and then x. `starts` and `sizes` are fractions."""
        for axis in (0, 1):
            input_size = images.shape[1]
            output_size = round(input_size * (1 - self.shrink))
            centers = (ops.arange(output_size, dtype="float32") + 0.5) / output_size
            coordinates = ops.clip((starts[axis] + centers * sizes[axis]) * input_size - 0.5, 0, input_size - 1)
            lower_indices = ops.minimum(ops.floor(coordinates), input_size - 2)
            lower_rows = _gather_per_image(images, ops.cast(lower_indices, "int32"))
            upper_rows = _gather_per_image(images, ops.cast(lower_indices, "int32") + 1)
            interpolated = lower_rows + (upper_rows - lower_rows) * (coordinates - lower_indices)[..., None, None]
            images = ops.transpose(interpolated, (0, 2, 1, 3))
        return images

    def _apply_translation_and_flip(
        self, images: Tensor, shift_uniforms: Tensor, flip_uniforms: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Translate and flip `images` with one gather, from random values that are uniform in [0, 1).

        Returns:
            The new images, the scale of each axis, which is -1 for a flip, and the offset of each axis.
        """
        batch_size, height, width, channel_count = ops.shape(images)

        def compute_source_indices(size: Any, uniforms: Tensor) -> tuple[Tensor, Tensor]:
            radius = ops.round(self.shift * ops.cast(size, "float32"))
            shifts = ops.floor(uniforms * (2 * radius + 1)) - radius
            indices = ops.arange(size, dtype="int32") + ops.cast(shifts, "int32")
            reflected_indices = size - 1 - ops.abs(size - 1 - ops.abs(indices))
            offsets = -shifts / ops.cast(size, "float32")
            return reflected_indices, offsets

        rows, y_offsets = compute_source_indices(height, shift_uniforms[0])
        columns, x_offsets = compute_source_indices(width, shift_uniforms[1])
        x_signs = ops.ones_like(x_offsets)
        if self.flip:
            is_flipped = flip_uniforms < 0.5
            columns = ops.where(is_flipped, width - 1 - columns, columns)
            x_signs = ops.where(is_flipped, -1.0, x_signs)
            x_offsets = ops.where(is_flipped, 1 + x_offsets, x_offsets)
        pixel_indices = ops.reshape(rows[:, :, None] * width + columns[:, None, :], (batch_size, -1))
        pixels = _gather_per_image(ops.reshape(images, (batch_size, height * width, channel_count)), pixel_indices)
        images = ops.reshape(pixels, (batch_size, height, width, channel_count))
        return images, ops.stack([ops.ones_like(x_signs), x_signs]), ops.stack([y_offsets, x_offsets])

    def _apply_color_jitter(self, images: Tensor, jitter: Tensor) -> Tensor:
        """Change the brightness, contrast and saturation of `images` by `jitter`, which is uniform in [-1, 1).

        All three changes are linear, so one matrix and one offset per image apply them together.
        """
        batch_size, height, width, channel_count = ops.shape(images)
        brightness = 1 + self.color * jitter[0, :, 0]
        contrast = 1 + self.color * jitter[1, :, 0]
        saturation = 1 + self.color * 2 * jitter[2, :, 0]
        pixels = ops.reshape(images, (batch_size, -1, channel_count))
        saturation_matrix = saturation * ops.eye(channel_count, dtype="float32") + (1 - saturation) / channel_count
        offset = brightness * (1 - contrast) * ops.mean(pixels, axis=(1, 2), keepdims=True)
        pixels = ops.matmul(pixels, brightness * contrast * saturation_matrix) + offset
        return ops.reshape(pixels, (batch_size, height, width, channel_count))

    def _apply_cutout(self, images: Tensor, center_y: Tensor, center_x: Tensor) -> Tensor:
        """Fill a patch of each image with the image's mean. `center_y` and `center_x` are fractions of its size."""

        def compute_axis_mask(size: Any, center: Tensor) -> Tensor:
            coordinates = (ops.arange(size, dtype="float32") + 0.5) / ops.cast(size, "float32")
            return ops.abs(coordinates - center) < self.cutout / 2

        _, height, width, _ = ops.shape(images)
        row_mask = compute_axis_mask(height, center_y)[:, :, None, None]
        column_mask = compute_axis_mask(width, center_x)[:, None, :, None]
        patch_mask = ops.logical_and(row_mask, column_mask)
        return ops.where(patch_mask, ops.mean(images, axis=(1, 2, 3), keepdims=True), images)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            **get_attribute_config(self, "shift", "flip", "cutout", "color", "seed", "crop", "shrink"),
        }
