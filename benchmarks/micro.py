"""Compare the accuracy of a file in the TFLite Micro interpreter with Keras: python benchmarks/micro.py FILE DATA"""

import argparse
from pathlib import Path

import numpy as np
from tflite_micro.python.tflite_micro import runtime

from nin_keras import load
from nin_keras.data.sources import load_data
from nin_keras.runs.directory import find_export_entry, find_run

MAX_IMAGE_COUNT = 1000
INPUT_ZERO_POINT = -128


def predict_with_tflite_micro(model_path: Path, arena_bytes: int, images: np.ndarray) -> np.ndarray:
    """Return the predicted class index of each of the uint8 `images`."""
    interpreter = runtime.Interpreter.from_file(str(model_path), arena_size=arena_bytes)
    predicted_labels = []
    for image in images:
        quantized_image = (image.astype(int) + INPUT_ZERO_POINT).astype("int8")
        interpreter.set_input(quantized_image[None], 0)
        interpreter.invoke()
        predicted_labels.append(interpreter.get_output(0).argmax())
    return np.array(predicted_labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_path", type=Path, metavar="FILE", help="a TFLite Micro file from `nin export --int8`")
    parser.add_argument("data", metavar="DATA", help="a dataset that has a test split")
    arguments = parser.parse_args()
    model_path = arguments.model_path
    export_entry, run = find_export_entry(model_path), find_run(model_path)
    if export_entry is None or run is None:
        parser.error(f"{model_path} must be listed in an export.json whose run directory still exists.")
    _, file_entry = export_entry
    arena_bytes = file_entry["working_memory"]

    dataset = load_data(arguments.data)
    sample_indices = dataset.select_balanced_indices("test", MAX_IMAGE_COUNT)
    images, true_labels = dataset.images.read(sample_indices), dataset.labels[sample_indices]
    micro_labels = predict_with_tflite_micro(model_path, arena_bytes, images)
    keras_labels = load(run, runtime="keras").predict(images).argmax(axis=1)
    print(
        f"File {model_path.stat().st_size:,} bytes, arena {arena_bytes:,} bytes. Accuracy on {len(images):,} images: "
        f"TFLite Micro {np.mean(micro_labels == true_labels):.1%}, Keras {np.mean(keras_labels == true_labels):.1%}"
    )


if __name__ == "__main__":
    main()
