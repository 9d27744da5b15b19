"""Planning a run: decoding and splitting its data, running any teacher, and resolving its settings."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nin_keras.config.networks import NETWORKS
from nin_keras.config.recipes import RECIPES
from nin_keras.config.resolution import Hardware, InitialModel, resolve_settings
from nin_keras.config.settings import AUGMENTATION_GROUP, Settings, get_setting_names
from nin_keras.data.dataset import Dataset
from nin_keras.data.manifest import Manifest
from nin_keras.data.sources import adopt_model_spec, load_data, name_numbered_classes, profile_data
from nin_keras.data.splits import (
    apply_stored_splits,
    extend_calibration_holdout,
    prepare_splits,
    split_calibration_holdout,
)
from nin_keras.data.training_record import ImageHashes, TrainingRecord, find_training_record
from nin_keras.errors import NINError
from nin_keras.images.image_rule import ImageRule
from nin_keras.inference.classifier import Classifier
from nin_keras.inference.loading import load
from nin_keras.models.structure import ModelStructure, compute_weights_digest
from nin_keras.models.transfer import load_network
from nin_keras.runs.directory import Run, find_run, is_run_directory, resolve_model_path
from nin_keras.tasks.class_labels import CLASS_LIMIT
from nin_keras.tasks.operating_point import check_sample_count, count_required_samples, get_target_indices
from nin_keras.training import devices
from nin_keras.training.building import build_architecture
from nin_keras.training.distillation import (
    SoftTargets,
    apply_soft_targets,
    compute_soft_targets,
    load_unlabeled_dataset,
)
from nin_keras.training.memory_estimation import MemoryEstimate
from nin_keras.training.stages import is_trained
from nin_keras.utils.console import log_message
from nin_keras.utils.names import format_names
from nin_keras.workflows.run_directory import check_same_data, get_soft_targets_path, read_parent_record


@dataclass(frozen=True)
class Plan:
    """What a run trains on, and how.

    Args:
        dataset: The labeled images, split.
        settings: The resolved settings.
        parent_record: The images that the `init` and `teacher` models were trained on.
        previously_trained_hashes: The source hashes of those that are in `dataset`.
        unlabeled: The unlabeled images, if there are any.
        soft_targets: The teacher's targets, if there is a teacher.
        hardware: What `settings` were fitted to.
        initial_model: What `settings` inherited from `init`.
    """

    dataset: Dataset
    settings: Settings
    parent_record: TrainingRecord
    previously_trained_hashes: list[int]
    unlabeled: Dataset | None = None
    soft_targets: SoftTargets | None = None
    hardware: Hardware = field(default_factory=Hardware)
    initial_model: InitialModel | None = None

    def build_training_dataset(self) -> Dataset:
        return (
            apply_soft_targets(self.dataset, self.unlabeled, self.soft_targets) if self.soft_targets else self.dataset
        )

    def build_training_record(self) -> TrainingRecord:
        """Return the record to store in the trained model."""
        image_sets = [ImageHashes.from_dataset(self.dataset, self.dataset.splits["train"])]
        if self.unlabeled and self.soft_targets:
            is_used = np.isin(self.unlabeled.images.source_hashes, self.soft_targets.unlabeled_hashes)
            image_sets.append(ImageHashes.from_dataset(self.unlabeled, np.flatnonzero(is_used)))
        return self.parent_record.merge(TrainingRecord(tuple(image_sets)))


def create_plan(manifest: Manifest, overrides: dict[str, Any], verbose: bool = False) -> Plan:
    """Return the plan of a new run. Each step takes the settings that it needs from the data as it stands by then."""
    initial_model, init_record, model_channel_count = None, TrainingRecord(), None
    if "init" in overrides:
        initial_network = load_network(overrides["init"])
        structure = ModelStructure(initial_network)
        manifest = adopt_model_spec(manifest, structure.spec) if hasattr(overrides["init"], "layers") else manifest
        initial_model = _describe_initial_model(overrides["init"], structure, manifest, verbose)
        if initial_model.is_trained:
            init_record = _find_parent_record(overrides["init"], compute_weights_digest(initial_network))
        model_channel_count = structure.input_shape[2]

    def resolve_for_data(data: Manifest, hardware: Hardware | None = None, **decided: Any) -> Settings:
        return resolve_settings(overrides | decided, profile_data(data), hardware or Hardware(), initial_model)

    # Check that the network fits in memory before decoding, which takes time and disk space.
    settings = resolve_for_data(manifest)
    memory = _estimate_memory(settings, manifest, model_channel_count or 3)
    fixed_batch_size = overrides.get("batch_size") or RECIPES[settings.recipe].get("batch_size")
    memory.compute_max_batch_size(fixed_batch_size)
    # A grayscale model is widened for color data, but an RGB model keeps its three channels.
    dataset = load_data(manifest, settings.image_size, 3 if model_channel_count == 3 else None, verbose)

    teacher = _load_teacher(settings.teacher) if settings.teacher else None
    teacher_record = (
        _find_parent_record(overrides["teacher"], teacher.facts["weights"]) if teacher else TrainingRecord()
    )
    parent_record = init_record.merge(teacher_record)
    previously_trained_hashes = _list_previously_trained(dataset, parent_record)

    if "validation" in dataset.splits and "validation_fraction" in overrides:
        log_message("The data has its own validation split, so validation_fraction is not used.", verbose)
    validation_fraction = resolve_for_data(dataset).validation_fraction or 0.0
    dataset = prepare_splits(dataset, validation_fraction, previously_trained_hashes)
    if not dataset.splits.held_out_name:
        raise NINError(
            "Nothing is held out to score the model on. Pass a test split, or a validation_fraction above 0."
        )
    settings = resolve_for_data(dataset)
    dataset = _split_calibration_holdout(dataset, settings, init_record)

    hardware = _detect_hardware(memory.compute_max_batch_size(fixed_batch_size))
    plan = Plan(
        dataset, settings, parent_record, previously_trained_hashes, hardware=hardware, initial_model=initial_model
    )
    if teacher:
        unlabeled = load_unlabeled_dataset(settings.unlabelled, dataset, verbose)
        plan = replace(
            plan, unlabeled=unlabeled, soft_targets=compute_soft_targets(teacher, dataset, unlabeled, verbose)
        )
    decided = {"validation_fraction": validation_fraction, "calibration_fraction": settings.calibration_fraction}
    return replace(plan, settings=resolve_for_data(plan.build_training_dataset(), hardware, **decided))


def restore_plan(manifest: Manifest, run: Run, overrides: dict[str, Any], verbose: bool) -> Plan:
    """Return the plan of a run that has started. Raise `NINError` if its data has changed."""
    height, width, channel_count = run.record["input_shape"]
    manifest = name_numbered_classes(manifest, run.record["class_names"])
    dataset = load_data(manifest, (height, width), channel_count, verbose, ImageRule(**run.record["reading"]))
    split_hashes, parent_record = run.read_split_hashes(), read_parent_record(run)
    previously_trained_hashes = _list_previously_trained(dataset, parent_record)
    validation_fraction = 0 if split_hashes else run.settings.validation_fraction or 0
    dataset = prepare_splits(dataset, validation_fraction, previously_trained_hashes)
    if not split_hashes:  # the run stopped before it wrote them
        dataset = _split_calibration_holdout(dataset, run.settings, parent_record)
    elif dataset.images.compute_content_hash() == run.record["data"]["content"]:
        dataset = apply_stored_splits(dataset, split_hashes)
    check_same_data(run, dataset)

    # The device may have changed, and one without bfloat16 would emulate it slowly.
    precision = (run.record["request"] | overrides).get("precision") or devices.get_fastest_precision()
    settings = replace(run.settings, precision=precision)
    plan = Plan(dataset, settings, parent_record, previously_trained_hashes)
    if settings.teacher is None or run.complete:
        return plan
    unlabeled = load_unlabeled_dataset(settings.unlabelled, dataset, verbose)
    soft_targets_path = get_soft_targets_path(run)
    if soft_targets_path.is_file():
        soft_targets = SoftTargets.open(soft_targets_path)
    else:
        soft_targets = compute_soft_targets(_load_teacher(settings.teacher), dataset, unlabeled, verbose)
    return replace(plan, unlabeled=unlabeled, soft_targets=soft_targets)


def _detect_hardware(max_batch_size: int) -> Hardware:
    with devices.use_all_devices():
        has_accelerator = bool(devices.list_accelerators())
        return Hardware(devices.get_fastest_precision(), has_accelerator, devices.count_replicas(), max_batch_size)


def _estimate_memory(settings: Settings, manifest: Manifest, channel_count: int) -> MemoryEstimate:
    """An invalid number of classes is clipped, since `prepare_splits` reports that more clearly."""
    assert settings.image_size
    input_shape, task = (*settings.image_size, channel_count), manifest.task
    class_count = min(max(len(manifest.class_names), task.min_class_count), CLASS_LIMIT)
    return MemoryEstimate.from_builder(lambda: build_architecture(settings, input_shape, class_count, task))


def _describe_initial_model(init: Any, structure: ModelStructure, manifest: Manifest, verbose: bool) -> InitialModel:
    spec, run = structure.spec, find_run(init)
    if spec.has_class_names and (dropped_names := sorted(set(spec.class_names) - set(manifest.class_names))):
        init_name = getattr(init, "name", init)
        log_message(
            f"The data is missing these classes of {init_name}, so they are dropped: {format_names(dropped_names)}.",
            verbose,
        )
    if not spec.network_settings:  # no builder has described it, so the graph must
        is_other_network = structure.name in NETWORKS and "batch_norm" not in NETWORKS[structure.name].options
        has_batch_norm = bool(structure.get_normalized_kernels())
        spec = replace(
            spec, network_settings={"model": structure.name} if is_other_network else {"batch_norm": has_batch_norm}
        )
    if not is_trained(structure, has_backbone=spec.backbone is not None):
        has_stages = structure.blocks and spec.network_settings.get("batch_norm")
        model_name = structure.name if structure.name in NETWORKS else "mpnin" if has_stages else "nin"
        spec = replace(spec, network_settings={"model": model_name, **spec.network_settings})
        return InitialModel(spec, is_trained=False)
    if manifest.targets.has_class_names and not spec.has_class_names:
        log_message("Note: the model has no class names to match with the data's, so its class layer starts anew.")
    augmentation_names = get_setting_names(AUGMENTATION_GROUP) - {"shrink"}
    return InitialModel(spec, {name: run.record["settings"][name] for name in augmentation_names} if run else {})


def _load_teacher(teacher: str) -> Classifier:
    can_use_accelerator = devices.list_accelerators() and is_run_directory(resolve_model_path(teacher))
    return load(teacher, runtime="keras" if can_use_accelerator else None)


def _find_parent_record(model: Any, weights_digest: str | None) -> TrainingRecord:
    record = find_training_record(model, find_run(model), weights_digest)
    if not record.is_complete:
        log_message(
            f"Note: {getattr(model, 'name', model)} does not record all the images that it was trained on, so some may "
            "be in this run's score."
        )
    return record


def _list_previously_trained(
    dataset: Dataset, record: TrainingRecord, include_calibration_holdout: bool = True
) -> list[int]:
    return dataset.images.source_hashes[record.match_samples(dataset, include_calibration_holdout)].tolist()


def _split_calibration_holdout(dataset: Dataset, settings: Settings, init_record: TrainingRecord) -> Dataset:
    """An image in the calibration holdout of `init` gave no gradient, so it can calibrate this run too."""
    fitted_hashes = _list_previously_trained(dataset, init_record, include_calibration_holdout=False)
    dataset = split_calibration_holdout(dataset, settings.calibration_fraction or 0, fitted_hashes)
    if not settings.target_recall:
        return dataset
    for class_index, recall in get_target_indices(settings.target_recall, dataset.class_names, dataset.task).items():
        required_count, class_name = count_required_samples(recall), dataset.class_names[class_index]
        remedy = "Add validation images, or set --calibration-fraction to reserve training images instead."
        if len(dataset.splits.calibration_holdout) or not len(dataset.splits.calibration_indices):
            dataset = extend_calibration_holdout(dataset, class_index, required_count, fitted_hashes)
            remedy = f"Up to half of a class is reserved, so it needs {2 * required_count} training images or more."
        sample_count = dataset.targets.count_classes(dataset.splits.calibration_indices)[class_index]
        check_sample_count(class_name, recall, sample_count, remedy)
    return dataset
