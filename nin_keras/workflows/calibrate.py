"""`calibrate`: giving a model from the user's own `fit` what `train` fits after training."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from nin_keras.config.resolution import DEFAULT_VALIDATION_FRACTION
from nin_keras.config.settings import DATA_GROUP, parse_target_recall
from nin_keras.config.signatures import expand_settings_signature
from nin_keras.data.loaders import complete_spec_from_loader, is_loader
from nin_keras.data.manifest import MAX_VALIDATION_CALIBRATION_SAMPLES, Targets
from nin_keras.data.options import parse_label_options
from nin_keras.data.readers.pipelines import get_split_loaders
from nin_keras.data.sources import build_manifest, load_data
from nin_keras.data.splits import assign_groups, prepare_splits
from nin_keras.data.summary import format_summary, summarize_manifest
from nin_keras.data.training_record import TRAINING_RECORD_FILE, ImageHashes, TrainingRecord
from nin_keras.errors import NINError
from nin_keras.exporters.sanity_checks import check_predictions
from nin_keras.inference.class_order import align_labels, map_class_indices
from nin_keras.inference.loading import load
from nin_keras.models.folding import get_deployed_spec
from nin_keras.models.heads import ensure_output_layer, has_probability_activation
from nin_keras.models.structure import ModelStructure, compute_weights_digest
from nin_keras.models.transfer import load_network
from nin_keras.tasks import get_task
from nin_keras.training.building import remove_balance_offsets
from nin_keras.training.postprocessing import extract_features, fit_postprocessing, measure_texture
from nin_keras.utils.console import log_message
from nin_keras.utils.files import PathLike
from nin_keras.utils.precision import use_full_precision

MIN_CALIBRATION_SAMPLES = 8


@expand_settings_signature(group=DATA_GROUP)
def calibrate(
    model: keras.Model | PathLike,
    data: Any,
    *,
    target_recall: Mapping[str, float] | None = None,
    verbose: bool = True,
    **settings: Any,
) -> keras.Model:
    """Calibrate the probabilities of a model that you trained with `fit`, and fit its thresholds and `unfamiliarity`.

    Call it after the last `fit`, and use the model that it returns. That is `model` itself, changed in place, if it
    ends in a `Classification` layer, as every builder's does. The results are saved and exported with the model.

    Args:
        model: A trained Keras model, or the path of one.
        data: Anything that `train` accepts, with images that `fit` did not train on. If it has splits, as
            `(training, validation)` has, the validation split calibrates, or else the test split. The training
            split then shows `unfamiliarity` what is familiar, which makes that score more precise. A directory
            without splits is split as `image_batches` does by default.
        target_recall: The recall to fit a class's threshold for, by class name.
        verbose: Whether to log progress to standard error.
        **settings: Those of the data.

    >>> model = build_mpnin((16, 16, 3), 3, blocks=[Block((8, 8)), Block((8,))])
    >>> model.compile(ConvMuon(0.02), "sparse_categorical_crossentropy")
    >>> history = model.fit(x[:24], y[:24], batch_size=8, epochs=15, verbose=0)
    >>> model = calibrate(model, (x[24:], y[24:]), verbose=False)
    >>> load(model).unfamiliarity(x).shape
    (48,)
    """
    target_recall = None if target_recall is None else parse_target_recall(target_recall)
    network = ensure_output_layer(model) if isinstance(model, keras.Model) else load_network(model)
    structure = ModelStructure(network)
    if has_probability_activation(structure.head[-1].operation):
        raise NINError("The model has an activation before its `Classification` layer. Move the activation into that.")
    original_spec, original_weights = structure.spec, network.get_weights()
    try:
        with use_full_precision():
            _calibrate_network(network, data, settings, target_recall, verbose)
    except BaseException:
        structure.output_layer.spec = original_spec
        network.set_weights(original_weights)
        raise
    return model if getattr(model, "network", None) is network else network  # `DeepSupervision` wraps its network


def _calibrate_network(
    network: keras.Model,
    data: Any,
    settings: Mapping[str, Any],
    target_recall: Mapping[str, float] | None,
    verbose: bool,
) -> None:
    structure, classifier = ModelStructure(network), load(network)
    manifest = build_manifest(data, parse_label_options(settings), classifier.task)
    log_message(format_summary(summarize_manifest(manifest), max_class_count=0), verbose)
    height, width, channel_count = classifier.input_shape
    image_rule = structure.spec.image_rule or manifest.image_rule
    dataset = assign_groups(
        load_data(manifest, (height, width), channel_count, verbose, image_rule or classifier.image_rule)
    )

    # `fit` may have trained on these files through `image_batches`, whose split is held out in either case.
    uses_default_split = dataset.kind == "folder" and not dataset.splits.held_out_name
    splits = (prepare_splits(dataset, DEFAULT_VALIDATION_FRACTION) if uses_default_split else dataset).splits
    holdout_split = next(split for split in ("validation", "test", "train") if split in splits)
    holdout_indices = np.random.default_rng(0).permutation(splits[holdout_split])[:MAX_VALIDATION_CALIBRATION_SAMPLES]
    training_indices = splits["train"] if "train" in splits and holdout_split != "train" else holdout_indices[:0]
    if len(holdout_indices) < MIN_CALIBRATION_SAMPLES:
        raise NINError(f"Calibration needs {MIN_CALIBRATION_SAMPLES} images or more. Received {len(holdout_indices)}.")
    log_message(f"Calibrating on {len(holdout_indices):,} images, which `fit` must not have trained on.", verbose)

    task, labels = align_labels(classifier, dataset, holdout_indices)
    outputs = np.concatenate(list(map(classifier.predict, dataset.images.iterate_batches(holdout_indices))))
    check_predictions(network, classifier, task, dataset, holdout_indices, labels, outputs)
    _, holdout_labels = align_labels(classifier, dataset, holdout_indices, classifier.task)
    model_labels = np.zeros((len(dataset.labels), *holdout_labels.shape[1:]), holdout_labels.dtype)
    model_labels[holdout_indices] = holdout_labels
    targets = Targets(get_task(classifier.task.name), model_labels, classifier.class_names)

    remove_balance_offsets(structure)
    spec = replace(structure.spec, image_rule=image_rule, task=get_deployed_spec(network, structure).task)
    for loader in filter(is_loader, get_split_loaders(data).values()):
        spec = complete_spec_from_loader(spec, loader)
    if (
        not spec.has_class_names
        and dataset.targets.has_class_names
        and len(dataset.class_names) == len(spec.class_names)
    ):
        order = np.argsort(map_class_indices(classifier, dataset, holdout_indices, task))
        spec = replace(spec, class_names=tuple(dataset.class_names[index] for index in order), has_class_names=True)
    structure.output_layer.spec = spec
    features = extract_features(network, dataset, holdout_indices, training_indices)
    # `fit` may have weighted uneven classes, so their offsets are fitted too.
    class_counts = targets.count_classes(holdout_indices)
    is_imbalanced = class_counts.all() and class_counts.max() > 2 * class_counts.min()
    balance_offsets = np.zeros(len(class_counts), "float32") if is_imbalanced else None
    texture_limits = measure_texture(dataset, features.sample_indices)
    fit_postprocessing(
        network, replace(dataset, targets=targets), features, texture_limits, balance_offsets, target_recall
    )
    if len(training_indices) and not uses_default_split:
        image_sets = (ImageHashes.from_dataset(dataset, training_indices),)
        # `fit` may have seen other images too, so the record is incomplete.
        record = TrainingRecord(image_sets, is_complete=False, weights_digest=compute_weights_digest(network))
        structure.output_layer.assets[TRAINING_RECORD_FILE] = record.serialize()
