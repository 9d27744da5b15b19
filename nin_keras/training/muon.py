"""The Muon optimizer, for convolution kernels."""

import itertools
from collections.abc import Sequence
from typing import Any, Self

import keras
from keras import ops

from nin_keras.layers.common import get_attribute_config, serializable
from nin_keras.layers.mlpconv import CLASS_LAYER
from nin_keras.utils.arrays import Tensor

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
# The `id` of each of the class layer's weights, and of each kernel whose output goes to batch norm.
ParameterGroups = tuple[frozenset[int], frozenset[int]]


def _compute_norm(tensor: Tensor) -> Tensor:
    return ops.sqrt(ops.sum(ops.square(tensor)))


def orthogonalize_matrix(matrix: Tensor, iteration_count: int = 3) -> Tensor:
    """Return `matrix` with its singular values moved toward 1 by Newton-Schulz iteration.

    Each iteration maps a singular value `s` to `a * s + b * s**3 + c * s**5`, which multiplies `matrix` by a polynomial
    of its Gram matrix. The iterations run on that smaller matrix, and their product is applied once.
    """
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    is_tall = matrix.shape[0] > matrix.shape[1]  # selects the smaller of the two Gram matrices
    matrix = matrix / (_compute_norm(matrix) + 1e-12)
    transposed = ops.transpose(matrix)
    gram = transposed @ matrix if is_tall else matrix @ transposed
    linear_term = a * ops.eye(gram.shape[0], dtype=gram.dtype)
    product = polynomial = linear_term + b * gram + c * (gram @ gram)
    for _ in range(iteration_count - 1):
        gram = polynomial @ gram @ polynomial
        polynomial = linear_term + b * gram + c * (gram @ gram)
        product = product @ polynomial
    return matrix @ product if is_tall else product @ matrix


def _infer_parameter_groups(variables: Sequence[keras.Variable]) -> ParameterGroups:
    """Return the groups that the order and names of `variables` imply.

    This is for a user's call of `compile`, where Keras gives the optimizer the variables but not the model.
    """
    kernels = [variable for variable in variables if len(variable.shape) > 1]
    class_kernels = [kernel for kernel in kernels if kernel is kernels[-1] or CLASS_LAYER in kernel.path]
    normalized_kernels = [
        variable for variable, next_variable in itertools.pairwise(variables) if next_variable.name in ("gamma", "beta")
    ]
    return frozenset(map(id, class_kernels)), frozenset(map(id, normalized_kernels))


@serializable
class ConvMuon(keras.optimizers.Optimizer):
    """Update hidden convolution kernels with Muon (orthogonalized Nesterov momentum), and other weights with Adam.

    A kernel that is followed by batch norm keeps its norm, which replaces weight decay, and its step size is relative
    to that norm. Training can therefore continue safely from weights of any scale. Under `tf.distribute`, Keras sums
    the gradients of the replicas before this optimizer receives them.

    Args:
        learning_rate: Muon's learning rate, or a schedule. About 0.1, decaying to zero, suits networks with batch
            norm, and 0.04 suits those without.
        momentum: Muon's momentum.
        adam_ratio: Adam's learning rate, as a multiple of `learning_rate`.
        beta_1: Adam's decay rate for the moving average of the gradient.
        beta_2: Adam's decay rate for the moving average of the squared gradient.
        **kwargs: The arguments of `keras.optimizers.Optimizer`, such as `clipnorm`.

    >>> model = build_mpnin((32, 32, 3), 10, "tiny")
    >>> model.compile(ConvMuon(0.05), "sparse_categorical_crossentropy")
    """

    def __init__(
        self,
        learning_rate: Any = 0.02,
        momentum: float = 0.7,
        adam_ratio: float = 0.2,
        beta_1: float = 0.9,
        beta_2: float = 0.99,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.momentum = momentum
        self.adam_ratio = adam_ratio
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self._parameter_groups: ParameterGroups | None = None

    def set_parameter_groups(
        self, class_weights: Sequence[keras.Variable], normalized_kernels: Sequence[keras.Variable]
    ) -> Self:
        """Set the groups that `build` would otherwise infer from the order of the variables, and return `self`.

        Args:
            class_weights: The weights of the class layer, which Adam updates.
            normalized_kernels: The kernels that keep their norm, such as those that are followed by batch norm.
        """
        self._parameter_groups = frozenset(map(id, class_weights)), frozenset(map(id, normalized_kernels))
        return self

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        class_weight_ids, normalized_kernel_ids = self._parameter_groups or _infer_parameter_groups(variables)
        self._muon_indices = frozenset(
            index
            for index, variable in enumerate(variables)
            if id(variable) not in class_weight_ids and len(variable.shape) == 4
        )
        self._normalized_indices = frozenset(
            index for index in self._muon_indices if id(variables[index]) in normalized_kernel_ids
        )
        self._first_moments = [self.add_variable_from_reference(variable, "mean") for variable in variables]
        self._second_moments = {
            str(index): self.add_variable_from_reference(variable, "square")
            for index, variable in enumerate(variables)
            if index not in self._muon_indices
        }

    def update_step(self, gradient: Tensor, variable: keras.Variable, learning_rate: Tensor) -> None:
        index = self._get_variable_index(variable)
        apply_update = self._apply_muon_update if index in self._muon_indices else self._apply_adam_update
        apply_update(index, ops.cast(gradient, variable.dtype), variable, ops.cast(learning_rate, variable.dtype))

    def _apply_muon_update(self, index: int, gradient: Tensor, kernel: keras.Variable, learning_rate: Tensor) -> None:
        velocity = self.momentum * self._first_moments[index] + gradient
        self.assign(self._first_moments[index], velocity)
        filter_count = kernel.shape[-1]
        nesterov_matrix = ops.reshape(gradient + self.momentum * velocity, (-1, filter_count))
        update = ops.reshape(orthogonalize_matrix(nesterov_matrix), kernel.shape)
        if index in self._normalized_indices:
            kernel_norm = _compute_norm(kernel)
            step_size = learning_rate * kernel_norm / filter_count**0.5
            updated_kernel = kernel - step_size * update
            self.assign(kernel, updated_kernel * (kernel_norm / (_compute_norm(updated_kernel) + 1e-12)))
        else:
            self.assign_sub(kernel, learning_rate * update)

    def _apply_adam_update(self, index: int, gradient: Tensor, variable: keras.Variable, learning_rate: Tensor) -> None:
        first_moment = self.beta_1 * self._first_moments[index] + (1 - self.beta_1) * gradient
        second_moment = self.beta_2 * self._second_moments[str(index)] + (1 - self.beta_2) * ops.square(gradient)
        self.assign(self._first_moments[index], first_moment)
        self.assign(self._second_moments[str(index)], second_moment)
        step_count = ops.cast(self.iterations + 1, variable.dtype)
        bias_correction = ops.sqrt(1 - ops.power(self.beta_2, step_count)) / (1 - ops.power(self.beta_1, step_count))
        step_size = learning_rate * self.adam_ratio * bias_correction
        self.assign_sub(variable, step_size * first_moment / (ops.sqrt(second_moment) + 1e-8))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **get_attribute_config(self, "momentum", "adam_ratio", "beta_1", "beta_2")}
