"""Normalization layers: contrast normalization, ZCA whitening, local response normalization and batch norm."""

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from keras import ops

from nin_keras.errors import NINError
from nin_keras.layers.common import Float32Layer, Shape, get_attribute_config, is_tensorflow_on_cpu, serializable
from nin_keras.utils.arrays import Tensor

MAX_ZCA_FEATURES = 8192  # values per image; the size of the whitening matrix is the square of this
# oneDNN's bfloat16 batch norm is up to five times slower if the channel count is not a multiple of this.
ONEDNN_VECTOR_WIDTH = 16


@serializable
class GlobalContrastNormalization(Float32Layer):
    """Subtracts each image's mean, and scales the image to an L2 norm of `scale`. A constant image becomes zeros.

    Args:
        scale: The L2 norm of each output image. The papers use 55.

    >>> GlobalContrastNormalization(2)(np.array([[[[0], [0]], [[9], [9]]]])).numpy().round(3).ravel().tolist()
    [-1.0, -1.0, 1.0, 1.0]
    """

    def __init__(self, scale: float = 55.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scale = scale

    def call(self, inputs: Tensor) -> Tensor:
        inputs = ops.cast(inputs, "float32")
        centered = inputs - ops.mean(inputs, axis=(1, 2, 3), keepdims=True)
        norm = ops.sqrt(ops.sum(ops.square(centered), axis=(1, 2, 3), keepdims=True))
        # The lower bound on the norm avoids amplifying the rounding error of a constant image.
        return centered * (self.scale / ops.maximum(norm, 0.1))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **get_attribute_config(self, "scale")}


@serializable
class ZCAWhitening(Float32Layer):
    """Decorrelates the pixels of an image. The layer is the identity until `adapt` is called.

    Args:
        epsilon: Added to each eigenvalue of the covariance, to limit the amplification of low-variance directions.

    >>> whiten = ZCAWhitening()
    >>> whiten.adapt(np.random.default_rng(0).normal(0, 50, (999, 4, 4, 1)))
    >>> whiten(keras.Input((4, 4, 1))).shape
    (None, 4, 4, 1)
    """

    def __init__(self, epsilon: float = 0.1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.epsilon = epsilon

    def build(self, input_shape: Shape) -> None:
        if None in input_shape[1:] or np.prod(input_shape[1:]) > MAX_ZCA_FEATURES:
            raise NINError(
                f"ZCA whitening needs images of a fixed size, with at most {MAX_ZCA_FEATURES} values (52×52×3). "
                f"Received shape {tuple(input_shape[1:])}. Use a smaller `image_size` or another `whitening`."
            )
        feature_count = int(np.prod(input_shape[1:]))
        self.mean = self.add_weight(shape=(feature_count,), initializer="zeros", trainable=False, name="mean")
        self.matrix = self.add_weight(
            shape=(feature_count, feature_count), initializer="identity", trainable=False, name="matrix"
        )

    def adapt(self, images: np.ndarray | Iterable[Tensor]) -> None:
        """Fit the mean and the whitening matrix.

        Args:
            images: The training images, as one array or as an iterable of batches.
        """
        sample_count, feature_sums, product_sums = 0, np.zeros(1), np.zeros(1)
        batches = [images] if hasattr(images, "shape") else images
        for batch in batches:
            if not self.built:
                self.build(tuple(batch.shape))
            flattened = ops.convert_to_numpy(batch).reshape(-1, self.mean.shape[0]).astype("float64")
            sample_count += len(flattened)
            feature_sums = feature_sums + flattened.sum(axis=0)
            product_sums = product_sums + flattened.T @ flattened
        mean = feature_sums / sample_count
        eigenvalues, eigenvectors = np.linalg.eigh(product_sums / sample_count - np.outer(mean, mean))
        stddevs = np.sqrt(np.maximum(eigenvalues, 0) + self.epsilon)
        self.mean.assign(mean)
        self.matrix.assign((eigenvectors / stddevs) @ eigenvectors.T)

    def call(self, inputs: Tensor) -> Tensor:
        flattened = ops.reshape(ops.cast(inputs, "float32"), (-1, self.mean.shape[0]))
        whitened = ops.matmul(flattened - self.mean, self.matrix)
        return ops.reshape(whitened, (-1, *inputs.shape[1:]))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **get_attribute_config(self, "epsilon")}


@serializable
class LocalContrastNormalization(Float32Layer):
    """Subtracts the Gaussian-weighted local mean of each channel, and divides by the local standard deviation.

    The divisor is at least the channel's mean standard deviation, and at least `threshold`. The border is padded with
    zeros.

    Args:
        kernel_size: The height and width of the Gaussian window.
        sigma: The standard deviation of the Gaussian, in pixels.
        threshold: The minimum divisor.

    >>> LocalContrastNormalization()(keras.Input((32, 32, 3))).shape
    (None, 32, 32, 3)
    """

    def __init__(self, kernel_size: int = 7, sigma: float = 2.0, threshold: float = 1e-4, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kernel_size = kernel_size
        self.sigma = sigma
        self.threshold = threshold

    def call(self, inputs: Tensor) -> Tensor:
        offsets = np.arange(self.kernel_size) - (self.kernel_size - 1) / 2
        gaussian = np.exp(-0.5 * (offsets / self.sigma) ** 2)
        window = np.outer(gaussian, gaussian) / gaussian.sum() ** 2
        kernel = (window[:, :, None, None] * np.eye(inputs.shape[-1])).astype("float32")
        inputs = ops.cast(inputs, "float32")
        centered = inputs - ops.conv(inputs, kernel, padding="same")
        local_variance = ops.conv(ops.square(centered), kernel, padding="same")
        local_stddev = ops.sqrt(ops.maximum(local_variance, 0.0))
        min_divisor = ops.maximum(ops.mean(local_stddev, axis=(1, 2), keepdims=True), self.threshold)
        return centered / ops.maximum(local_stddev, min_divisor)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **get_attribute_config(self, "kernel_size", "sigma", "threshold")}


@serializable
class LocalResponseNormalization(Float32Layer):
    """Divides by `(k + alpha * S) ** beta` as AlexNet does, where `S` sums the squares of `n` adjacent channels.

    As in the paper and `tf.nn.lrn`, and unlike Caffe, PyTorch and ONNX, `alpha` is not divided by `n`.

    Args:
        n: The number of channels in the sum.
        k: The offset.
        alpha: The weight of the sum.
        beta: The exponent.

    >>> LocalResponseNormalization()(keras.Input((8, 8, 96))).shape
    (None, 8, 8, 96)
    """

    def __init__(self, n: int = 5, k: float = 2.0, alpha: float = 1e-4, beta: float = 0.75, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.n = n
        self.k = k
        self.alpha = alpha
        self.beta = beta

    def call(self, inputs: Tensor) -> Tensor:
        channel_indices = np.arange(inputs.shape[-1])
        neighbor_mask = (np.abs(channel_indices[:, None] - channel_indices) <= self.n // 2).astype("float32")
        square_sums = ops.conv(ops.square(inputs), neighbor_mask[None, None])
        return inputs * ops.exp(-self.beta * ops.log(self.k + self.alpha * square_sums))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **get_attribute_config(self, "n", "k", "alpha", "beta")}


class MapNormalization(keras.layers.BatchNormalization):
    """Batch norm for channels-last feature maps. On TensorFlow it is fused, or synchronized across replicas.

    JAX needs neither, since XLA fuses the arithmetic and computes the statistics over the global batch.
    """

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        if keras.backend.backend() != "tensorflow":
            return super().call(inputs, training=training)
        import tensorflow as tf

        is_training = bool(training and self.trainable)
        self.synchronized = tf.distribute.get_strategy().num_replicas_in_sync > 1
        if (is_training and self.synchronized) or self.variable_dtype != "float32":
            return super().call(inputs, training=training)
        is_faster_in_float32 = inputs.shape[-1] % ONEDNN_VECTOR_WIDTH and is_tensorflow_on_cpu()
        values = ops.cast(inputs, "float32") if is_faster_in_float32 else inputs
        if is_training and inputs.dtype == "float32" and is_tensorflow_on_cpu():
            # oneDNN makes several passes over each image. If every pixel is an image, they stay in the cache.
            values = tf.reshape(values, (-1, 1, 1, inputs.shape[-1]))
        outputs, mean, variance = tf.compat.v1.nn.fused_batch_norm(
            values,
            ops.convert_to_tensor(self.gamma) if self.scale else tf.ones_like(self.beta),
            ops.convert_to_tensor(self.beta),
            mean=None if is_training else ops.convert_to_tensor(self.moving_mean),
            variance=None if is_training else ops.convert_to_tensor(self.moving_variance),
            epsilon=self.epsilon,
            is_training=is_training,
        )
        if is_training:
            outputs = ops.reshape(outputs, ops.shape(inputs))
            # The fused op returns the unbiased variance, and Keras keeps the biased one.
            value_count = ops.cast(tf.reduce_prod(tf.shape(inputs)[:-1]), "float32")
            biased_variance = variance * (1 - 1 / value_count)
            for moving_average, batch_value in ((self.moving_mean, mean), (self.moving_variance, biased_variance)):
                moving_average.assign(moving_average * self.momentum + batch_value * (1 - self.momentum))
        return ops.cast(outputs, inputs.dtype)
