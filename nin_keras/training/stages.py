"""The trainable layers of a stage: one block under an auxiliary head, or the top of a backbone.

A stage only selects layers. `FitPhase.run` in `phases.py` trains it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import keras

from nin_keras.config.settings import OPTIONS
from nin_keras.errors import NINError, check_choice
from nin_keras.layers import GlobalAveragePooling, MLPConv
from nin_keras.models.graph import Operation, identity, iterate_sublayers
from nin_keras.models.structure import DROPOUTS, ModelStructure
from nin_keras.models.supervision import build_auxiliary_head
from nin_keras.utils.arrays import Tensor

DEFAULT_HEAD_GRID = 4


@dataclass(frozen=True)
class Stage:
    """A pre-training stage, which trains some layers of one block under an auxiliary head.

    Args:
        name: The stage's key in the history.
        block: The block to train.
        unit_indices: The entries of `block.units` to train.
        head_grid: The height and width to which the auxiliary head pools each feature map.
    """

    name: str
    block: MLPConv
    unit_indices: range
    head_grid: int

    @contextmanager
    def build_phase_model(self, model: keras.Model) -> Iterator[keras.Model]:
        """Yield `model` truncated after this stage's layers, with a head that returns logits. The rest is frozen.

        Keras ignores a change of `trainable` inside `fit`, so each stage needs a separate model and call of `fit`.
        """
        structure = ModelStructure(model)
        trainable_layers = [
            layer for index in self.unit_indices for layer in self.block.units[index] if layer.trainable
        ]
        with freeze_all_except(model, trainable_layers):
            yield self._build_truncated_model(structure)

    def _build_truncated_model(self, structure: ModelStructure) -> keras.Model:
        def replace_operation(operation: Operation) -> Callable[..., Tensor]:
            """Truncate the block after this stage's last unit, and remove dropout."""
            if operation is self.block:
                return lambda inputs, **_: self.block.apply_units(range(self.unit_indices.stop), inputs)
            return identity if isinstance(operation, DROPOUTS) else operation

        inputs = keras.Input(structure.input.shape[1:])
        block_output = next(node.output for node in structure.nodes if node.operation is self.block)
        feature_maps = structure.apply(inputs, replace_operation, end=block_output)
        if self.block.class_layer and self.unit_indices.stop == len(self.block.units):
            # These are the class maps. Under a trainable head, they would no longer correspond to the classes.
            logits = GlobalAveragePooling(name="temporary_head")(feature_maps)
        else:
            class_count = structure.output.shape[-1]
            logits = build_auxiliary_head(feature_maps, class_count, self.head_grid, "temporary_head")
        return keras.Model(inputs, logits, name="stage")


@dataclass(frozen=True)
class BackboneFineTuning:
    """The stage that trains the head and the top of the backbone.

    Args:
        trainable_fraction: The fraction of the backbone's multiply-adds whose layers are trained.
        unfreeze: Whether to train those layers even if they are frozen.
    """

    trainable_fraction: float
    unfreeze: bool

    @contextmanager
    def build_phase_model(self, model: keras.Model) -> Iterator[keras.Model]:
        """Yield `model` up to its logits, with all other layers frozen. Batch norm keeps its moving statistics."""
        structure = ModelStructure(model)
        class_layers = [node.operation for node in structure.class_layers]
        top_layers = structure.select_top_backbone_layers(self.trainable_fraction)
        trainable_layers = class_layers + [layer for layer in top_layers if self.unfreeze or layer.trainable]
        with freeze_all_except(model, trainable_layers):
            yield structure.build_model(end=structure.logits)


@contextmanager
def freeze_all_except(model: keras.Model, trainable_layers: list[keras.layers.Layer]) -> Iterator[None]:
    """Make only `trainable_layers` trainable in `model`, and restore every `trainable` flag on exit."""
    original_flags = [
        (layer_or_weight, layer_or_weight.trainable) for layer_or_weight in (*iterate_sublayers(model), *model.weights)
    ]
    try:
        model.trainable = False
        for layer in trainable_layers:
            layer.trainable = True
        yield
    finally:
        for layer_or_weight, was_trainable in original_flags:
            layer_or_weight.trainable = was_trainable


def list_stages(structure: ModelStructure, mode: str, head_grid: int | None = None) -> list[Stage]:
    """Return a stage per block, or per convolution if `mode` is `"layer"`. Stages that the user froze are skipped."""
    check_choice("pre-training mode", mode, OPTIONS["pretraining"].choices)
    if not structure.blocks:
        raise NINError(f"The model {structure.name!r} has no MLPConv block to pre-train. Build it with `build_mpnin`.")
    head_grid = head_grid or DEFAULT_HEAD_GRID
    stages = []
    for block in structure.blocks:
        unit_indices = range(len(block.units))
        if mode == "mlpconv":
            stages.append(Stage(block.name, block, unit_indices, head_grid))
        else:
            for index in unit_indices:
                stages.append(Stage(f"{block.name}.{index + 1}", block, range(index, index + 1), head_grid))
    return [stage for stage in stages if any(stage.block.convs[index].trainable for index in stage.unit_indices)]


def is_trained(structure: ModelStructure, has_backbone: bool) -> bool:
    """Return whether the model has taken a training step.

    This tests weights that are initialized to zero and change in the first step, so it works however the weights were
    copied or loaded. Those are the biases: of the class layers on a backbone, and otherwise of the blocks, or of
    all layers if there is no block. A model without biases counts as trained.
    """
    weights = [weight for block in structure.blocks for weight in block.weights]
    if has_backbone:
        weights = structure.get_class_weights()
    weights = weights or [weight for node in structure.body_and_head for weight in node.weights]
    biases = [keras.ops.convert_to_numpy(weight) for weight in weights if weight.name in ("bias", "beta")]
    return not biases or any(bias.any() for bias in biases)
