"""Training as a list of phases. `run_phases` is the one loop, for `train` and for the pre-training callback."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import keras
import numpy as np

from nin_keras.config.backbones import CUSTOM_BACKBONE
from nin_keras.config.settings import Settings
from nin_keras.models.structure import ModelStructure
from nin_keras.models.supervision import DeepSupervision
from nin_keras.tasks.base import Task
from nin_keras.training.hard_example_mining import HardExampleSampler
from nin_keras.training.linear_probe import Batch, LinearProbeResult, fit_linear_probe
from nin_keras.training.monitoring import ProgressLogger, TerminateOnFailure
from nin_keras.training.muon import ConvMuon
from nin_keras.training.optimizers import PaperSGD, WarmUpAndDecay, compile_for_logits, create_paper_schedule
from nin_keras.training.stages import BackboneFineTuning, Stage, list_stages
from nin_keras.training.training_model import SpatialAnnotationModel
from nin_keras.utils.console import create_progress_bar, log_message

FINE_TUNING = "fine-tune"
FINE_TUNING_LOGIT_SCALE = 0.1
History = dict[str, list[float]]


class FitInputs(NamedTuple):
    """`arguments` are those of Keras's `fit` that hold the data.

    `sampler` selects each epoch's samples. `chance_level` is the training accuracy at which the phase counts as stuck.
    """

    arguments: dict[str, Any]
    callbacks: Sequence[keras.callbacks.Callback]
    sampler: HardExampleSampler | None = None
    chance_level: float | None = None


class ProbeInputs(NamedTuple):
    """Unaugmented batches, and each sample's cross-validation fold. By default each sample is its own fold."""

    batches: Iterable[Batch]
    fold_ids: np.ndarray | None = None


class TrainingSession(ABC):
    """Supplies the phases with their data, and stores their results.

    Args:
        model: The model to train. A `FitPhase` without a stage needs one that returns logits.
        task: Provides the loss and the metric.
        jit_compile: Whether to compile each step with XLA.
        verbose: Whether to show progress.
    """

    def __init__(self, model: keras.Model, task: Task, jit_compile: bool, verbose: bool) -> None:
        self.model = model
        self.task = task
        self.jit_compile = jit_compile
        self.verbose = verbose
        self.initial_weights: list[np.ndarray] = model.get_weights()

    @abstractmethod
    def prepare_fit(self, phase: "FitPhase") -> FitInputs: ...

    @abstractmethod
    def prepare_probe(self, phase: "LinearProbePhase") -> ProbeInputs: ...

    @abstractmethod
    def get_validation_arguments(self) -> dict[str, Any] | None:
        """Return the arguments of Keras's `evaluate` that hold the validation data, or None if there is none."""

    def compile_evaluation_model(self, settings: Settings) -> keras.Model:
        """Return a compiled model that shares the layers of `model`, and returns its logits."""
        structure = ModelStructure(self.model)
        model = structure.build_model(end=structure.logits)
        compile_for_logits(model, keras.optimizers.SGD(), self.task, settings.label_smoothing, self.jit_compile)
        return model

    def begin_phase(self, phase: "Phase", position: int) -> bool:
        """Return whether the phase at `position` in the list has anything left to do."""
        return True

    def end_probe(self, phase: "LinearProbePhase", result: LinearProbeResult, logs: dict[str, float]) -> None:  # noqa: B027
        """Receive a fitted probe."""

    def should_pause_after(self, phase: "Phase") -> bool:
        return False


@dataclass(frozen=True, kw_only=True)
class Phase(ABC):
    """A part of training. `name` is its key in the history and in checkpoints, and `title` is shown to the user."""

    name: str
    title: str
    settings: Settings
    epochs: int
    steps_per_epoch: int | None  # None if the length of the data is unknown

    @abstractmethod
    def run(self, session: TrainingSession) -> History: ...


@dataclass(frozen=True, kw_only=True)
class FitPhase(Phase):
    """One call of Keras's `fit`.

    Args:
        stage: The part of the model that is trained. The default is all of it.
        seed_offset: Makes the order of the batches differ between phases.
        follows_probe: Whether the head was fitted by a linear probe just before.
        companion_loss: Turns on deep supervision.
        create_optimizer: Replaces the optimizer that the settings describe.
    """

    stage: Stage | BackboneFineTuning | None = None
    seed_offset: int = 0
    follows_probe: bool = False
    companion_loss: str | None = None
    create_optimizer: Callable[[], keras.optimizers.Optimizer] | None = None

    def run(self, session: TrainingSession) -> History:
        task, inputs = session.task, session.prepare_fit(self)
        if self.follows_probe and not inputs.arguments.get("initial_epoch"):
            # The linear probe was fitted on uncropped images and produces large logits. Scale it down, so that its
            # errors on random crops do not send large gradients into the pretrained backbone.
            for weight in ModelStructure(session.model).get_class_weights():
                weight.assign(weight * FINE_TUNING_LOGIT_SCALE)
        with self.stage.build_phase_model(session.model) if self.stage else nullcontext(session.model) as model:
            optimizer = self.create_optimizer() if self.create_optimizer else self._create_default_optimizer(model)
            if self.companion_loss:
                decay_steps = self.epochs * (self.steps_per_epoch or 1)
                model = DeepSupervision(model, self.companion_loss, decay_steps=decay_steps, activation=task.activation)
            if task.has_spatial_annotations:
                model = SpatialAnnotationModel(model, task)
            metrics = [inputs.sampler.loss_tracker] if inputs.sampler else []
            compile_for_logits(model, optimizer, task, self.settings.label_smoothing, session.jit_compile, metrics)
            model.optimizer.build(model.trainable_variables)  # now, so that a callback can restore it
            callbacks = [
                *([inputs.sampler] if inputs.sampler else []),  # first, since it corrects the logged accuracy
                TerminateOnFailure(self.title, inputs.chance_level, self.settings.batch_size or 1, self.epochs),
                ProgressLogger(self.title, self.settings.batch_size or None, session.verbose, self.epochs),
                *inputs.callbacks,
            ]
            return model.fit(**{"epochs": self.epochs, **inputs.arguments}, callbacks=callbacks, verbose=0).history

    def _create_default_optimizer(self, model: keras.Model) -> keras.optimizers.Optimizer:
        structure, peak_rate = ModelStructure(model), self.settings.learning_rate
        total_steps, class_weights = self.epochs * (self.steps_per_epoch or 0), structure.get_class_weights()
        if self.settings.optimizer == "sgd":
            return PaperSGD(create_paper_schedule(peak_rate, total_steps), class_weights)
        # If the number of steps is unknown, the rate stays constant, near the mean of the decay.
        learning_rate = WarmUpAndDecay(peak_rate, total_steps) if total_steps else peak_rate / 3
        # A backbone's kernels have arbitrary scales, so they too take steps in proportion to their norm.
        is_backbone = isinstance(self.stage, BackboneFineTuning)
        relative_kernels = model.trainable_weights if is_backbone else structure.get_normalized_kernels()
        optimizer = ConvMuon(learning_rate, adam_ratio=self.settings.adam_ratio)
        return optimizer.set_parameter_groups(class_weights, relative_kernels)


@dataclass(frozen=True, kw_only=True)
class LinearProbePhase(Phase):
    """Fits the head on a frozen backbone by ridge regression.

    Args:
        interpolation_weight: The fraction of the change since the pretrained weights that is kept before the fit.
    """

    interpolation_weight: float = 1.0

    def run(self, session: TrainingSession) -> History:
        start_time, image_count = time.perf_counter(), 0
        model, metric_name, inputs = session.model, session.task.primary_metric.name, session.prepare_probe(self)
        if self.interpolation_weight < 1:
            pairs = zip(session.initial_weights, model.get_weights(), strict=True)
            model.set_weights([initial + self.interpolation_weight * (tuned - initial) for initial, tuned in pairs])

        def iterate_with_progress() -> Iterator[Batch]:
            nonlocal image_count
            with create_progress_bar(self.title, self.steps_per_epoch, session.verbose, unit=" batches") as bar:
                for batch in inputs.batches:
                    yield batch
                    image_count += len(batch[0])
                    bar.update()

        result = fit_linear_probe(
            model, iterate_with_progress(), session.task, self.settings.flip, self.settings.precision, inputs.fold_ids
        )
        logs = {"loss": result.loss, metric_name: result.metric_value}
        logs |= {"images": image_count, "seconds": time.perf_counter() - start_time}
        if validation_arguments := session.get_validation_arguments():
            evaluation_model = session.compile_evaluation_model(self.settings)
            metrics = evaluation_model.evaluate(**validation_arguments, verbose=0, return_dict=True)
            logs |= {f"val_{name}": value for name, value in metrics.items()}
        session.end_probe(self, result, logs)
        # Images of one scene can fall in several folds, so the validation score is preferred.
        summary = f"training {metric_name} {result.metric_value:.4f} by cross-validation"
        if "val_loss" in logs:
            summary = f"validation {metric_name} {logs[f'val_{metric_name}']:.4f}, loss {logs['val_loss']:.4f}"
        log_message(f"{self.title}: {summary} ({logs['seconds']:.1f} s)", session.verbose)
        return {name: [value] for name, value in logs.items()}


def run_phases(phases: Sequence[Phase], session: TrainingSession) -> dict[str, History]:
    """Run the phases in order, and return the history of each one that ran, by name."""
    histories = {}
    for position, phase in enumerate(phases):
        if session.begin_phase(phase, position):
            histories[phase.name] = phase.run(session)
        if session.should_pause_after(phase):
            break
    return histories


def create_phases(
    structure: ModelStructure, settings: Settings, steps_per_epoch: int | None, fine_tuning_steps: int | None
) -> list[Phase]:
    """Return the phases of a network. `fine_tuning_steps` is less than `steps_per_epoch` if samples are skipped."""
    fine_tuning = FitPhase(
        name=FINE_TUNING,
        title=FINE_TUNING if settings.pretrain_epochs else "train",
        settings=settings,
        epochs=settings.epochs,
        steps_per_epoch=fine_tuning_steps,
        companion_loss=settings.companion_loss,
    )
    if settings.backbone:
        return _create_backbone_phases(fine_tuning, steps_per_epoch)
    return [*_create_stage_phases(structure, settings, steps_per_epoch), *([fine_tuning] if settings.epochs else [])]


def _create_stage_phases(structure: ModelStructure, settings: Settings, steps_per_epoch: int | None) -> list[Phase]:
    """Return a phase per pre-training stage. A fraction of an epoch becomes one short epoch."""
    if not settings.pretrain_epochs:
        return []
    epochs = math.ceil(settings.pretrain_epochs)
    stages = list_stages(structure, settings.pretraining, settings.head_grid)
    return [
        FitPhase(
            name=stage.name,
            title=f"pre-train {number}/{len(stages)} {stage.name}",
            settings=settings,
            epochs=epochs,
            steps_per_epoch=steps_per_epoch and math.ceil(steps_per_epoch * settings.pretrain_epochs / epochs),
            stage=stage,
            seed_offset=number,
        )
        for number, stage in enumerate(stages, start=1)
    ]


def _create_backbone_phases(fine_tuning: FitPhase, steps_per_epoch: int | None) -> list[Phase]:
    """Return a linear probe, fine-tuning of the backbone's top, and a second probe on the changed features."""
    settings = fine_tuning.settings
    stage = BackboneFineTuning(settings.tuned_share or 0.0, unfreeze=settings.backbone != CUSTOM_BACKBONE)
    fine_tuning = replace(fine_tuning, stage=stage)
    if not settings.pretrain_epochs:
        return [fine_tuning] if settings.epochs else []
    first_probe = LinearProbePhase(
        name="head", title="head", settings=settings, epochs=1, steps_per_epoch=steps_per_epoch
    )
    if not settings.epochs:
        return [first_probe]
    second_probe = replace(first_probe, name="head again", title="head again", interpolation_weight=settings.kept_share)
    return [first_probe, replace(fine_tuning, follows_probe=True), second_probe]
