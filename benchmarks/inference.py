"""Latency for one image on one thread: our exports, compared with stock Keras exports of the same network."""

import contextlib
import functools
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from common import measure_median_seconds, serialize_blocks, time_nin_command, write_synthetic_npz
from PIL import Image

CALL_COUNT = 1000
TFLITE_FILES = ("model.tflite", "model_float16.tflite", "model_int8.tflite")
EXPORTED_FILES = ("savedmodel", "model.onnx", "model_int8.onnx", *TFLITE_FILES)


def export_baseline(preset: str, output_directory: Path, calibration_images: np.ndarray) -> None:
    """Write `EXPORTED_FILES` for an untrained `preset` in stock Keras layers, with each converter's defaults."""
    import tensorflow as tf
    from onnxruntime import quantization
    from stock_keras import build_network

    model = build_network(json.loads(serialize_blocks(preset)), (32, 32, 3), 10)
    model(calibration_images, training=True)  # updates the batch-norm statistics
    output_directory.mkdir()
    saved_model_path, onnx_path = output_directory / "savedmodel", output_directory / "model.onnx"
    model.export(saved_model_path, verbose=False)
    model.export(str(onnx_path), format="onnx", verbose=False)

    calibration_batches = iter([{model.inputs[0].name: calibration_images}])

    class CalibrationReader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(calibration_batches, None)

    quantization.quantize_static(onnx_path, output_directory / "model_int8.onnx", CalibrationReader())

    for filename in TFLITE_FILES:
        converter = tf.lite.TFLiteConverter.from_saved_model(str(saved_model_path))
        converter.optimizations = [] if filename == "model.tflite" else [tf.lite.Optimize.DEFAULT]
        if "float16" in filename:
            converter.target_spec.supported_types = [tf.float16]
        if "int8" in filename:
            converter.representative_dataset = lambda: ([image[None]] for image in calibration_images)
        (output_directory / filename).write_bytes(converter.convert())


def create_inference_call(model_path: Path, batch: np.ndarray) -> Callable[[], Any]:
    """Return a function that runs `batch` directly in the runtime of `model_path`, for our files and the baseline's."""
    if model_path.suffix == ".onnx":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(model_path, options)
        return lambda: session.run([session.get_outputs()[0].name], {session.get_inputs()[0].name: batch})
    if model_path.suffix == ".tflite":
        from ai_edge_litert.interpreter import Interpreter

        interpreter = Interpreter(str(model_path), num_threads=1)
        interpreter.allocate_tensors()
        input_index = interpreter.get_input_details()[0]["index"]

        def invoke_interpreter() -> None:
            interpreter.set_tensor(input_index, batch)
            interpreter.invoke()

        return invoke_interpreter
    from nin_keras.inference.runtimes.saved_model import GraphSession

    version_directory = next(model_path.glob("[0-9]"), model_path)  # the baseline has no version subdirectory
    graph_session = GraphSession(version_directory, threads=1)
    # The last name in sort order is the baseline's only output. In our file it is `unfamiliarity`, if the model has it.
    output_name = max(graph_session.signatures["serving_default"].outputs)
    return lambda: graph_session.run_signature("serving_default", batch, output_name)


def measure_predict_command(run_directory: Path, image_path: Path) -> None:
    """Time `nin predict` on one image, for the run directory and for its ONNX and TFLite exports."""
    model_paths = (run_directory, run_directory / "export/model.onnx", run_directory / "export/model.tflite")
    calls = [functools.partial(time_nin_command, "predict", model_path, image_path) for model_path in model_paths]
    run_seconds, onnx_seconds, tflite_seconds = measure_median_seconds(3, *calls)
    print(
        f"nin predict, one image, median of 3: run directory {run_seconds:.2f} s, ONNX {onnx_seconds:.2f} s, "
        f"TFLite {tflite_seconds:.2f} s"
    )


def measure_export_latency(temporary_directory: Path) -> None:
    """Time each of `EXPORTED_FILES` and its baseline, for the presets `tiny` and `cifar`."""
    from nin_keras.utils.startup import import_keras_quietly

    import_keras_quietly()
    data_path = write_synthetic_npz(temporary_directory / "data.npz", 256)
    images = np.load(data_path)["x_test"]
    float_images = images.astype("float32")  # the baseline does not accept uint8
    nin_calls, baseline_calls = {}, {}
    for preset in ("tiny", "cifar"):
        run_directory, baseline_directory = temporary_directory / preset, temporary_directory / f"baseline-{preset}"
        training_arguments = ("--preset", preset, "--epochs", 3, "--pretrain-epochs", 0)
        time_nin_command("train", data_path, *training_arguments, "--out", run_directory)
        time_nin_command("export", run_directory, "--int8", "--float16")
        with contextlib.redirect_stdout(io.StringIO()):
            export_baseline(preset, baseline_directory, float_images)
        print(f"{preset}, median of {CALL_COUNT} calls: nin_keras in ms, stock Keras in ms, speedup")
        for filename in EXPORTED_FILES:
            key = preset, filename
            nin_calls[key] = create_inference_call(run_directory / "export" / filename, images[:1])
            baseline_calls[key] = create_inference_call(baseline_directory / filename, float_images[:1])
            nin_seconds, baseline_seconds = measure_median_seconds(CALL_COUNT, nin_calls[key], baseline_calls[key])
            speedup = baseline_seconds / nin_seconds
            print(f"  {filename:21} {1000 * nin_seconds:6.3f} {1000 * baseline_seconds:6.3f} {speedup:5.2f}×")
    nin_seconds, baseline_seconds = measure_median_seconds(
        CALL_COUNT, nin_calls["tiny", "model_int8.onnx"], baseline_calls["cifar", "model.onnx"]
    )
    print(f"Speedup of tiny as int8 ONNX over the paper's network as stock ONNX: {baseline_seconds / nin_seconds:.1f}×")

    image_path = temporary_directory / "image.jpg"
    Image.fromarray(images[0]).resize((1600, 1200)).save(image_path)
    measure_predict_command(temporary_directory / "tiny", image_path)
