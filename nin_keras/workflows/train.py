"""`train`: training a classifier and writing its run directory."""

import os
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import Any

import keras
import numpy as np

from nin_keras.config.backbones import CUSTOM_BACKBONE
from nin_keras.config.settings import normalize_overrides
from nin_keras.config.signatures import expand_settings_signature
from nin_keras.data.dataset import Dataset
from nin_keras.data.feature_set import FeatureSet
from nin_keras.data.manifest import Manifest
from nin_keras.data.options import LabelOptions
from nin_keras.data.sources import build_manifest, get_recorded_options, get_recorded_source
from nin_keras.data.summary import format_dataset_shape, format_summary, summarize_audit, summarize_manifest
from nin_keras.errors import NINError
from nin_keras.exporters.onnx import write_run_model
from nin_keras.inference.classifier import Classifier
from nin_keras.inference.predictions import SampleEvaluation, evaluate_samples
from nin_keras.inference.runtimes.onnx import open_run_model
from nin_keras.models.structure import ModelStructure, get_output_layer
from nin_keras.models.transfer import load_network
from nin_keras.runs.directory import KERAS_MODEL_FILE, Run
from nin_keras.runs.migrations import migrate_model_spec
from nin_keras.training import devices
from nin_keras.training.building import build_network
from nin_keras.training.linear_probe import MAX_STORED_SAMPLES
from nin_keras.training.postprocessing import order_probe_samples
from nin_keras.training.trainer import Trainer
from nin_keras.utils.console import log_message
from nin_keras.utils.files import PathLike, lock_directory
from nin_keras.utils.precision import use_full_precision
from nin_keras.utils.processes import claim_backend
from nin_keras.workflows.finishing import embed_views, save_model
from nin_keras.workflows.label_issues import find_label_issues, write_label_issues
from nin_keras.workflows.plan import Plan, create_plan, restore_plan
from nin_keras.workflows.run_directory import (
    check_same_settings,
    choose_run_directory,
    create_run_record,
    find_resumable_run,
    get_initial_model_path,
    start_run,
    update_device_record,
    write_training_inputs,
)


@expand_settings_signature()
def train(
    data: Any = None,
    out: PathLike | None = None,
    *,
    resume: bool = False,
    until_epoch: int | None = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    report: bool = True,
    tensorboard: bool = False,
    verbose: bool = True,
    **settings: Any,
) -> Run:
    """Pre-train, fine-tune, evaluate and save a classifier, and return its `Run`.

    Args:
        data: A directory, a zip file, a label table, or a list of those; an `.npz` file, or a dict with the same
            keys; a TFDS dataset name; an `(images, labels)` pair of arrays, or two such pairs for the training and
            test splits; a `tf.data.Dataset` or `PyDataset`, or a tuple of those for the training, validation and test
            splits, or a dict of them by split. Defaults to the built-in sample dataset.
        out: The run directory. Defaults to a new directory under `runs/`. An existing run is never overwritten.
        resume: Whether to continue the run in `out` from its last completed epoch. If there is none, a run starts.
        until_epoch: The fine-tuning epoch to pause after. The model is not evaluated or saved until the run resumes.
        callbacks: Keras callbacks for the fine-tuning phase. Their `model` outputs logits.
        report: Whether to write `report.html` and `suspects.csv`.
        tensorboard: Whether to write TensorBoard logs under `out/tensorboard`.
        verbose: Whether to log progress to standard error.
        **settings: The fields of `Settings`.

    >>> run = train("photos", "runs/mine", flip=True, epochs=4, width=0.25, pretrain_epochs=0, verbose=False)
    >>> load(run).labels("new.jpg")
    ['red']
    """
    overrides = normalize_overrides(settings)
    is_chief, process_count = devices.is_chief(), devices.get_process_rank()[1]
    verbose = verbose and is_chief
    if out is None and process_count > 1:
        raise NINError("Set the same --out for every process, on a shared file system.")

    claim_backend()
    with ExitStack() as locks, use_full_precision(), devices.report_out_of_memory():
        run = find_resumable_run(out, data, resume or not is_chief)
        if run and "updates" in run.record and not run.complete:
            raise NINError(f"{run.path} is from `nin update`, so it has no training to resume. Repeat that update.")
        if run:
            check_same_settings(run, overrides)
            if is_chief and run.complete:
                _restore_onnx_model(run)
                if data is None:  # there is no data to compare with the run's
                    log_message(f"The run in {run.path} is already finished.", verbose)
                    return run
            elif is_chief:
                locks.enter_context(lock_directory(run.path))
                run = Run.open(run.path)  # as its last writer left it
        source = get_recorded_source(run.record) if run and data is None else data
        manifest = build_manifest(source, get_recorded_options(run) if run else LabelOptions.from_settings(overrides))
        summary = summarize_manifest(manifest)
        log_message(format_summary(summary), verbose and not isinstance(source, Manifest))
        plan = restore_plan(manifest, run, overrides, verbose) if run else create_plan(manifest, overrides, verbose)
        if run and run.complete:
            log_message(f"The run in {run.path} is already finished.", verbose)
            return run

        network = _create_initial_network(plan, run)
        with devices.use_all_devices():
            device = devices.describe_device(plan.settings.precision)
            _log_run_summary(plan, network, device, verbose)
            if run:
                log_message(f"Resuming {run.path}", verbose)
                if is_chief and not run.finished:
                    update_device_record(run, plan.settings, device, verbose)
            else:
                record = create_run_record(plan.dataset, summary, plan.settings, overrides, network, device)
                run = Run(choose_run_directory(out, data), record)
                log_message(f"Starting {run.path}", verbose)
                if is_chief:
                    locks.enter_context(lock_directory(run.path))
                    start_run(run)
            if is_chief:
                write_training_inputs(
                    run, plan.dataset, plan.previously_trained_hashes, plan.parent_record, plan.soft_targets, network
                )
            trainer = Trainer(
                network, plan.build_training_dataset(), plan.settings, run.path, callbacks, tensorboard, verbose
            )
            trainer.fit(until_epoch)
        if is_chief and until_epoch is None:
            threshold_samples = trainer.finalize_network()
            classifier = save_model(run, network, plan.build_training_record(), threshold_samples)
            _score_and_report(run, trainer, plan.dataset, classifier, report, verbose)
    return run


def _create_initial_network(plan: Plan, run: Run | None) -> keras.Model:
    devices.enable_compilation_cache()
    keras.utils.set_random_seed(plan.settings.seed)
    if run is None or not get_initial_model_path(run).is_file():
        return build_network(plan.settings, plan.dataset)
    network = load_network(get_initial_model_path(run))
    output_layer = get_output_layer(network)
    output_layer.spec = migrate_model_spec(output_layer.spec, run.record)
    return network


def _log_run_summary(plan: Plan, network: keras.Model, device: str, verbose: bool) -> None:
    settings, dataset, structure = plan.settings, plan.dataset, ModelStructure(network)
    if settings.batch_size % (replica_count := devices.count_replicas()):
        raise NINError(f"This run's batch of {settings.batch_size} does not divide among {replica_count} devices.")
    name = f"{network.name} {settings.preset}" if settings.preset and not settings.blocks else network.name
    if backbone := structure.spec.backbone:
        name = f"{network.name} on {'a custom backbone' if backbone == CUSTOM_BACKBONE else backbone}"
    log_message([f"Device: {device}", f"Images: {format_dataset_shape(dataset)}", *summarize_audit(dataset)], verbose)
    log_message(f"Model: {name}, {structure.count_parameters():,} parameters", verbose)
    if settings.calibration_fraction and not len(dataset.splits.calibration_indices):
        log_message(
            "No training image can be reserved for calibration, so the probabilities may be inaccurate.", verbose
        )


def _restore_onnx_model(run: Run) -> None:
    """Write the `model.onnx` of a complete run, if it is missing or does not match `model.keras`."""
    keras_path = run.path / KERAS_MODEL_FILE
    if keras.backend.backend() != "tensorflow" or not os.access(run.path, os.W_OK):
        return
    try:
        open_run_model(keras_path)
    except NINError:
        with lock_directory(run.path):
            write_run_model(load_network(keras_path), keras_path)


def _score_and_report(
    run: Run, trainer: Trainer, dataset: Dataset, classifier: Classifier, report: bool, verbose: bool
) -> None:
    """`run.json` is written last, since its scores mark the run as finished."""
    history, held_out_name = trainer.checkpoint.history, dataset.splits.held_out_name or ""
    stores_features = bool(trainer.settings.backbone) and len(trainer.dataset.splits.all_indices) <= MAX_STORED_SAMPLES
    evaluations = {
        split: evaluate_samples(classifier, dataset, indices, verbose, embed=stores_features)
        for split, indices in dataset.splits.items()
        if split != "train"
    }
    if stores_features:
        _collect_features(trainer, classifier, evaluations.values(), verbose).save(run.path)
    trainer.checkpoint.write_history()
    run.record["task"], run.record["held_out"] = dataset.task.name, held_out_name
    run.record["seconds"] = round(sum(epoch["seconds"] for epoch in history), 2)
    run.record["scores"] = {split: evaluation.compute_scores() for split, evaluation in evaluations.items()}
    if report:
        from nin_keras.report.page import write_report

        label_issues = []
        if (min_margin := dataset.task.label_error_margin) is not None:
            candidates = np.setdiff1d(dataset.splits["train"], trainer.get_correct_indices())
            label_issues = find_label_issues(
                classifier, dataset, candidates, trainer.read_frozen_features(), min_margin, verbose
            )
            write_label_issues(run.path / "suspects.csv", dataset, label_issues)
        write_report(run, history, classifier, evaluations[held_out_name], label_issues)
    run.save()


def _collect_features(
    trainer: Trainer, classifier: Classifier, evaluations: Collection[SampleEvaluation], verbose: bool
) -> FeatureSet:
    """Return the features of every split. A final linear probe has already computed those of the training images."""
    training_indices, _ = order_probe_samples(trainer.dataset)
    features = trainer.view_features
    if features is None:
        features = embed_views(classifier, trainer.dataset, training_indices, trainer.settings.flip, verbose)
    embeddings = [evaluation.embeddings for evaluation in evaluations if evaluation.embeddings is not None]
    held_out_features = np.concatenate(embeddings, dtype="float16")
    return FeatureSet.from_dataset(
        trainer.dataset,
        np.concatenate([training_indices, *(evaluation.sample_indices for evaluation in evaluations)]),
        np.concatenate([features, held_out_features[:, None].repeat(features.shape[1], axis=1)]),
    )
