"""Decoding and resizing images: the image rule, which training and every export share."""
