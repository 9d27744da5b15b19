"""Writing a trained network and its results to a run directory, for `train` and `update`."""

from dataclasses import replace

import keras
import numpy as np

from nin_keras.data.dataset import Dataset
from nin_keras.data.training_record import TRAINING_RECORD_FILE, TrainingRecord
from nin_keras.exporters.onnx import write_run_model
from nin_keras.inference.classifier import Classifier
from nin_keras.inference.loading import load
from nin_keras.inference.runtimes.onnx import open_run_model
from nin_keras.models.structure import compute_weights_digest, get_output_layer
from nin_keras.runs.directory import KERAS_MODEL_FILE, Run
from nin_keras.tasks.operating_point import THRESHOLD_SAMPLES_FILE, ThresholdSamples
from nin_keras.training import devices
from nin_keras.utils.console import create_progress_bar
from nin_keras.utils.files import write_atomically


def save_model(
    run: Run, network: keras.Model, training_record: TrainingRecord, threshold_samples: ThresholdSamples
) -> Classifier:
    """Write `model.keras` and `model.onnx`, and return the classifier that is faster on this machine."""
    run.record["weights"] = weights_digest = compute_weights_digest(network)
    training_record = replace(training_record, weights_digest=weights_digest)
    get_output_layer(network).assets[TRAINING_RECORD_FILE] = training_record.serialize()
    keras_path = run.path / KERAS_MODEL_FILE
    with write_atomically(keras_path) as temporary_path:
        network.save(temporary_path)
    with write_atomically(run.path / THRESHOLD_SAMPLES_FILE) as temporary_path:
        temporary_path.write_bytes(threshold_samples.serialize())
    has_onnx_model = write_run_model(network, keras_path)
    return open_run_model(keras_path) if has_onnx_model and not devices.list_accelerators() else load(network)


def embed_views(
    classifier: Classifier, dataset: Dataset, sample_indices: np.ndarray, flip: bool, verbose: bool
) -> np.ndarray:
    """Return the features of each image and, with `flip`, of its mirror image, as `FeatureSet` holds them."""
    batch_features = []
    with create_progress_bar("Computing features", len(sample_indices), verbose, unit=" images") as bar:
        for batch in dataset.images.iterate_batches(sample_indices):
            views = [batch, batch[:, :, ::-1]] if flip else [batch]
            batch_features.append(np.stack(list(map(classifier.embed, views)), axis=1).astype("float16"))
            bar.update(len(batch))
    return np.concatenate(batch_features)
