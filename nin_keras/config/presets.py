"""The NIN architectures, each as a table of mlpconv blocks."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from nin_keras.errors import NINError, check_choice


@dataclass(frozen=True)
class Block:
    """The description of one mlpconv block. The builder appends the class layer to the last block of a network.

    Args:
        filters: The number of filters in each hidden layer.
        kernel_size: The height and width of the first convolution's kernel.
        pool: `"max"` or `"average"` for a stride-2 pooling layer after the block.
        strides: The first convolution's stride.
        padding: `"same"` or `"valid"`.
        dropout: Whether the model's dropout follows the block, if the block has pooling.
        early_pool: Whether 2×2 max pooling follows the first convolution, inside the block.

    >>> build_nin((8, 8, 1), 2, blocks=[Block((4, 3), 5, pool="max"), Block((6,), 1)]).count_params()
    157
    """

    filters: Sequence[int]
    kernel_size: int = 3
    pool: str | None = None
    strides: int = 1
    padding: str = "same"
    dropout: bool = True
    early_pool: bool = False

    def __post_init__(self) -> None:
        check_choice("pool", self.pool, (None, "max", "average"))


@dataclass(frozen=True)
class Preset:
    """A named architecture.

    Args:
        blocks: Its mlpconv blocks.
        image_size: The height and width that it was designed for.
        is_published: Whether it is the NIN authors' architecture, which keeps their dropout and their rounding of
            pooled sizes. Any other preset gets a stem for large images.
        has_edge_filters: Whether the first block reads the output of fixed edge filters instead of pixels.
    """

    blocks: tuple[Block, ...]
    image_size: int = 32
    is_published: bool = False
    has_edge_filters: bool = False


def _create_uniform_block(filter_count: int, pool: str | None = None) -> Block:
    """Return a block of one 3×3 and two 1×1 convolutions, each with `filter_count` filters."""
    return Block((filter_count,) * 3, 3, pool)


PRESETS = {
    "cifar": Preset(
        (
            Block((192, 160, 96), 5, "max"),
            Block((192, 192, 192), 5, "average"),
            Block((192, 192), 3),
        ),
        is_published=True,
    ),
    "svhn": Preset(
        (
            Block((128, 96, 64), 5, "max"),
            Block((320, 256, 128), 5, "max"),
            Block((384, 256), 5),
        ),
        is_published=True,
    ),
    "mnist": Preset(
        (
            Block((96, 64, 48), 5, "max"),
            Block((128, 96, 48), 5, "max"),
            Block((128, 96), 5),
        ),
        image_size=28,
        is_published=True,
    ),
    "imagenet": Preset(
        (
            Block((96, 96, 96), 11, "max", strides=4, padding="valid", dropout=False),
            Block((256, 256, 256), 5, "max", dropout=False),
            Block((384, 384, 384), 3, "max"),
            Block((1024, 1024), 3),
        ),
        image_size=224,
        is_published=True,
    ),
    "tiny": Preset(
        (
            _create_uniform_block(32, "max"),
            _create_uniform_block(64, "max"),
            _create_uniform_block(128),
            Block((128, 128)),
        )
    ),
    "base": Preset(
        (
            _create_uniform_block(48, "max"),
            _create_uniform_block(128),
            _create_uniform_block(128, "max"),
            _create_uniform_block(192),
            Block((192, 192)),
        )
    ),
    "large": Preset(
        (
            _create_uniform_block(64),
            _create_uniform_block(128, "max"),
            _create_uniform_block(256),
            _create_uniform_block(256, "max"),
            _create_uniform_block(384),
            Block((384, 384)),
        )
    ),
    # For a microcontroller: under 100 kB as int8, and 12.5 million multiply-adds at 32×32.
    "micro": Preset(
        (
            Block((24,), early_pool=True),
            Block((32,)),
            Block((48,), early_pool=True),
            Block((48, 48)),
            Block((56, 56)),
        ),
        has_edge_filters=True,
    ),
    # For very short runs. Hidden 1×1 layers would slow those down, so only the last block has one.
    "sprint": Preset(
        (
            Block((48,), early_pool=True),
            Block((64,)),
            Block((128,), early_pool=True),
            Block((128,)),
            Block((192,), early_pool=True),
            Block((192, 192)),
        ),
        has_edge_filters=True,
    ),
}


def get_preset(name: str) -> Preset:
    check_choice("preset", name, PRESETS)
    return PRESETS[name]


def create_stem_blocks(preset: Preset, image_size: tuple[int, int]) -> list[Block]:
    """Return narrow stride-2 blocks that downsample an image of `image_size` to about `preset.image_size`."""
    if preset.is_published:
        return []
    height, width = image_size
    block_count = round(math.log2(math.sqrt(height * width) / preset.image_size))
    # The last stem block is as wide as the preset's first layer, and each earlier block is half as wide as the next.
    last_filter_count = preset.blocks[0].filters[0]
    filter_counts = [max(16, last_filter_count >> level) for level in reversed(range(block_count))]
    return [Block((filter_count, filter_count), strides=2) for filter_count in filter_counts]


def convert_to_blocks(entries: Sequence[Any]) -> list[Block]:
    """Return `entries` as blocks. An entry is a `Block`, or a dict or a tuple of its arguments."""

    def convert_to_block(entry: Any) -> Block:
        if not isinstance(entry, Block):
            entry = Block(**entry) if isinstance(entry, Mapping) else Block(*entry)
        return replace(entry, filters=tuple(entry.filters))

    with suppress(TypeError):
        if blocks := [convert_to_block(entry) for entry in entries]:
            return blocks
    raise NINError(
        f"`blocks` must have entries such as Block((64, 64, 64), kernel_size=3, pool='max'). Received {entries!r}."
    )


def scale_blocks(blocks: Sequence[Block], width: float, depth: int = 1, kernel_size: int | None = None) -> list[Block]:
    """Return `blocks` with `width` times the filters, each repeated `depth` times, and with `kernel_size` if given."""
    if width <= 0 or depth < 1:
        raise NINError(f"`width` must be positive and `depth` at least 1. Received width={width}, depth={depth}.")
    scaled_blocks = []
    for block in blocks:
        filters = tuple(max(1, round(filter_count * width)) for filter_count in block.filters)
        first_block = replace(block, filters=filters, kernel_size=kernel_size or block.kernel_size)
        repeated_block = replace(first_block, strides=1, padding="same", early_pool=False)
        repeat_count = depth - 1 if filters else 0  # a block that has only the class layer is not repeated
        *unpooled_blocks, last_block = [first_block] + [repeated_block] * repeat_count
        scaled_blocks += [replace(unpooled_block, pool=None) for unpooled_block in unpooled_blocks]
        scaled_blocks.append(last_block)
    return scaled_blocks


def compute_pool_paddings(blocks: Sequence[Block], image_size: tuple[int, int], round_up: bool) -> list[str]:
    """Return the padding of each block's pooling layer, for an input of `image_size`.

    `round_up` reproduces the NIN authors' 3×3 pooling, which rounds its output size up. That equals `valid` padding on
    feature maps of an odd size, and `same` padding on others.
    """
    paddings, sizes = [], list(image_size)
    for block in blocks:
        border_size = block.kernel_size - 1 if block.padding == "valid" else 0
        sizes = [math.ceil((size - border_size) / block.strides) for size in sizes]
        if block.early_pool:
            sizes = [size // 2 for size in sizes]
        is_valid_padding = round_up and all(size % 2 and size >= 3 for size in sizes)
        paddings.append("valid" if is_valid_padding else "same")
        if block.pool:
            sizes = [size // 2 if is_valid_padding else math.ceil(size / 2) for size in sizes]
    return paddings
