"""Running a Keras model as a `Classifier`."""

import functools
from collections.abc import Sequence

import keras
import numpy as np

from nin_keras.inference.classifier import TENSORFLOW_BATCH_PIXELS, Classifier, Runner
from nin_keras.models.folding import build_inference_model
from nin_keras.runs.records import ModelMetadata
from nin_keras.utils.precision import use_full_precision
from nin_keras.utils.processes import claim_backend


def open_keras_model(model: keras.Model) -> Classifier:
    return create_keras_classifier(*build_inference_model(model))


def create_keras_classifier(model: keras.Model, metadata: ModelMetadata) -> Classifier:
    return Classifier(metadata, create_keras_runner(model), batch_pixels=TENSORFLOW_BATCH_PIXELS)


def create_keras_runner(model: keras.Model) -> Runner:
    """Return a function that computes the requested outputs of `model`, whose outputs are a dict."""

    @functools.cache
    def get_submodel(*output_names: str) -> keras.Model:
        """Return a model with only `output_names`, so that large unused outputs such as class maps are not copied."""
        return keras.Model(model.input, {name: model.output[name] for name in output_names})

    def run_batch(batch: np.ndarray, output_names: Sequence[str]) -> list[np.ndarray]:
        claim_backend()
        submodel = get_submodel(*output_names)
        # XLA compiles each batch size separately, so the batch is padded to a power of two.
        compiles_each_shape = keras.backend.backend() == "jax" or submodel.jit_compile
        padded_size = 1 << (len(batch) - 1).bit_length() if compiles_each_shape else len(batch)
        padded_batch = np.resize(batch, (padded_size, *batch.shape[1:]))
        # `predict` would set up a data pipeline on each call, which takes 50 times as long as one small image.
        with use_full_precision():
            outputs = submodel.predict_on_batch(padded_batch)
        # Remove the padding and, under `tf.distribute`, the duplicate outputs of the other replicas.
        return [outputs[name][: len(batch)] for name in output_names]

    return run_batch
