"""Pretrained backbones.

Each is a module with a function `build_feature_maps(pixels, weights)`, and an entry of `config.backbones.BACKBONES`.
The function takes standardized RGB pixels. It returns the last layer's feature maps, then any earlier ones that the
head should also read.
"""
