"""MobileNetV4-Conv-S (Qin et al., arXiv 2404.10518), with timm's weights and its batch norm folded.

Its first two stages are mlpconv blocks. The others are inverted bottlenecks with depthwise convolutions and shortcuts.
"""

import numpy as np
from keras import layers

from nin_keras.utils.arrays import Tensor

BATCH_NORM_EPSILON = 1e-5
# A bottleneck's layers in order, and whether a ReLU follows each. A block may omit the depthwise ("dw") layers.
BOTTLENECK_LAYERS = {"dw_start": False, "pw_exp": True, "dw_mid": True, "pw_proj": False}
BOTTLENECKS_PER_STAGE = 6
# The intermediate layers that the head also reads: the last at stride 16, and three at stride 32 that retain texture.
EXTRA_OUTPUT_LAYERS = ("blocks.3.0.pw_exp", "blocks.3.1.dw_mid", "blocks.3.3.dw_mid", "blocks.3.5.dw_mid")


def build_feature_maps(pixels: Tensor, weights: dict[str, np.ndarray]) -> list[Tensor]:
    """Apply the network with timm's `weights` to `pixels`. Return its output, then those of `EXTRA_OUTPUT_LAYERS`."""

    def apply_folded_convolution(
        inputs: Tensor, conv_name: str, norm_name: str, stride: int = 1, has_relu: bool = True
    ) -> Tensor:
        scale = weights[f"{norm_name}.weight"] / np.sqrt(weights[f"{norm_name}.running_var"] + BATCH_NORM_EPSILON)
        kernel = weights[f"{conv_name}.weight"] * scale[:, None, None, None]
        bias = weights[f"{norm_name}.bias"] - weights[f"{norm_name}.running_mean"] * scale
        layer_name = conv_name.removesuffix(".conv").replace(".", "_")
        return _apply_convolution(inputs, kernel, bias, stride, has_relu, layer_name)

    feature_maps = apply_folded_convolution(pixels, "conv_stem", "bn1", stride=2)
    for stage in (0, 1):
        prefix = f"blocks.{stage}"
        feature_maps = apply_folded_convolution(feature_maps, f"{prefix}.0.conv", f"{prefix}.0.bn1", stride=2)
        feature_maps = apply_folded_convolution(feature_maps, f"{prefix}.1.conv", f"{prefix}.1.bn1")

    outputs_by_layer = {}
    for stage in (2, 3):
        for block_index in range(BOTTLENECKS_PER_STAGE):
            branch = feature_maps
            for layer_role, has_relu in BOTTLENECK_LAYERS.items():
                prefix = f"blocks.{stage}.{block_index}.{layer_role}"
                if f"{prefix}.conv.weight" in weights:
                    stride = 2 if (block_index, layer_role) == (0, "dw_mid") else 1
                    branch = apply_folded_convolution(branch, f"{prefix}.conv", f"{prefix}.bn", stride, has_relu)
                    outputs_by_layer[prefix] = branch
            if block_index == 0:  # it downsamples, so it has no shortcut
                feature_maps = branch
            else:
                feature_maps = layers.Add(name=f"blocks_{stage}_{block_index}_sum")([feature_maps, branch])

    feature_maps = apply_folded_convolution(feature_maps, "blocks.4.0.conv", "blocks.4.0.bn1")
    return [feature_maps, *(outputs_by_layer[name] for name in EXTRA_OUTPUT_LAYERS)]


def _apply_convolution(
    inputs: Tensor, kernel: np.ndarray, bias: np.ndarray, stride: int, has_relu: bool, name: str
) -> Tensor:
    """Apply a new convolution whose `kernel` has PyTorch's axes: filters, input channels per group, height, width."""
    filter_count, group_size, kernel_size, _ = kernel.shape
    is_depthwise = group_size == 1
    if stride > 1:  # `same` padding would be asymmetric, and would shift the feature maps
        inputs = layers.ZeroPadding2D(kernel_size // 2, name=f"{name}_pad")(inputs)
    options = {"padding": "valid" if stride > 1 else "same", "activation": "relu" if has_relu else None, "name": name}
    if is_depthwise:
        layer = layers.DepthwiseConv2D(kernel_size, stride, depthwise_initializer="zeros", **options)
    else:
        layer = layers.Conv2D(filter_count, kernel_size, stride, kernel_initializer="zeros", **options)
    outputs = layer(inputs)
    layer.set_weights([kernel.transpose((2, 3, 0, 1) if is_depthwise else (2, 3, 1, 0)), bias])
    return outputs
