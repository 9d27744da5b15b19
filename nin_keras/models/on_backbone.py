"""A NIN whose lower blocks are a pretrained backbone."""

import importlib
from typing import Any

import keras

from nin_keras.backbones.weights import load_backbone_weights
from nin_keras.config.backbones import CUSTOM_BACKBONE, identify_backbone
from nin_keras.errors import NINError
from nin_keras.layers import MLPConv, SumOfMaps
from nin_keras.models.builder import Layers, ModelBuilder, create_standardization
from nin_keras.models.graph import ModelGraph
from nin_keras.utils.arrays import Tensor
from nin_keras.utils.files import PathLike

IMAGENET_MEAN, IMAGENET_STDDEV = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
MIN_IMAGE_SIZE = 32


def create_backbone_preprocessing(backbone: PathLike | keras.Model) -> Layers:
    """Return the layers before `backbone`. A custom one takes pixels in 0-255, as most of `keras.applications` do."""
    return [] if isinstance(backbone, keras.Model) else [create_standardization(IMAGENET_MEAN, IMAGENET_STDDEV)]


def needs_rgb_input(backbone: PathLike | keras.Model) -> bool:
    return not isinstance(backbone, keras.Model) or backbone.inputs[0].shape[-1] == 3


def build_on_backbone(
    builder: ModelBuilder, backbone: PathLike | keras.Model, include_top: bool, kernel_regularizer: Any
) -> keras.Model:
    """Return a model with a head of class layers on `backbone`:

    image -> backbone -> a class layer on each of its outputs -> their sum, a map per class -> the task's head
    """
    if isinstance(backbone, keras.Model):
        name, feature_maps = CUSTOM_BACKBONE, _apply_custom_backbone(builder, backbone)
    else:
        name, feature_maps = identify_backbone(str(backbone)).name, _apply_pretrained_backbone(builder, str(backbone))
    options = {"class_layer": True, "kernel_initializer": "zeros", "kernel_regularizer": kernel_regularizer}
    class_maps = [
        MLPConv((builder.output_count,), 1, name=f"head_{number}", **options)(maps)
        for number, maps in enumerate(feature_maps, start=1)
    ]
    summed_maps = SumOfMaps(name="class_maps")(class_maps) if len(class_maps) > 1 else class_maps[0]
    return builder.build_model(builder.task.build_head(summed_maps), include_top, backbone=name)


def _apply_pretrained_backbone(builder: ModelBuilder, name_or_directory: str) -> list[Tensor]:
    name, (height, width) = identify_backbone(name_or_directory).name, builder.image_size
    if min(height, width) < MIN_IMAGE_SIZE:
        raise NINError(f"Images of {height}×{width} are too small for {name}. Use {MIN_IMAGE_SIZE} or more.")
    module = importlib.import_module(f"nin_keras.backbones.{name}")
    feature_maps = module.build_feature_maps(builder.pixels, load_backbone_weights(name_or_directory))
    # Frozen, since an optimizer at its default rate would destroy the weights. Fine-tuning unfreezes the top layers.
    for layer in keras.Model(builder.inputs, feature_maps).layers:
        layer.trainable = False
    return feature_maps


def _apply_custom_backbone(builder: ModelBuilder, backbone: keras.Model) -> list[Tensor]:
    feature_maps = keras.tree.flatten(ModelGraph(backbone).apply(builder.pixels))
    if any(len(maps.shape) != 4 for maps in feature_maps):
        raise NINError(
            f"A backbone must return maps of shape (batch, height, width, channels). {backbone.name} returns "
            f"{[maps.shape for maps in feature_maps]}. For `keras.applications`, pass include_top=False and no pooling."
        )
    return feature_maps
