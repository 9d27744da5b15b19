from dataclasses import replace

import numpy as np
import pytest

import nin_keras
from nin_keras import NINError, export, load
from nin_keras.exporters import onnx, worker
from nin_keras.exporters.exporting import ExportJob
from nin_keras.exporters.formats import EXPORT_FORMATS, ExportSource
from nin_keras.exporters.verification import Verifier
from nin_keras.layers import GlobalContrastNormalization, LocalContrastNormalization, ZCAWhitening
from nin_keras.models.folding import build_inference_model
from nin_keras.models.transfer import load_network
from nin_keras.uncertainty.ood import OOD_LAYER_NAME
from tests.helpers import CLASS_NAMES, TWO_BLOCKS, make_square_images, randomize_weights, run_python


def build_whitening_layers():
    zca = ZCAWhitening()
    zca.adapt(GlobalContrastNormalization()(make_square_images(900)[0]))
    return [GlobalContrastNormalization(), zca, LocalContrastNormalization()]


MODEL_BUILDERS = {
    "imagenet, grayscale": lambda: nin_keras.build_nin((67, 67, 1), 4, "imagenet", width=0.05, class_relu=True),
    "cifar, variable size": lambda: nin_keras.build_mpnin((None, None, 3), 4, width=0.05),
    "alexnet": lambda: nin_keras.build_alexnet((16, 16, 3), 4),
    "maxout": lambda: nin_keras.build_maxout((28, 28, 1), 4),
    "cnn, whitened": lambda: nin_keras.build_cnn(
        (16, 16, 3), 4, head_dropconnect=0.5, preprocessing=build_whitening_layers()
    ),
}


@pytest.mark.parametrize("name", MODEL_BUILDERS)
@pytest.mark.slow
def test_convert_and_verify_accepts_every_architecture(name, tmp_path):
    model = randomize_weights(MODEL_BUILDERS[name]())
    model.save(tmp_path / "model.keras")
    job = ExportJob(tmp_path / "model.keras", None, None, EXPORT_FORMATS, [], tmp_path, tmp_path / "out")
    entries = worker.convert_and_verify(job, print)["files"]
    assert ("model_maps.tflite" in entries) == name.startswith(("imagenet", "cifar"))
    x = np.random.default_rng(0).integers(0, 256, (3, *load(tmp_path / "model.onnx").input_shape), dtype="uint8")
    np.testing.assert_allclose(load(tmp_path / "model.onnx").predict(x), model(x), atol=1e-4)


@pytest.mark.slow
def test_export_accepts_in_memory_jax_model_with_mixed_precision(tmp_path):
    script = f"""import keras, numpy, nin_keras
keras.config.set_dtype_policy("mixed_bfloat16")
model = nin_keras.build_dsn((16, 16, 1), 3, blocks={TWO_BLOCKS}, batch_norm=True)
model.compile("adam", "sparse_categorical_crossentropy")
x = numpy.random.default_rng(0).integers(0, 256, (6, 16, 16, 1))
model.train_on_batch(x, numpy.arange(6) % 3)
nin_keras.export(model, "out")
numpy.savez("expected", x=x, y=model.predict(x))"""
    (tmp_path / "onnx.py").write_text("raise SystemExit('a user script that shadows onnx')")
    run_python("-P", "-c", script, cwd=tmp_path, KERAS_BACKEND="jax")
    expected = np.load(tmp_path / "expected.npz")
    np.testing.assert_allclose(load(tmp_path / "out/savedmodel").predict(expected["x"]), expected["y"], atol=0.02)


@pytest.fixture
def source_and_verifier(run, tmp_path):
    network = load_network(run)
    inference_model, metadata = build_inference_model(network)
    job = ExportJob(run.path / "model.keras", run, None, EXPORT_FORMATS, ["int8"], tmp_path, tmp_path)
    verifier = Verifier(network, load(network), job, print)
    return ExportSource(inference_model, metadata, verifier.calibration_images, tmp_path), verifier


def test_check_float_rejects_file_that_differs_from_keras(source_and_verifier, tmp_path):
    (source, verifier), path = source_and_verifier, tmp_path / "model.onnx"
    onnx.write_model(replace(source, metadata={**source.metadata, "class_names": CLASS_NAMES[::-1]}), path)
    with pytest.raises(NINError, match="class names differ"):
        verifier.check_float(path)

    ood_layer = source.model.get_layer(OOD_LAYER_NAME)
    statistics = ood_layer.statistics
    ood_layer.statistics = replace(statistics, limit=statistics.limit - 0.02)
    onnx.write_model(source, path)
    with pytest.raises(NINError, match="unfamiliarity differs"):
        verifier.check_float(path)

    ood_layer.statistics = statistics
    bias = source.model.get_layer("block_2_class_layer").weights[-1]
    bias.assign(bias + np.array([0.03, 0, 0], "float32"))
    onnx.write_model(source, path)
    with pytest.raises(NINError, match="differ from Keras's"):
        verifier.check_float(path)


def test_check_int8_falls_back_or_raises_for_inaccurate_candidate(source_and_verifier, tmp_path):
    (source, verifier), path = source_and_verifier, tmp_path / "model_int8.onnx"
    assert len(verifier.calibration_images) == 96 and len(verifier.images) == 24
    verifier.expected_ood_scores[:12] = 2  # as if Keras flagged these images as out-of-distribution
    onnx.write_model(source, tmp_path / "float.onnx")
    with pytest.raises(NINError, match=r"changes whether .* are unfamiliar"):
        verifier.check_int8(tmp_path / "float.onnx", iter([None]))
    assert verifier.check_int8(path, onnx.write_int8_candidates(source, path))["note"].startswith("no unfamiliarity")
    with pytest.raises(NINError, match=r"Use model\.onnx"):
        load(path).unfamiliarity(verifier.images)
    assert load(path).embed(verifier.images).shape == (24, 8)

    verifier.expected_ood_scores = None
    # An unused channel with a huge range leaves no int8 levels for the others, unless its layers stay in float.
    weights = source.model.get_weights()
    unused_channel = np.argmin(np.abs(weights[2]).sum(axis=(0, 1, 3)))
    weights[1][unused_channel], weights[2][:, :, unused_channel] = 1e5, 0
    source.model.set_weights(weights)
    source = replace(source)  # discards the cached quantizer, which has the previous weights
    assert "layers in float" in verifier.check_int8(path, onnx.write_int8_candidates(source, path))["note"]
    next(onnx.write_int8_candidates(source, path))
    with pytest.raises(NINError, match=r"loses .*% of accuracy"):
        verifier.check_int8(path, iter([None]))


def test_export_writes_nothing_for_invalid_arguments(tmp_path):
    with pytest.raises(NINError, match="Unknown format 'coreml'"):
        export("tiny-cifar10", tmp_path / "out", "onnx,coreml")
    with pytest.raises(NINError, match="int8 needs images"):
        export("tiny-cifar10", tmp_path / "out", int8=True)
    assert not list(tmp_path.iterdir())
