"""The PyTorch baseline: the network of `stock_keras.py`, channels last, with the data on the device.

It prints the time and the image count of each epoch, and the test accuracy after the last, as JSON.
"""

import argparse
import json
import time
from typing import Any

import numpy as np
import torch
from torch import nn


def load_split(arrays: Any, split: str, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the images of `split`, scaled to -2 to 2 with the axes NCHW, and their labels."""
    pixels = torch.tensor(arrays[f"x_{split}"], device=device).permute(0, 3, 1, 2)
    labels = torch.tensor(arrays[f"y_{split}"], device=device).long()
    return pixels / 64 - 2, labels


def build_network(
    blocks: list[dict[str, Any]], channel_count: int, class_count: int, has_edge_filters: bool
) -> nn.Module:
    layers: list[nn.Module] = []
    if has_edge_filters:  # their values do not affect the speed
        layers += [nn.Conv2d(channel_count, 8 * channel_count, 2, bias=False).requires_grad_(False), nn.ReLU()]
        channel_count *= 8
    for block in blocks:
        for layer_index, filter_count in enumerate(block["filters"]):
            kernel_size = 1 if layer_index else block["kernel_size"]
            convolution = nn.Conv2d(channel_count, filter_count, kernel_size, padding=kernel_size // 2, bias=False)
            early_pool = [nn.MaxPool2d(2)] if block["early_pool"] and not layer_index else []
            layers += [convolution, *early_pool, nn.BatchNorm2d(filter_count), nn.ReLU(inplace=True)]
            channel_count = filter_count
        if block["pool"]:
            pooling_class = nn.MaxPool2d if block["pool"] == "max" else nn.AvgPool2d
            layers.append(pooling_class(3, 2, ceil_mode=True))
    layers += [nn.Conv2d(channel_count, class_count, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_path", help="an .npz file with x_train, y_train, x_test and y_test")
    parser.add_argument("blocks", type=json.loads, help="a preset's blocks, as JSON")
    parser.add_argument("batch_size", type=int)
    parser.add_argument("epoch_count", type=int)
    parser.add_argument("mode", nargs="?", choices=("compiled", "eager"), default="compiled")
    parser.add_argument("--float32", action="store_true", help="do not compute in bfloat16")
    parser.add_argument("--edge-filters", action="store_true", help="start with a frozen 2×2 convolution")
    arguments = parser.parse_args()
    batch_size = arguments.batch_size

    device = "cuda" if torch.cuda.is_available() else "cpu"
    arrays = np.load(arguments.data_path)
    x_train, y_train = load_split(arrays, "train", device)
    x_test, y_test = load_split(arrays, "test", device)
    model = build_network(arguments.blocks, x_train.shape[1], int(y_train.max()) + 1, arguments.edge_filters)
    model = model.to(device, memory_format=torch.channels_last)
    training_model = model if arguments.mode == "eager" else torch.compile(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    history = []
    images_per_epoch = len(x_train) // batch_size * batch_size  # a partial batch is dropped
    for _ in range(arguments.epoch_count):
        start_time = time.perf_counter()
        shuffled_indices = torch.randperm(len(x_train), device=device)[:images_per_epoch]
        for sample_indices in shuffled_indices.view(-1, batch_size):
            with torch.autocast(device, torch.bfloat16, enabled=not arguments.float32):
                logits = training_model(x_train[sample_indices].contiguous(memory_format=torch.channels_last))
                loss = nn.functional.cross_entropy(logits, y_train[sample_indices])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()  # synchronizes with the device
        history.append({"seconds": time.perf_counter() - start_time, "images": images_per_epoch})

    model.eval()
    with torch.no_grad():
        predicted_labels = torch.cat([model(batch).argmax(1) for batch in x_test.split(batch_size)])
    history[-1]["accuracy"] = (predicted_labels == y_test).float().mean().item()
    print(json.dumps(history))


if __name__ == "__main__":
    main()
