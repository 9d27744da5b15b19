"""The training session of a run: it feeds the phases from a `Dataset`, and saves a checkpoint after every epoch."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from nin_keras.config.resolution import count_steps_per_epoch
from nin_keras.config.settings import Settings
from nin_keras.data.dataset import Dataset
from nin_keras.models.structure import ModelStructure
from nin_keras.runs.directory import get_checkpoint_directory
from nin_keras.tasks.operating_point import ThresholdSamples
from nin_keras.training import devices
from nin_keras.training.batches import TrainingBatches, ValidationBatches
from nin_keras.training.checkpoints import Checkpoint
from nin_keras.training.hard_example_mining import HardExampleSampler
from nin_keras.training.linear_probe import Batch, LinearProbeResult
from nin_keras.training.phases import (
    FINE_TUNING,
    FitInputs,
    FitPhase,
    LinearProbePhase,
    Phase,
    ProbeInputs,
    TrainingSession,
    create_phases,
    run_phases,
)
from nin_keras.training.postprocessing import (
    PROBE_BALANCE_EXPONENT,
    CalibrationFeatures,
    compute_balance_offsets,
    compute_probe_weights,
    extract_features,
    fit_postprocessing,
    measure_texture,
    order_probe_samples,
    read_probe_features,
    write_probe_features,
)
from nin_keras.training.training_model import TrainingModel


class Trainer(TrainingSession):
    """Trains a copy of `network`, from the checkpoint in `run_directory` if there is one.

    Create it, and call `fit`, inside `devices.use_all_devices()`. `callbacks` apply to the fine-tuning phase.
    """

    def __init__(
        self,
        network: keras.Model,
        dataset: Dataset,
        settings: Settings,
        run_directory: Path,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        tensorboard: bool = False,
        verbose: bool = True,
    ) -> None:
        self.training_model = TrainingModel(network, settings)
        super().__init__(self.training_model.model, dataset.task, devices.should_use_xla(), verbose)
        self.network = network
        self.dataset = dataset
        self.settings = settings
        self.run_directory = run_directory
        self.callbacks = callbacks
        self.tensorboard = tensorboard
        self.checkpoint = Checkpoint(run_directory, self.model.variables, self.task.primary_metric.name)
        devices.check_checkpoints_match(len(self.checkpoint.history))

        sample_count = len(dataset.splits.optimization_indices)
        steps_per_epoch = count_steps_per_epoch(sample_count, settings.batch_size)
        fine_tuning_steps = count_steps_per_epoch(sample_count, settings.batch_size, settings.skip_easy)
        network_phases = create_phases(ModelStructure(self.model), settings, steps_per_epoch, fine_tuning_steps)
        self.phases = self.task.create_phases(network_phases, settings)
        self.view_features: np.ndarray | None = None  # of a final linear probe, in the order of `order_probe_samples`
        self._until_epoch: int | None = None
        self._sampler: HardExampleSampler | None = None

    def fit(self, until_epoch: int | None = None) -> None:
        """Run the remaining phases, or pause after `until_epoch` of the fine-tuning."""
        self._until_epoch = until_epoch
        run_phases(self.phases, self)

    def finalize_network(self) -> ThresholdSamples:
        """Give `network` the trained weights, and fit its calibration, thresholds and OOD statistics."""
        self.training_model.copy_weights_to_original()
        dataset, settings, features = self.dataset, self.settings, self._collect_features()
        exponent = PROBE_BALANCE_EXPONENT if isinstance(self.phases[-1], LinearProbePhase) else 1
        balance_offsets = compute_balance_offsets(dataset, exponent) if settings.balance else None
        texture_limits = measure_texture(dataset, features.sample_indices)
        return fit_postprocessing(
            self.network, dataset, features, texture_limits, balance_offsets, settings.target_recall
        )

    def read_frozen_features(self) -> CalibrationFeatures | None:
        """Return the results of an initial linear probe, from before the backbone could memorize any label."""
        first_phase = self.phases[0]
        if not isinstance(first_phase, LinearProbePhase):
            return None
        return read_probe_features(self._get_probe_path(first_phase), self.dataset)

    def get_correct_indices(self) -> np.ndarray:
        """Return the samples that training is known to have predicted correctly when it last saw them."""
        return self._sampler.get_correct_indices() if self._sampler else np.zeros(0, "int64")

    def begin_phase(self, phase: Phase, position: int) -> bool:
        keras.utils.set_random_seed(self.settings.seed + position + 1)  # for the weights of auxiliary heads
        return self.checkpoint.count_epochs(phase.name) < self._get_last_epoch(phase)

    def should_pause_after(self, phase: Phase) -> bool:
        return self._get_last_epoch(phase) < phase.epochs

    def _get_last_epoch(self, phase: Phase) -> int:
        return min(self._until_epoch or phase.epochs, phase.epochs) if phase.name == FINE_TUNING else phase.epochs

    def prepare_fit(self, phase: FitPhase) -> FitInputs:
        settings, dataset, steps_per_epoch = self.settings, self.dataset, phase.steps_per_epoch or 0
        is_fine_tuning, flips_alternately = phase.name == FINE_TUNING, settings.flip and settings.flip_in_turn
        seed = settings.seed, phase.seed_offset
        batches = TrainingBatches(
            dataset, settings.batch_size, steps_per_epoch, seed, settings.balance, flips_alternately
        )
        sampler = self._sampler = HardExampleSampler(batches) if is_fine_tuning and settings.skip_easy else None

        image_count, sampler_variables = steps_per_epoch * settings.batch_size, sampler.variables if sampler else []
        callbacks = [self.checkpoint.create_callback(phase.name, image_count, sampler_variables)]
        if not sampler:
            callbacks.append(
                keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: batches.start_epoch(epoch))
            )
        if is_fine_tuning:
            callbacks += self.callbacks
        if self.tensorboard and devices.is_chief():
            log_directory = self.run_directory / "tensorboard" / phase.name
            callbacks.append(keras.callbacks.TensorBoard(log_directory, write_graph=False))

        chance_level = None
        if settings.stop_at_chance and phase.stage is None:
            labels = dataset.labels[dataset.splits.optimization_indices]
            chance_level = self.task.compute_chance_level(labels, settings.balance)
        arguments = {
            "x": batches,
            "validation_data": self._create_validation_batches(),
            "initial_epoch": self.checkpoint.count_epochs(phase.name),
            "epochs": self._get_last_epoch(phase),
            "shuffle": False,
        }
        return FitInputs(arguments, callbacks, sampler, chance_level)

    def prepare_probe(self, phase: LinearProbePhase) -> ProbeInputs:
        """The probe also fits the calibration holdout, since cross-validation gives held-out logits for it."""
        sample_indices, fold_ids = order_probe_samples(self.dataset)
        return ProbeInputs(self._iterate_unaugmented_batches(sample_indices), fold_ids)

    def end_probe(self, phase: LinearProbePhase, result: LinearProbeResult, logs: dict[str, float]) -> None:
        self.view_features = result.view_features if phase is self.phases[-1] else None
        if devices.is_chief():
            write_probe_features(self._get_probe_path(phase), result, self.dataset)
        self.checkpoint.record_epoch({"stage": phase.name, "epoch": 1, **logs})

    def get_validation_arguments(self) -> dict[str, Any] | None:
        validation_batches = self._create_validation_batches()
        return None if validation_batches is None else {"x": validation_batches}

    def _create_validation_batches(self) -> ValidationBatches | None:
        return (
            ValidationBatches(self.dataset, self.settings.batch_size) if "validation" in self.dataset.splits else None
        )

    def _iterate_unaugmented_batches(self, sample_indices: np.ndarray) -> Iterator[Batch]:
        dataset, batch_size = self.dataset, self.settings.batch_size
        weights = compute_probe_weights(dataset, sample_indices, self.settings.balance)
        for start in range(0, len(sample_indices), batch_size):
            batch_indices = sample_indices[start : start + batch_size]
            targets = self.task.encode_targets(dataset.targets.get_batch(batch_indices), len(dataset.class_names))
            yield dataset.images.read(batch_indices), targets, weights[start : start + batch_size]

    def _get_probe_path(self, phase: Phase) -> Path:
        return get_checkpoint_directory(self.run_directory) / f"{phase.name}.npz"

    def _collect_features(self) -> CalibrationFeatures:
        """Return the trained network's features. A final linear probe has already computed most of them."""
        dataset, last_phase = self.dataset, self.phases[-1]
        calibration_indices = dataset.splits.calibration_indices
        if not isinstance(last_phase, LinearProbePhase):
            return extract_features(self.network, dataset, calibration_indices, dataset.splits.optimization_indices)
        probe_features = read_probe_features(self._get_probe_path(last_phase), dataset)
        if probe_features.holdout_count or not len(calibration_indices):
            return probe_features
        holdout_features = extract_features(self.network, dataset, calibration_indices, calibration_indices[:0])
        return holdout_features.append(probe_features)
