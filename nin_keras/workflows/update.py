"""`update`: a new version of a run on a backbone, from its stored features, new images and corrected labels."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from nin_keras.config.settings import DATA_GROUP, parse_target_recall
from nin_keras.config.signatures import expand_settings_signature
from nin_keras.data.corrections import apply_corrections
from nin_keras.data.feature_set import FEATURES_FILE, FeatureSet, get_user_group_ids
from nin_keras.data.options import LabelOptions, parse_label_options
from nin_keras.data.sources import build_manifest, get_source_paths, is_imbalanced, load_data, resolve_label_options
from nin_keras.data.summary import format_summary, summarize_audit, summarize_manifest
from nin_keras.data.training_record import ImageHashes, TrainingRecord, find_training_record
from nin_keras.errors import NINError
from nin_keras.images.image_rule import ImageRule
from nin_keras.inference.classifier import Classifier
from nin_keras.inference.comparison import compare_evaluations, format_changes
from nin_keras.inference.loading import load
from nin_keras.inference.predictions import SampleEvaluation
from nin_keras.models.folding import get_spec_task
from nin_keras.models.structure import ModelStructure
from nin_keras.models.transfer import load_network, replace_head
from nin_keras.report.page import write_report
from nin_keras.runs.directory import Run, locate_model, resolve_model_path
from nin_keras.runs.records import Comparison, UpdateRecord
from nin_keras.training.linear_probe import (
    MAX_STORED_SAMPLES,
    MIN_ACCUMULATION_SAMPLES,
    RidgeStatistics,
    apply_class_layers,
    fit_class_layers,
    split_by_head_input,
)
from nin_keras.training.postprocessing import (
    MAX_PROBE_HOLDOUT,
    PROBE_BALANCE_EXPONENT,
    CalibrationFeatures,
    compute_balance_offsets,
    compute_probe_weights,
    fit_postprocessing,
    measure_texture,
    order_probe_samples,
)
from nin_keras.uncertainty.ood import OOD_STATISTICS_FILE, OODStatistics, TextureLimits
from nin_keras.utils.console import log_message
from nin_keras.utils.files import PathLike, lock_directory
from nin_keras.utils.precision import use_full_precision
from nin_keras.utils.processes import claim_backend
from nin_keras.workflows.finishing import embed_views, save_model
from nin_keras.workflows.label_issues import find_cross_validated_issues, write_label_issues
from nin_keras.workflows.new_images import merge_classes, relabel_stored_images, split_new_images
from nin_keras.workflows.run_directory import check_empty_directory, choose_run_directory, write_data_records


@dataclass(frozen=True)
class _Samples:
    """What an update fits the head to, and what it must know of the images behind those features."""

    feature_set: FeatureSet
    training_record: TrainingRecord
    texture_limits: TextureLimits


@expand_settings_signature(group=DATA_GROUP)
def update(
    run: PathLike,
    data: Any = None,
    out: PathLike | None = None,
    *,
    corrections: PathLike | None = None,
    target_recall: Mapping[str, float] | None = None,
    verbose: bool = True,
    **settings: Any,
) -> Run:
    """Add images or classes to a run on a backbone, or correct its labels, and return the result as a new `Run`.

    Only the head is fitted again, from the features that the run has stored, so its images are not needed. They keep
    their split, and its classes keep their indices. The last entry of `record["updates"]` compares the two runs.

    Args:
        run: A finished run on a backbone. It is not changed.
        data: The images to add, in any form that `train` accepts. One that the run has takes its label from here.
        out: The new run directory. Defaults to a new directory under `runs/`.
        corrections: A table with the columns `name` and `label`, such as an edited `suspects.csv`.
        target_recall: The recall to fit a class's threshold for, by class name. Defaults to that of `run`.
        verbose: Whether to log progress to standard error.
        **settings: Those of the data.

    >>> first = train("photos", "runs/first", backbone="mobilenetv4", image_size=32, epochs=0, verbose=False)
    >>> gray_images = {"x_train": x[:5, :, :, [0, 0, 0]], "y_train": [0] * 5, "class_names": ["gray"]}
    >>> load(update(first, gray_images, "runs/second", verbose=False)).class_names
    ['blue', 'green', 'red', 'gray']
    """
    options, parent = parse_label_options(settings), _open_parent_run(run)
    if data is None and corrections is None:
        raise NINError("There is nothing to update. Pass DATA with new images, --corrections, or both.")
    if out is not None:
        check_empty_directory(Path(out).expanduser())
    if target_recall is not None:
        parent.record["settings"]["target_recall"] = parse_target_recall(target_recall)  # in memory only
    claim_backend()
    parent_structure, stored_features = ModelStructure(network := load_network(parent)), FeatureSet.open(parent)
    statistics = OODStatistics.deserialize(parent_structure.output_layer.assets[OOD_STATISTICS_FILE])
    samples = _Samples(
        stored_features,
        find_training_record(parent, parent, parent.record["weights"]),
        TextureLimits(statistics.least_contrast, statistics.most_roughness),
    )
    if data is not None:
        samples = _add_images(samples, parent, data, options, verbose)
    if corrections is not None:
        samples = replace(samples, feature_set=apply_corrections(samples.feature_set, Path(corrections).expanduser()))
    feature_set = samples.feature_set
    changes = _summarize_changes(parent, stored_features, feature_set)
    log_message(format_changes(changes), verbose)

    record = copy.deepcopy(parent.record)
    if "balance" not in record["request"] and "balance" not in feature_set.task.settings.unsupported:
        record["settings"]["balance"] = is_imbalanced(feature_set)
    with use_full_precision():
        spec = parent_structure.spec
        network = replace_head(
            network,
            feature_set.class_names,
            parent_structure.input_shape,
            spec.image_rule or ImageRule(),
            feature_set.task,
        )
        structure = ModelStructure(network)
        probe_features = _fit_head(structure, feature_set, record["settings"]["balance"])
        threshold_samples = fit_postprocessing(
            network,
            feature_set,
            _add_validation_features(structure, feature_set, probe_features),
            samples.texture_limits,
            compute_balance_offsets(feature_set, PROBE_BALANCE_EXPONENT) if record["settings"]["balance"] else None,
            parent.settings.target_recall,
        )
        changes["comparison"] = _compare_with_parent(structure, parent_structure, samples)
        record["updates"] = [*record.get("updates", []), changes]
        new_run = Run(choose_run_directory(out, parent.path), record)
        with lock_directory(new_run.path):
            check_empty_directory(new_run.path)
            classifier = save_model(new_run, network, samples.training_record, threshold_samples)
            _write_results(new_run, parent, structure, classifier, feature_set, probe_features)
    return new_run


def _open_parent_run(run: PathLike) -> Run:
    parent = Run.open(resolve_model_path(run))
    locate_model(parent)  # raises if the run has not finished
    if not (parent.path / FEATURES_FILE).is_file():
        raise NINError(
            f"{parent.path} has no {FEATURES_FILE}, which this version writes for a run on a backbone with at most "
            f"{MAX_STORED_SAMPLES:,} images. Train on all the images instead, with --init for a quicker start."
        )
    return parent


def _add_images(samples: _Samples, parent: Run, data: Any, options: LabelOptions, verbose: bool) -> _Samples:
    classifier, task = load(parent), samples.feature_set.task
    options = replace(resolve_label_options(data, options, parent), task=task.name)
    if get_source_paths(data) and not (options.group_pattern or options.group_column):
        options = replace(options, group_pattern=parent.settings.group_pattern)
    manifest = build_manifest(data, options, task)
    if manifest.user_group_ids is None and get_user_group_ids(samples.feature_set).any():
        raise NINError(
            f"{parent.path} has named groups, so the new images need them too. Set --group-column or --group-pattern. "
            "If each image is its own group, set --group-pattern '.+'."
        )
    log_message(format_summary(summarize_manifest(manifest)), verbose)
    height, width, channel_count = classifier.input_shape
    dataset = load_data(manifest, (height, width), channel_count, verbose, classifier.image_rule)
    feature_set, dataset = merge_classes(samples.feature_set, dataset)
    feature_set = relabel_stored_images(feature_set, dataset)
    dataset = split_new_images(dataset, feature_set, samples.training_record, parent.settings)
    log_message(summarize_audit(dataset), verbose)
    feature_set = replace(feature_set, audit=dataset.audit)
    if not dataset.splits:
        return replace(samples, feature_set=feature_set)

    sample_indices = dataset.splits.all_indices
    features = embed_views(classifier, dataset, sample_indices, parent.settings.flip, verbose)
    added = FeatureSet.from_dataset(dataset, sample_indices, features)
    stored_names = set(feature_set.names)  # a table of corrections must be able to tell all images apart
    prefix = f"update-{len(parent.record.get('updates', [])) + 1}/"
    added = replace(added, names=[prefix + name if name in stored_names else name for name in added.names])
    samples = replace(samples, feature_set=feature_set.append(added))
    if "train" not in dataset.splits:
        return samples
    training_indices = dataset.splits["train"]
    min_contrasts, max_roughnesses = zip(
        samples.texture_limits, measure_texture(dataset, training_indices), strict=True
    )
    return replace(
        samples,
        training_record=samples.training_record.merge(
            TrainingRecord((ImageHashes.from_dataset(dataset, training_indices),))
        ),
        texture_limits=TextureLimits(min(min_contrasts), max(max_roughnesses)),
    )


def _summarize_changes(parent: Run, stored_features: FeatureSet, feature_set: FeatureSet) -> UpdateRecord:
    """Raise `NINError` if nothing has changed, or if a class has no training image."""
    stored_count, added_classes = (
        len(stored_features.names),
        feature_set.class_names[len(stored_features.class_names) :],
    )
    is_changed = stored_features.add_classes(added_classes).find_changed_labels(feature_set.labels[:stored_count])
    if len(feature_set.names) == stored_count and not is_changed.any():
        raise NINError(f"There is nothing to update: {parent.path} has all these images, or copies of them.")
    counts = feature_set.targets.count_classes(feature_set.splits["train"])
    if not counts.all():
        raise NINError(
            f"The class {feature_set.class_names[counts.argmin()]!r} would have no training image. Add some."
        )
    return UpdateRecord(
        parent=str(parent.path.resolve()),
        parent_weights=parent.record["weights"],
        added_images=len(feature_set.names) - stored_count,
        added_classes=added_classes,
        corrected_labels=int(is_changed.sum()),
        comparison=None,
    )


def _fit_head(structure: ModelStructure, feature_set: FeatureSet, balance: bool) -> CalibrationFeatures:
    """Fit the linear probe, and return its cross-validated results."""
    task, statistics = feature_set.task, RidgeStatistics()
    sample_indices, fold_ids = order_probe_samples(feature_set)
    weights = compute_probe_weights(feature_set, sample_indices, balance)
    for start in range(0, len(sample_indices), MIN_ACCUMULATION_SAMPLES):
        batch = slice(start, start + MIN_ACCUMULATION_SAMPLES)
        targets = task.encode_targets(
            feature_set.targets.get_batch(sample_indices[batch]), len(feature_set.class_names)
        )
        statistics.add_batch(feature_set.features[sample_indices[batch]].astype("float32"), targets, weights[batch])
    result = fit_class_layers(structure, statistics, task, fold_ids)
    holdout_count = min(len(feature_set.splits.calibration_holdout), MAX_PROBE_HOLDOUT)
    return CalibrationFeatures(
        sample_indices[: len(result.logits)], holdout_count, result.logits, result.pooled_features
    )


def _add_validation_features(
    structure: ModelStructure, feature_set: FeatureSet, probe_features: CalibrationFeatures
) -> CalibrationFeatures:
    """Return `probe_features`, after those of the validation samples if these calibrate the model."""
    sample_indices = feature_set.splits.calibration_indices
    if probe_features.holdout_count or not len(sample_indices):
        return probe_features
    features = feature_set.features[sample_indices, 0].astype("float32")
    pooled_features = split_by_head_input(features, [maps.shape[-1] for maps in structure.head_inputs], axis=1)
    logits = apply_class_layers(structure, features)
    return CalibrationFeatures(sample_indices, len(sample_indices), logits, pooled_features).append(probe_features)


def _evaluate_features(
    structure: ModelStructure, feature_set: FeatureSet, sample_indices: np.ndarray
) -> SampleEvaluation:
    """Score the head of `structure` on samples of its classes, which are the first classes of `feature_set`."""
    task, class_names = get_spec_task(structure.spec), structure.spec.class_names
    class_indices = np.arange(len(feature_set.class_names))
    class_indices[len(class_names) :] = -1
    evaluator = task.create_evaluator(class_names)
    evaluator.update(
        task.remap_labels(feature_set.labels[sample_indices], class_indices, len(class_names)),
        task.apply_activation(apply_class_layers(structure, feature_set.features[sample_indices, 0])),
    )
    return SampleEvaluation(task, evaluator, feature_set, sample_indices)


def _compare_with_parent(
    structure: ModelStructure, parent_structure: ModelStructure, samples: _Samples
) -> Comparison | None:
    """Compare the two heads on the held-out samples of the parent's classes."""
    feature_set, parent_names = samples.feature_set, parent_structure.spec.class_names
    is_parent_class = np.arange(len(feature_set.class_names)) < len(parent_names)
    labels, is_scorable = feature_set.task.remove_classes(feature_set.labels, is_parent_class)
    sample_indices = feature_set.splits[feature_set.splits.held_out_name or ""]
    if not len(sample_indices := sample_indices[is_scorable[sample_indices]]):
        return None
    feature_set = replace(feature_set, targets=replace(feature_set.targets, labels=labels))
    results, parent_results = (
        _evaluate_features(head, feature_set, sample_indices) for head in (structure, parent_structure)
    )
    is_held_out = samples.training_record.is_complete or None
    return compare_evaluations(results, feature_set.class_names, parent_results, parent_names, is_held_out)


def _write_results(
    run: Run,
    parent: Run,
    structure: ModelStructure,
    classifier: Classifier,
    feature_set: FeatureSet,
    probe_features: CalibrationFeatures,
) -> None:
    """`run.json` is written last, since it marks the directory as a run."""
    feature_set.save(run.path)
    is_labeled = feature_set.source_hashes != 0
    labeled = feature_set.replace_splits(
        {split: members[is_labeled[members]] for split, members in feature_set.splits.items()}
    )
    write_data_records(run, labeled, feature_set.source_hashes, (parent.read_split_hashes() or {}).get("inherited", []))
    evaluations = {
        split: _evaluate_features(structure, labeled, sample_indices)
        for split, sample_indices in labeled.splits.items()
        if split != "train"
    }
    run.record["class_names"], run.record["data"]["split"] = feature_set.class_names, labeled.splits.sizes
    run.record["parameters"], run.record["multiply_adds"] = (
        structure.count_parameters(),
        structure.count_multiply_adds(),
    )
    run.record["scores"] = {split: evaluation.compute_scores() for split, evaluation in evaluations.items()}
    label_issues = []
    if (min_margin := feature_set.task.label_error_margin) is not None:
        candidates = labeled.splits["train"][~feature_set.is_corrected[labeled.splits["train"]]]
        label_issues = find_cross_validated_issues(labeled, candidates, probe_features, min_margin)
        write_label_issues(run.path / "suspects.csv", labeled, label_issues)
    write_report(run, [], classifier, evaluations[run.record["held_out"]], label_issues)
    run.save()
