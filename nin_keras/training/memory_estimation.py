"""Estimating the memory that training a network takes, before any of it is allocated."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import keras

from nin_keras.layers import MLPConv
from nin_keras.models.graph import ModelGraph, Node
from nin_keras.training import devices
from nin_keras.utils.memory import get_free_memory, require_memory

# Peak bytes measured on a CPU, rounded up. A weight has copies, a gradient, optimizer state and a checkpoint.
BYTES_PER_WEIGHT = 48
BYTES_PER_ACTIVATION = {"tensorflow": 16, "jax": 24}
# Address space that either backend reserves for code and threads, which only `ulimit -v` counts.
RESERVED_ADDRESS_SPACE = 2_400_000_000
MIN_BATCH_SIZE = 2  # for batch norm


@dataclass(frozen=True)
class MemoryEstimate:
    weight_count: int
    activations_per_image: int
    image_size: tuple[int, int]

    @classmethod
    def from_builder(cls, build_model: Callable[[], keras.Model]) -> "MemoryEstimate":
        """Build the model without allocating its weights, and count its values."""

        def count_values() -> "MemoryEstimate":
            with keras.StatelessScope(initialize_variables=False):
                model = build_model()
                activation_count = sum(map(_count_activations, ModelGraph(model).nodes))
            return cls(model.count_params(), activation_count, model.input_shape[1:3])

        # In another thread, since Keras would allocate the deferred weights at the end of any later scope of this one.
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(count_values).result()

    def compute_max_batch_size(self, requested_batch_size: int | None) -> int:
        """Return the largest batch that fits in free memory. Raise `NINError` if the requested one does not fit."""
        fixed_bytes = self.weight_count * BYTES_PER_WEIGHT
        image_bytes = self.activations_per_image * BYTES_PER_ACTIVATION[keras.backend.backend()]
        free_bytes, batch_size = get_free_memory(RESERVED_ADDRESS_SPACE), requested_batch_size or MIN_BATCH_SIZE
        if devices.list_accelerators():  # activations are stored there, in half precision and partly fused
            require_memory(
                fixed_bytes / 2, f"A network of {self.weight_count:,} weights", "Use a smaller width.", free_bytes
            )
            free_bytes, fixed_bytes, image_bytes = devices.get_accelerator_memory(), fixed_bytes // 2, image_bytes // 4
        height, width = self.image_size
        job = f"Training {self.weight_count:,} weights on batches of {batch_size} images of {height}×{width}"
        require_memory(
            fixed_bytes + batch_size * image_bytes, job, "Use a smaller image size, width or batch size.", free_bytes
        )
        return int((free_bytes - fixed_bytes) // image_bytes)


def _count_activations(node: Node) -> int:
    if isinstance(node.operation, MLPConv):
        filters = node.operation.filters
        return math.prod(node.output.shape[1:-1]) * (sum(filters) + (filters[0] if node.operation.early_pool else 0))
    return sum(math.prod(tensor.shape[1:]) for tensor in keras.tree.flatten(node.output))
