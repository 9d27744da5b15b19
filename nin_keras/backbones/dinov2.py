"""DINOv2-small (Oquab et al., arXiv 2304.07193): a vision transformer on 14-pixel patches, with Meta's weights."""

import numpy as np
from keras import layers

from nin_keras.layers.tokens import SelfAttention, TokenMaps, Tokens
from nin_keras.utils.arrays import Tensor

PATCH_SIZE = 14
EMBEDDING_SIZE = 384
HEAD_COUNT = 6
BLOCK_COUNT = 12
LAYER_NORM_EPSILON = 1e-6


def build_feature_maps(pixels: Tensor, weights: dict[str, np.ndarray]) -> list[Tensor]:
    """Apply the network with PyTorch's `weights` to `pixels`. Return the class token and the patch tokens as maps."""

    def apply_layer_norm(inputs: Tensor, name: str) -> Tensor:
        layer = layers.LayerNormalization(epsilon=LAYER_NORM_EPSILON, name=name.replace(".", "_"))
        return _apply_with_weights(layer, inputs, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def apply_dense(
        inputs: Tensor, *names: str, activation: str | None = None, scale: np.ndarray | float = 1.0
    ) -> Tensor:
        """Apply PyTorch's linear layers `names` as one concatenated layer, with a `scale` per output folded in."""
        kernel = np.concatenate([weights[f"{name}.weight"] for name in names])
        bias = np.concatenate([weights[f"{name}.bias"] for name in names])
        layer = layers.Dense(len(bias), activation, kernel_initializer="zeros", name=names[0].replace(".", "_"))
        return _apply_with_weights(layer, inputs, kernel.T * scale, bias * scale)

    def apply_transformer_block(tokens: Tensor, prefix: str) -> Tensor:
        attention = SelfAttention(HEAD_COUNT)
        attention_scale = weights[f"{prefix}.layer_scale1.lambda1"]
        projection_names = [f"{prefix}.attention.attention.{role}" for role in ("query", "key", "value")]
        projections = apply_dense(apply_layer_norm(tokens, f"{prefix}.norm1"), *projection_names)
        attended = apply_dense(attention(projections), f"{prefix}.attention.output.dense", scale=attention_scale)
        tokens = layers.Add()([tokens, attended])

        mlp_scale = weights[f"{prefix}.layer_scale2.lambda1"]
        hidden = apply_dense(apply_layer_norm(tokens, f"{prefix}.norm2"), f"{prefix}.mlp.fc1", activation="gelu")
        return layers.Add()([tokens, apply_dense(hidden, f"{prefix}.mlp.fc2", scale=mlp_scale)])

    patches = _apply_with_weights(
        layers.Conv2D(EMBEDDING_SIZE, PATCH_SIZE, PATCH_SIZE, name="patches"),
        pixels,
        weights["embeddings.patch_embeddings.projection.weight"].transpose(2, 3, 1, 0),
        weights["embeddings.patch_embeddings.projection.bias"],
    )
    positions = weights["embeddings.position_embeddings"][0]  # the class token's, then a square grid of the patches'
    grid_size = round((len(positions) - 1) ** 0.5)
    class_token = weights["embeddings.cls_token"][0, 0] + positions[0]
    tokens = _apply_with_weights(Tokens(grid_size, name="tokens"), patches, class_token, positions[1:].reshape(-1))

    for block_index in range(BLOCK_COUNT):
        tokens = apply_transformer_block(tokens, f"encoder.layer.{block_index}")

    patch_maps, class_token_maps = TokenMaps()([apply_layer_norm(tokens, "layernorm"), patches])
    return [class_token_maps, patch_maps]


def _apply_with_weights(layer: layers.Layer, inputs: Tensor, *weights: np.ndarray) -> Tensor:
    """Call `layer` on `inputs`, which builds it, and then set its `weights`."""
    outputs = layer(inputs)
    layer.set_weights(weights)
    return outputs
