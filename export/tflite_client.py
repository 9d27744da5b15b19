"""Label images with an exported TFLite file: python tflite_client.py model_maps.tflite IMAGE...

The other TFLite files have only the main output, so they mark no image as unfamiliar (out-of-distribution).
"""

import json
import sys
import zipfile
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from client_common import Prediction, add_labels, label_files, print_line
from image_rule import read

INT8_PIXEL_OFFSET = 128  # a file with int8 input takes each pixel minus this


def dequantize_output(values: np.ndarray, details: dict[str, Any]) -> np.ndarray:
    """Return int8 `values` as floats, by the scale and zero point in the interpreter's output `details`."""
    if values.dtype != np.int8:
        return values
    scale, zero_point = details["quantization"]
    return (values.astype(int) - zero_point) * scale


if __name__ == "__main__":
    model_path, image_paths = sys.argv[1], sys.argv[2:]
    metadata = json.loads(zipfile.ZipFile(model_path).read("nin_keras.json"))
    runner = Interpreter(model_path).get_signature_runner()
    has_int8_input = runner.get_input_details()["images"]["dtype"] == np.int8
    output_details = runner.get_output_details()
    if "unfamiliarity" in metadata.get("outputs", ()) and "unfamiliarity" not in output_details:
        print_line(f"Note: {model_path} marks no image as unfamiliar. Use model_maps.tflite for that.", is_error=True)

    def predict_file(path: str) -> Prediction:
        pixels = read(path, metadata["input_shape"], metadata.get("reading"))
        if has_int8_input:
            pixels = (pixels.astype(int) - INT8_PIXEL_OFFSET).astype("int8")
        batch_outputs = runner(images=pixels)
        outputs = {name: dequantize_output(values[0], output_details[name]) for name, values in batch_outputs.items()}
        return add_labels(outputs, metadata)

    requests = [[path] for path in image_paths]
    sys.exit(label_files(requests, lambda paths: [predict_file(path) for path in paths]))
