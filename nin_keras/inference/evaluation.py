"""Scoring a model on labeled images."""

from dataclasses import replace
from typing import Any

import numpy as np

from nin_keras.config.settings import DATA_GROUP
from nin_keras.config.signatures import expand_settings_signature
from nin_keras.data.dataset import Dataset
from nin_keras.data.options import LabelOptions, parse_label_options
from nin_keras.data.sources import (
    build_manifest,
    get_recorded_source,
    load_data,
    resolve_label_options,
)
from nin_keras.data.splits import assign_groups, prepare_splits, restore_evaluation_splits
from nin_keras.data.summary import format_summary, summarize_audit, summarize_manifest
from nin_keras.data.training_record import find_training_record
from nin_keras.errors import NINError
from nin_keras.inference.class_order import map_class_indices, remove_unknown_classes
from nin_keras.inference.classifier import Classifier, check_top_k
from nin_keras.inference.comparison import compare_evaluations
from nin_keras.inference.loading import load
from nin_keras.inference.predictions import evaluate_samples
from nin_keras.runs.directory import Run, find_training_run
from nin_keras.runs.records import Comparison, Evaluation
from nin_keras.utils.console import log_message


@expand_settings_signature(group=DATA_GROUP)
def evaluate(
    model: Any,
    data: Any = None,
    verbose: bool = False,
    runtime: str | None = None,
    *,
    top_k: int | None = None,
    compare_to: Any = None,
    **settings: Any,
) -> Evaluation:
    """Score anything that `load` opens on the data's held-out split: test, else validation.

    Args:
        model: Anything that `load` opens.
        data: Anything that `train` takes. With none, or the data that the model was trained on, the split is the
            run's own. Data with no split is scored whole.
        verbose: Show progress on standard error.
        runtime: `"onnx"` or `"keras"`, as in `load`.
        top_k: Adds `top_k_accuracy`: how often the class is among this many highest-ranked ones.
        compare_to: Another model, such as the previous version. It adds `comparison`, which is on those of the
            images that neither model has seen, and whose classes both have.
        **settings: Those of the data.

    Returns:
        An `Evaluation`: `accuracy`, its 95% `interval`, the `baseline` of guessing, `balanced_accuracy`, `per_class`,
        `calibration_error`, the `tradeoff` at each threshold, for several labels `mean_average_precision`,
        and more. `held_out` says whether the model has never seen the scored images, or is None if that is unknown.

    >>> scores = evaluate("runs/photos")
    >>> scores["split"], scores["count"], scores["held_out"]
    ('validation', 24, True)
    """
    check_top_k(top_k)
    classifier = load(model, runtime=runtime)
    other_classifier = None if compare_to is None else load(compare_to)
    run = find_training_run(model, classifier.facts["weights"])
    dataset, is_held_out = load_evaluation_data(model, classifier, run, data, parse_label_options(settings), verbose)
    dataset, unknown_classes = remove_unknown_classes(classifier, assign_groups(dataset))
    split = dataset.splits.held_out_name
    sample_indices = dataset.splits[split or "train"]
    scope = f"the {'held-out ' if is_held_out else ''}{split} split" if split else "all"
    log_message(
        [f"Scoring {scope} of {dataset.title} ({len(sample_indices):,} images).", *summarize_audit(dataset)], verbose
    )
    if is_held_out is None:
        log_message(
            "It is unknown whether these images were held out: not all the model's training images are recorded."
        )
    results = evaluate_samples(classifier, dataset, sample_indices, verbose)
    evaluation: Any = {
        "task": results.task.name,
        **results.compute_scores(),
        **results.evaluator.compute_details(),
        "split": split or "all",
        "held_out": is_held_out,
        "unreadable": {entry.name: entry.reason for entry in dataset.audit if entry.kind == "unreadable"},
        "unknown_classes": unknown_classes,
    }
    if top_k:
        evaluation["top_k_accuracy"] = results.evaluator.compute_top_k_accuracy(top_k)
    if other_classifier:
        evaluation["comparison"] = _compare_models(
            [model, compare_to], [classifier, other_classifier], dataset, verbose
        )
    return evaluation


def _compare_models(models: list[Any], classifiers: list[Classifier], dataset: Dataset, verbose: bool) -> Comparison:
    """Compare two `models`, which were loaded as `classifiers`, on the scored split of `dataset`."""
    classifier, other_classifier = classifiers
    if classifier.task.name != other_classifier.task.name:
        raise NINError(f"The models' tasks differ: {classifier.task.name} and {other_classifier.task.name}.")
    split = dataset.splits.held_out_name or "train"
    dataset, _ = remove_unknown_classes(other_classifier, dataset)
    is_seen, is_held_out = np.zeros(len(dataset.labels), bool), True
    for model, loaded in zip(models, classifiers, strict=True):
        weights_digest = loaded.facts["weights"]
        record = find_training_record(model, find_training_run(model, weights_digest), weights_digest)
        is_seen |= record.match_samples(dataset)
        is_held_out &= record.is_complete
    get_group_ids = dataset.splits.get_group_ids
    sample_indices = dataset.splits[split]
    sample_indices = sample_indices[~np.isin(get_group_ids(sample_indices), get_group_ids(np.flatnonzero(is_seen)))]
    if not len(sample_indices):
        raise NINError("One of the models was trained on each of these images. Pass DATA that neither has seen.")

    def decode_for(loaded: Classifier) -> Dataset:
        height, width, channel_count = loaded.input_shape
        images = dataset.resize((height, width), loaded.image_rule, verbose).images
        return replace(dataset, images=replace(images, channel_count=channel_count))

    pairs = [(loaded, decode_for(loaded)) for loaded in classifiers]
    results, other_results = (evaluate_samples(*pair, sample_indices, verbose) for pair in pairs)
    # A class has one name in the comparison, also if one model has only a number for it.
    class_names = [list(loaded.class_names) for loaded in classifiers]
    class_indices = [map_class_indices(*pair, sample_indices, results.task) for pair in pairs]
    for index, other_index in zip(*class_indices, strict=True):
        if min(index, other_index) >= 0:
            name = min(class_names[0][index], class_names[1][other_index], key=str.isdecimal)
            class_names[0][index] = class_names[1][other_index] = name
    return compare_evaluations(results, class_names[0], other_results, class_names[1], is_held_out or None)


def load_evaluation_data(
    model: Any, classifier: Classifier, run: Run | None, data: Any, options: LabelOptions, verbose: bool
) -> tuple[Dataset, bool | None]:
    """Decode `data` as the model requires. If it is the run's own data, restore the run's splits.

    Args:
        model: What `classifier` was loaded from.
        classifier: The model to evaluate.
        run: The run that trained it, if that is known.
        data: A DATA argument, or None for the run's data.
        options: The user's data settings. For the run's own data, they apply on top of the run's.
        verbose: Whether to show progress.

    Returns:
        The dataset, and whether the images to score were held out from the model, or None if that is unknown.
    """
    if data is None:
        if run is None:
            raise NINError("The run that trained this model cannot be found, so its data is unknown. Pass the data.")
        data = get_recorded_source(run.record)
    manifest = build_manifest(data, resolve_label_options(data, options, run), classifier.task)
    log_message(format_summary(summarize_manifest(manifest), max_class_count=0), verbose)
    height, width, channel_count = classifier.input_shape
    dataset = load_data(manifest, (height, width), channel_count, verbose, classifier.image_rule)

    split_hashes = run and run.read_split_hashes()
    has_same_images = run and dataset.images.compute_content_hash() == run.record["data"]["content"]
    has_same_source = run and dataset.source == run.record["data"]["source"] and dataset.kind != "arrays"
    if run and has_same_images and not split_hashes:  # repeat the split, and trust it if it has the run's fingerprint
        split_again = prepare_splits(dataset, run.settings.validation_fraction or 0)
        return (
            (split_again, True)
            if split_again.compute_fingerprint() == run.record["data"]["fingerprint"]
            else (dataset, None)
        )

    training_record = find_training_record(model, run, classifier.facts["weights"])
    is_trained_on, is_held_out = training_record.match_samples(dataset), training_record.is_complete or None
    if not split_hashes or not (has_same_images or has_same_source):
        trained_count = is_trained_on[dataset.splits[dataset.splits.held_out_name or "train"]].sum()
        if trained_count:
            log_message(f"Note: the model was trained on {trained_count:,} of these images, so the score is too high.")
        return dataset, False if trained_count else is_held_out
    if not has_same_images:
        log_message("The data has changed since training. Images that the model was trained on are skipped.", verbose)
    dataset = restore_evaluation_splits(dataset, split_hashes, is_trained_on)
    if not dataset.splits.held_out_name:
        raise NINError(f"None of the run's held-out images is still in {dataset.source}. Pass other data.")
    return dataset, is_held_out
