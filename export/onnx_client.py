"""Label images with an exported ONNX file: python onnx_client.py model.onnx IMAGE..."""

import json
import os
import sys

from client_common import Prediction, add_labels, label_files
from image_rule import read

if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads this when it is imported
    import onnxruntime

    model_path, image_paths = sys.argv[1], sys.argv[2:]
    session = onnxruntime.InferenceSession(model_path)
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["nin_keras"])
    output_names = [output.name for output in session.get_outputs()]

    def predict_file(path: str) -> Prediction:
        pixels = read(path, metadata["input_shape"], metadata.get("reading"))
        batch_outputs = session.run(None, {"images": pixels})
        outputs = {name: values[0] for name, values in zip(output_names, batch_outputs, strict=True)}
        return add_labels(outputs, metadata)

    requests = [[path] for path in image_paths]
    sys.exit(label_files(requests, lambda paths: [predict_file(path) for path in paths]))
