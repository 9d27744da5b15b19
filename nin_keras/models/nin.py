"""Network in Network (Lin, Chen and Yan, arXiv 1312.4400), as in the paper's Figure 2:

    image -> mlpconv -> pool -> mlpconv -> pool -> mlpconv -> a map per class -> global average pooling -> softmax

An mlpconv block (`MLPConv`) is a k×k convolution followed by 1×1 convolutions. `config.presets` has the block tables.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
from keras.layers import AveragePooling2D, Dense, Dropout, Flatten, MaxPooling2D

from nin_keras.config import presets
from nin_keras.config.backbones import NO_BACKBONE
from nin_keras.config.networks import MLPCONV_OPTIONS
from nin_keras.config.presets import get_preset
from nin_keras.config.signatures import check_keywords, expand_forwarded_signature
from nin_keras.errors import NINError, check_choice
from nin_keras.images.image_rule import ImageRule
from nin_keras.layers import DropConnect, MLPConv
from nin_keras.layers.common import Shape
from nin_keras.layers.mlpconv import CLASS_LAYER
from nin_keras.models.builder import Layers, ModelBuilder, validate_activation
from nin_keras.models.edge_filters import apply_edge_filters
from nin_keras.models.on_backbone import build_on_backbone, create_backbone_preprocessing, needs_rgb_input
from nin_keras.models.structure import ModelStructure
from nin_keras.models.transfer import load_network
from nin_keras.utils.files import PathLike

POOLING_LAYERS = {"max": MaxPooling2D, "average": AveragePooling2D}
MPNIN_DEFAULTS: dict[str, Any] = {"batch_norm": True, "name": "mpnin"}
# Before a dense head the last feature maps are hidden ones. With only two or three, every ReLU could become inactive.
MIN_FILTERS_BEFORE_DENSE_HEAD = 16


def build_nin(
    input_shape: Shape = (32, 32, 3),
    num_classes: int = 10,
    preset: str | None = None,
    *,
    backbone: str | PathLike | keras.Model | None = None,
    batch_norm: bool = False,
    dropout: float | None = None,
    width: float = 1.0,
    depth: int = 1,
    kernel_size: int | None = None,
    blocks: Sequence[Any] | None = None,
    activation: str = "relu",
    pool: str | None = None,
    pool_size: int = 3,
    head: str = "gap",
    head_dropout: float = 0.0,
    head_dropconnect: float = 0.0,
    class_relu: bool = False,
    kernel_stddev: float | None = None,
    include_top: bool = True,
    kernel_regularizer: Any = None,
    class_names: Sequence[str] | None = None,
    preprocessing: Layers | None = None,
    classifier_activation: str | None = "softmax",
    image_rule: ImageRule | None = None,
    task: str | None = None,
    weights: PathLike | None = None,
    name: str = "nin",
) -> keras.Model:
    """Build a NIN that takes channels-last pixels in 0-255 and returns probabilities.

    Args:
        input_shape: `(height, width, channels)`, with 1 or 3 channels. The height and width may be `None`.
        num_classes: The number of classes. With 1, the model has one sigmoid output, for the labels 0 and 1.
        preset: The architecture: `cifar`, `svhn`, `mnist`, `imagenet`, `tiny`, `base`, `large`, `sprint` or `micro`.
            The default is the preset of `weights`, or else `cifar`.
        backbone: `"mobilenetv4"`, `"dinov2"`, a directory with the `model.safetensors` of one, or a Keras model from
            pixels in 0-255 to feature maps. It replaces the preset and its options, and gets a head of class layers.
            A named backbone starts frozen, and `StagewisePretraining` fine-tunes it.
        batch_norm: Whether to apply batch normalization before each hidden activation.
        dropout: The dropout rate after pooling layers. The default is 0.5 for a published preset without batch norm,
            and otherwise 0.
        width: The multiplier of each hidden layer's filter count.
        depth: The number of times that each block is repeated.
        kernel_size: Overrides the size of every block's first kernel.
        blocks: A custom sequence of `Block` entries, instead of a preset.
        activation: The activation of the hidden layers.
        pool: `"max"` or `"average"`. It overrides the type of the pooling layer after each block.
        pool_size: The pooling window's size: 3 for overlapping pooling, 2 for non-overlapping.
        head: `"gap"` for global average pooling, or `"dense"` for a fully connected layer. A dense head has no class
            activation maps.
        head_dropout: The dropout rate before a dense head.
        head_dropconnect: The DropConnect rate of a dense head.
        class_relu: Whether to apply a ReLU to the class activation maps, as the NIN authors do.
        kernel_stddev: The standard deviation of a Gaussian kernel initializer, which replaces He initialization.
        include_top: Whether to include the head. Without it, the model returns its last hidden feature maps.
        kernel_regularizer: A Keras regularizer for every kernel, except those of a backbone.
        class_names: One name per class, saved with the model.
        preprocessing: Layers that replace the default standardization, which scales pixels to about ±2.
        classifier_activation: The output activation. With `None`, the model returns logits.
        image_rule: How the training images are decoded and resized, such as the `image_rule` of `image_batches`.
        task: A task's name, such as `"multilabel"`. It overrides `classifier_activation`.
        weights: A run directory, a `.keras` file, or bundled weights such as `"tiny-cifar10"`. Their preprocessing is
            copied too, as are the class layer's weights for each class that is in both models.
        name: The model's name.

    >>> build_nin((32, 32, 3), 10).count_params()
    966986
    """
    arguments = locals()
    check_choice("head", head, ("gap", "dense"))
    check_choice("pool", pool, (None, *POOLING_LAYERS))
    if backbone == NO_BACKBONE:
        backbone = None
    pretrained = None if weights is None else ModelStructure(load_network(weights))
    if backbone is None and pretrained and pretrained.spec.backbone:
        raise NINError(f"{weights} was trained on a backbone. Pass backbone={pretrained.spec.backbone!r} too.")
    preset_name = preset or (pretrained and pretrained.spec.network_settings.get("preset")) or "cifar"
    architecture = get_preset(preset_name)
    if backbone is not None:
        _reject_options_for_backbone(arguments)
        preprocessing = create_backbone_preprocessing(backbone) if preprocessing is None else preprocessing
    builder = ModelBuilder(
        name,
        input_shape,
        num_classes,
        class_names,
        preprocessing,
        classifier_activation,
        image_rule,
        task,
        pretrained,
        default_size=architecture.image_size if head == "gap" else None,
        needs_rgb=backbone is not None and needs_rgb_input(backbone),
    )
    if backbone is not None:
        return build_on_backbone(builder, backbone, include_top, kernel_regularizer)

    feature_maps = builder.pixels
    if blocks is None:
        stem = presets.scale_blocks(presets.create_stem_blocks(architecture, builder.stem_image_size), width)
        if architecture.has_edge_filters:  # with stride 2, they replace the stem's first block
            feature_maps = apply_edge_filters(feature_maps, strides=2 if stem else 1)
            stem = stem[1:]
        block_table = stem + presets.scale_blocks(architecture.blocks, width, depth, kernel_size)
    else:
        block_table = presets.scale_blocks(presets.convert_to_blocks(blocks), width, depth, kernel_size)
    is_published = blocks is None and architecture.is_published
    paddings = presets.compute_pool_paddings(block_table, builder.image_size, round_up=is_published and pool_size == 3)
    if dropout is None:
        dropout = 0.5 if is_published and not batch_norm else 0.0
    last_filter_count = num_classes if head == "gap" else max(num_classes, MIN_FILTERS_BEFORE_DENSE_HEAD)

    def create_mlpconv(number: int, block: presets.Block) -> MLPConv:
        is_last = number == len(block_table)
        return MLPConv(
            (*block.filters, last_filter_count) if is_last else block.filters,
            block.kernel_size,
            strides=block.strides,
            padding=block.padding,
            batch_norm=batch_norm,
            activation=validate_activation(activation),
            class_layer=is_last and head == "gap",
            class_activation="relu" if class_relu else None,
            kernel_initializer=_choose_kernel_initializer(activation, kernel_stddev),
            kernel_regularizer=kernel_regularizer,
            early_pool=block.early_pool,
            name=f"block_{number}",
        )

    # The paper's figure: mlpconv blocks, with pooling and dropout between them. The last outputs a map per class.
    for number, (block, padding) in enumerate(zip(block_table, paddings, strict=True), start=1):
        feature_maps = builder.apply(feature_maps, create_mlpconv(number, block))
        if block.pool:
            pooling = POOLING_LAYERS[pool or block.pool](pool_size, strides=2, padding=padding, name=f"pool_{number}")
            feature_maps = builder.apply(feature_maps, pooling)
        if dropout and block.dropout and (block.pool or block.early_pool):
            feature_maps = Dropout(dropout, name=f"dropout_{number}")(feature_maps)
    if head == "gap":
        logits = builder.task.build_head(feature_maps)  # for classification, this is global average pooling
    else:
        logits = builder.apply(
            feature_maps, *_create_dense_head(num_classes, head_dropout, head_dropconnect, kernel_regularizer)
        )
    return builder.build_model(
        logits, include_top, preset=preset_name if blocks is None else None, batch_norm=batch_norm
    )


def _reject_options_for_backbone(arguments: Mapping[str, Any]) -> None:
    """Raise if `build_nin` received an option for mlpconv blocks. `build_mpnin` always sets `batch_norm`."""
    parameters = inspect.signature(build_nin).parameters
    for name in sorted((MLPCONV_OPTIONS | {"preset", "pool"}) - {"batch_norm"}):
        if arguments[name] != parameters[name].default:
            raise NINError(
                f"A backbone has fixed layers, so `{name}` does not apply. Received {name}={arguments[name]!r}."
            )
    if None in arguments["input_shape"]:
        raise NINError(f"A backbone needs a fixed `input_shape`. Received {arguments['input_shape']}.")


def _choose_kernel_initializer(activation: str, stddev: float | None) -> Any:
    if stddev:
        return keras.initializers.RandomNormal(stddev=stddev)
    return "glorot_uniform" if activation in ("tanh", "sigmoid") else "he_normal"


def _create_dense_head(num_classes: int, dropout: float, dropconnect: float, regularizer: Any) -> Layers:
    """Return the layers of a fully connected head, the conventional alternative to global average pooling."""
    if dropconnect:
        class_layer = DropConnect(num_classes, dropconnect, kernel_regularizer=regularizer, name=CLASS_LAYER)
    else:
        class_layer = Dense(num_classes, kernel_regularizer=regularizer, name=CLASS_LAYER)
    return [Flatten(), Dropout(dropout), class_layer] if dropout else [Flatten(), class_layer]


def _copy_parameter_types[**Arguments](
    _: Callable[Arguments, keras.Model],
) -> Callable[[Any], Callable[Arguments, keras.Model]]:
    """Return a no-op decorator that gives a builder the parameters of another builder, for type checkers."""
    return lambda builder: builder


@_copy_parameter_types(build_nin)
@expand_forwarded_signature(build_nin, **MPNIN_DEFAULTS)
def build_mpnin(
    input_shape: Shape = (32, 32, 3), num_classes: int = 10, preset: str | None = None, **options: Any
) -> keras.Model:
    """Build a NIN with batch normalization, to train with `StagewisePretraining`.

    Args:
        **options: The other arguments of `build_nin`.

    >>> build_mpnin((96, 96, 1), 2, "tiny", class_names=["good", "cracked"]).output_shape
    (None, 2)
    """
    check_keywords(build_mpnin, options)
    return build_nin(input_shape, num_classes, preset, **{**MPNIN_DEFAULTS, **options})
