"""Fitting the thresholds of an export for `target_recall`."""

import numpy as np

from nin_keras.config.model_spec import ModelSpec
from nin_keras.data.splits import assign_groups
from nin_keras.data.training_record import find_training_record
from nin_keras.errors import NINError
from nin_keras.exporters.exporting import ExportJob
from nin_keras.inference.class_order import align_labels
from nin_keras.inference.classifier import Classifier
from nin_keras.inference.evaluation import load_evaluation_data
from nin_keras.tasks.operating_point import THRESHOLD_SAMPLES_FILE, ThresholdSamples, fit_operating_point

MAX_SAMPLES = 10_000
REMEDY = "Pass new images as --data, or train with --target-recall, which reserves enough."


def fit_export_thresholds(spec: ModelSpec, classifier: Classifier, job: ExportJob) -> tuple[ModelSpec, bool]:
    """Return `spec` with thresholds for the job's `target_recall`, and whether they were fitted to the job's data."""
    assert job.target_recall
    samples = data_samples = None if job.data is None else _predict_unseen_samples(classifier, job)
    if samples is None:
        run = job.run if job.run and job.run.record.get("weights") == classifier.facts["weights"] else None
        if run is None or not (run.path / THRESHOLD_SAMPLES_FILE).is_file():
            raise NINError(f"`target_recall` needs images that the model is neither trained nor scored on. {REMEDY}")
        samples = ThresholdSamples.deserialize((run.path / THRESHOLD_SAMPLES_FILE).read_bytes())
    return fit_operating_point(spec, classifier.task.name, samples, job.target_recall, REMEDY), data_samples is not None


def _predict_unseen_samples(classifier: Classifier, job: ExportJob) -> ThresholdSamples | None:
    """Return the results on the images of `job.data` that the model has not seen, outside any split that scores it."""
    dataset, _ = load_evaluation_data(job.model_path, classifier, job.run, job.data, job.label_options, verbose=False)
    dataset = assign_groups(dataset)
    splits = dataset.splits
    is_seen = find_training_record(job.model_path, job.run, classifier.facts["weights"]).match_samples(dataset)
    # A run is scored on its held-out split. Any other model may have been trained on a training split beside one.
    if job.run:
        scored_hashes = (job.run.read_split_hashes() or {}).get(job.run.record["held_out"], [])
        is_seen |= np.isin(dataset.images.source_hashes, np.array(scored_hashes, "uint64"))
        split = "validation" if {"validation", "test"} <= splits.keys() else "train"
    else:
        split = next(split for split in ("validation", "test", "train") if split in splits)
    candidates = dataset.select_balanced_indices(split, MAX_SAMPLES) if split in splits else np.zeros(0, "int64")
    sample_indices = candidates[
        ~np.isin(splits.get_group_ids(candidates), splits.get_group_ids(np.flatnonzero(is_seen)))
    ]
    if not len(sample_indices):
        return None
    _, labels = align_labels(classifier, dataset, sample_indices, classifier.task)
    probabilities = np.concatenate(list(map(classifier.predict, dataset.images.iterate_batches(sample_indices))))
    return ThresholdSamples(probabilities, labels, splits.get_group_ids(sample_indices))
