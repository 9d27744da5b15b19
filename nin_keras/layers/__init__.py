"""Keras layers. Importing this package registers them for deserialization."""

from nin_keras.layers.augmentation import Augmentation
from nin_keras.layers.classification import Classification
from nin_keras.layers.convolution import GroupedConv2D
from nin_keras.layers.dropconnect import DropConnect
from nin_keras.layers.maxout import Maxout
from nin_keras.layers.mlpconv import MLPConv
from nin_keras.layers.normalization import (
    GlobalContrastNormalization,
    LocalContrastNormalization,
    LocalResponseNormalization,
    ZCAWhitening,
)
from nin_keras.layers.pooling import CeilMaxPooling2D, GlobalAveragePooling, SumOfMaps
from nin_keras.layers.tokens import SelfAttention, TokenMaps, Tokens

__all__ = [
    "Augmentation",
    "CeilMaxPooling2D",
    "Classification",
    "DropConnect",
    "GlobalAveragePooling",
    "GlobalContrastNormalization",
    "GroupedConv2D",
    "LocalContrastNormalization",
    "LocalResponseNormalization",
    "MLPConv",
    "Maxout",
    "SelfAttention",
    "SumOfMaps",
    "TokenMaps",
    "Tokens",
    "ZCAWhitening",
]
