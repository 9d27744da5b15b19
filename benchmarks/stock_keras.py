"""The Keras baseline: a batch-normalized NIN in stock layers, with default settings and SGD with momentum.

It prints the time, the image count and the test accuracy of each epoch, as JSON.
"""

import argparse
import json
import math
import time
from typing import Any

import keras
import numpy as np


def build_network(blocks: list[dict[str, Any]], input_shape: tuple[int, ...], class_count: int) -> keras.Model:
    layers = [keras.Input(input_shape), keras.layers.Rescaling(1 / 64, -2)]
    for block in blocks:
        for layer_index, filter_count in enumerate(block["filters"]):
            kernel_size = 1 if layer_index else block["kernel_size"]
            convolution = keras.layers.Conv2D(filter_count, kernel_size, padding="same", use_bias=False)
            layers += [convolution, keras.layers.BatchNormalization(), keras.layers.ReLU()]
        if block["pool"]:
            pooling_class = keras.layers.MaxPooling2D if block["pool"] == "max" else keras.layers.AveragePooling2D
            layers.append(pooling_class(3, 2, "same"))
    layers += [keras.layers.Conv2D(class_count, 1), keras.layers.GlobalAveragePooling2D(), keras.layers.Softmax()]
    return keras.Sequential(layers)


class EpochTimer(keras.callbacks.Callback):
    """Records each epoch's time without validation, and stops at `target_accuracy` or after `timeout_seconds`."""

    def __init__(self, image_count: int, target_accuracy: float, timeout_seconds: float) -> None:
        super().__init__()
        self.image_count = image_count
        self.target_accuracy = target_accuracy
        self.timeout_seconds = timeout_seconds
        self.history: list[dict[str, float]] = []

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.start_time = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        float(logs["loss"])  # synchronizes with the device
        self.end_time = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        accuracy = logs["val_accuracy"]
        epoch_seconds = self.end_time - self.start_time
        self.history.append({"seconds": epoch_seconds, "images": self.image_count, "accuracy": accuracy})
        total_seconds = sum(row["seconds"] for row in self.history)
        self.model.stop_training = accuracy >= self.target_accuracy or total_seconds > self.timeout_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_path", help="an .npz file with x_train, y_train, x_test and y_test")
    parser.add_argument("blocks", type=json.loads, help="a preset's blocks, as JSON")
    parser.add_argument("batch_size", type=int)
    parser.add_argument("epoch_count", type=int)
    parser.add_argument("target_accuracy", type=float, nargs="?", default=math.inf, help="stop at this test accuracy")
    parser.add_argument("timeout_seconds", type=float, nargs="?", default=math.inf, help="limit the training time")
    arguments = parser.parse_args()

    arrays = np.load(arguments.data_path)
    x_train, y_train = arrays["x_train"], arrays["y_train"]
    model = build_network(arguments.blocks, x_train.shape[1:], int(y_train.max()) + 1)
    model.compile(keras.optimizers.SGD(momentum=0.9), "sparse_categorical_crossentropy", metrics=["accuracy"])
    timer = EpochTimer(len(x_train), arguments.target_accuracy, arguments.timeout_seconds)
    model.fit(
        x_train,
        y_train,
        batch_size=arguments.batch_size,
        epochs=arguments.epoch_count,
        verbose=0,
        callbacks=[timer],
        validation_data=(arrays["x_test"], arrays["y_test"]),
    )
    print(json.dumps(timer.history))


if __name__ == "__main__":
    main()
