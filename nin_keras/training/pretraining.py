"""Stagewise pre-training of a user's model, on data in the formats that Keras's `fit` accepts."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from nin_keras.config.resolution import choose_batch_size, resolve_pretraining_settings
from nin_keras.data.loaders import (
    complete_spec_from_loader,
    get_batch_count,
    is_infinite,
    is_loader,
    iterate_loader_batches,
)
from nin_keras.errors import NINError
from nin_keras.images.arrays import check_pixels
from nin_keras.layers import Augmentation, Classification
from nin_keras.models.structure import ModelStructure
from nin_keras.models.supervision import build_auxiliary_head, unwrap_model
from nin_keras.tasks import Task, infer_task_for_fit
from nin_keras.tasks.class_labels import convert_to_labels
from nin_keras.training.devices import report_out_of_memory, should_use_xla
from nin_keras.training.linear_probe import Batch, LinearProbeResult
from nin_keras.training.phases import (
    FitInputs,
    FitPhase,
    History,
    LinearProbePhase,
    ProbeInputs,
    TrainingSession,
    create_phases,
    run_phases,
)
from nin_keras.training.stages import DEFAULT_HEAD_GRID, is_trained, list_stages
from nin_keras.utils.console import log_message
from nin_keras.utils.precision import use_full_precision

Histories = dict[str, History]
PROBE_BATCH_SIZE = 32


@use_full_precision()
@report_out_of_memory()
def pretrain(
    model: keras.Model,
    x: Any,
    y: Any = None,
    epochs: int = 1,
    *,
    mode: str = "mlpconv",
    head_grid: int = DEFAULT_HEAD_GRID,
    batch_size: int | None = None,
    steps_per_epoch: int | None = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    validation_steps: int | None = None,
    sample_weight: Any = None,
    class_weight: Mapping[int, float] | None = None,
    optimizer: Callable[[], keras.optimizers.Optimizer] | None = None,
    callbacks: Callable[..., Sequence[keras.callbacks.Callback]] | None = None,
    verbose: bool = True,
) -> Histories:
    """Train the blocks one at a time, each under an auxiliary head and on the output of the frozen blocks before it.

    A model on a backbone has three other stages. A linear probe fits the head to the frozen backbone, the top of the
    backbone is fine-tuned together with the head, and a second linear probe fits the head again.

    A model that has trained weights is not changed. If a stage fails or is interrupted, the initial weights are
    restored.

    Args:
        model: A functional or Sequential model with `MLPConv` blocks. It need not have a head.
        x: An array of images with values in 0-255, a `tf.data.Dataset` or a `PyDataset`.
        y: Sparse, one-hot or multi-hot labels, if `x` is an array.
        epochs: The number of epochs per stage. With 0, a backbone stays frozen, and only its head is fitted.
        mode: `"mlpconv"` for a stage per block, or `"layer"` for a stage per convolution.
        head_grid: The height and width to which the auxiliary head average-pools each feature map.
        batch_size: The batch size for arrays. The default depends on the number of images.
        steps_per_epoch: Limits the number of batches per epoch. It is required for an infinite dataset.
        validation_split: The fraction at the end of the arrays that is held out, as in `fit`.
        validation_data: The data to evaluate after each epoch, as in `fit`.
        validation_steps: Limits the number of validation batches, as in `fit`.
        sample_weight: A weight for each image of the arrays. A dataset provides it as the third item of each batch.
        class_weight: A weight for each class index, as in `fit`.
        optimizer: A function that creates each stage's optimizer. The default is `ConvMuon` with a decaying
            learning rate.
        callbacks: A function that creates each stage's callbacks. If it has a parameter, it gets the stage's name, as
            in `lambda stage: [keras.callbacks.CSVLogger(f"{stage}.csv")]`.
        verbose: Whether to show each stage's progress.

    Returns:
        A dict from each stage's name to its history.

    >>> list(pretrain(build_mpnin((16, 16, 3), 3, blocks=[Block((8, 8)), Block((8,))]), x, y, verbose=False))
    ['block_1', 'block_2']
    """
    check_pretraining_arguments(x, y, epochs, optimizer, callbacks)
    model = unwrap_model(model)
    if len(ModelStructure(model).output.shape) == 4:
        model = _add_placeholder_head(model, x, y, steps_per_epoch)
    structure = ModelStructure(model)
    stages = list_stages(structure, mode)
    output_layer = next((layer for layer in structure.layers if isinstance(layer, Classification)), None)
    backbone = output_layer.spec.backbone if output_layer else None
    if sample_weight is not None and (y is None or np.size(sample_weight) != len(x)):
        raise NINError(
            "`sample_weight` requires arrays `x` and `y`, and one value per image. "
            f"Received {np.size(sample_weight)} values."
        )
    task = _infer_task(structure, x, y)
    if y is None and output_layer:
        with suppress(NINError):  # if the dataset's resize cannot be identified, `export` reports that
            output_layer.spec = complete_spec_from_loader(output_layer.spec, x)
    if is_trained(structure, has_backbone=backbone is not None):
        log_message("The model has trained weights, so it is not pre-trained again.", verbose)
        return {}

    training_count = None
    if y is None:
        batch_count = _count_loader_batches(x, steps_per_epoch)
    else:
        held_out_fraction = validation_split if validation_data is None else 0
        training_count = int(len(x) * (1 - held_out_fraction))
        batch_size = batch_size or (PROBE_BATCH_SIZE if backbone else choose_batch_size(training_count))
        batch_count = math.ceil(training_count / batch_size)
    settings = resolve_pretraining_settings(
        {"epochs": epochs, "batch_size": batch_size or 0, "pretraining": mode, "head_grid": head_grid},
        backbone,
        has_batch_norm=all(stage.block.batch_norm for stage in stages),
        class_count=structure.output.shape[-1],
        sample_count=batch_count and batch_count * (batch_size or PROBE_BATCH_SIZE),
    )
    step_count = steps_per_epoch or batch_count
    phases = [
        replace(phase, create_optimizer=optimizer) if isinstance(phase, FitPhase) else phase
        for phase in create_phases(structure, settings, step_count, step_count)
    ]
    fit_arguments = {
        "x": x,
        "y": y,
        "batch_size": batch_size,
        "steps_per_epoch": steps_per_epoch,
        "validation_split": validation_split,
        "validation_data": validation_data,
        "validation_steps": validation_steps,
        "sample_weight": sample_weight,
        "class_weight": class_weight,
        "shuffle": y is not None or isinstance(x, keras.utils.PyDataset),
    }
    session = _PretrainingSession(model, task, fit_arguments, training_count, callbacks or (lambda: []), verbose)
    try:
        with model.distribute_strategy.scope() if hasattr(model, "distribute_strategy") else nullcontext():
            return run_phases(phases, session)
    except BaseException:
        # Partly trained weights would count as trained, and the remaining stages would never run.
        model.set_weights(session.initial_weights)
        raise


class _PretrainingSession(TrainingSession):
    """Feeds the phases from the arguments of Keras's `fit`. `training_count` is None unless the data are arrays."""

    def __init__(
        self,
        model: keras.Model,
        task: Task,
        fit_arguments: dict[str, Any],
        training_count: int | None,
        create_callbacks: Callable[..., Sequence[keras.callbacks.Callback]],
        verbose: bool,
    ) -> None:
        super().__init__(model, task, should_use_xla() and model.jit_compile, verbose)
        self.fit_arguments = fit_arguments
        self.training_count = training_count
        self.create_callbacks = create_callbacks

    def prepare_fit(self, phase: FitPhase) -> FitInputs:
        return FitInputs(self.fit_arguments, self._create_stage_callbacks(phase.name))

    def get_validation_arguments(self) -> dict[str, Any] | None:
        arguments, validation_data = self.fit_arguments, self.fit_arguments["validation_data"]
        if validation_data is None and arguments["validation_split"] and self.training_count:
            validation_data = arguments["x"][self.training_count :], arguments["y"][self.training_count :]
        if validation_data is None:
            return None
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(validation_data)
        return {"x": x, "y": y, "sample_weight": sample_weight, "steps": arguments["validation_steps"]}

    def end_probe(self, phase: LinearProbePhase, result: LinearProbeResult, logs: dict[str, float]) -> None:
        """Show the probe to the stage's callbacks as one epoch."""
        model = self.compile_evaluation_model(phase.settings)
        callbacks = keras.callbacks.CallbackList(self._create_stage_callbacks(phase.name), model=model, epochs=1)
        callbacks.on_train_begin()
        callbacks.on_epoch_begin(0)
        callbacks.on_epoch_end(0, logs)
        callbacks.on_train_end(logs)

    def _create_stage_callbacks(self, stage_name: str) -> list[keras.callbacks.Callback]:
        parameters = inspect.signature(self.create_callbacks).parameters.values()
        takes_name = any(parameter.default is parameter.empty for parameter in parameters)
        return list(self.create_callbacks(stage_name) if takes_name else self.create_callbacks())

    def prepare_probe(self, phase: LinearProbePhase) -> ProbeInputs:
        if self.training_count is None:
            batches = itertools.islice(iterate_loader_batches(self.fit_arguments["x"]), phase.steps_per_epoch)
            return ProbeInputs(self._encode_batches(batches))
        return ProbeInputs(self._encode_batches(self._iterate_array_batches(self.training_count)))

    def _iterate_array_batches(self, sample_count: int) -> Iterator[Batch]:
        images, labels = np.asarray(self.fit_arguments["x"]), np.asarray(self.fit_arguments["y"])
        sample_weight = self.fit_arguments["sample_weight"]
        weights = np.ones(len(images)) if sample_weight is None else np.ravel(sample_weight)
        shuffled_indices = np.random.default_rng(0).permutation(sample_count)
        for batch_indices in np.split(shuffled_indices, range(PROBE_BATCH_SIZE, sample_count, PROBE_BATCH_SIZE)):
            yield images[batch_indices], labels[batch_indices], weights[batch_indices]

    def _encode_batches(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Convert labels to targets, apply `class_weight`, and drop the samples whose weight is 0."""
        output_count, class_weight = self.model.output_shape[-1], self.fit_arguments["class_weight"] or {}
        class_count = max(2, output_count)  # a single output is for the second of two classes
        class_weights = np.array([class_weight.get(index, 1.0) for index in range(class_count)])
        for images, labels, sample_weights in batches:
            targets = self.task.encode_targets(labels, class_count)
            image_weights = sample_weights.reshape(len(images), -1).mean(axis=1)
            weights = image_weights * class_weights[targets.argmax(axis=1)]
            if (is_used := weights > 0).any():
                yield images[is_used], targets[is_used, -output_count:], weights[is_used]


def _add_placeholder_head(model: keras.Model, x: Any, y: Any, steps_per_epoch: int | None) -> keras.Model:
    """Return a model that shares the layers of a headless `model`, and has an output for each class of the data."""
    if y is None:
        _count_loader_batches(x, steps_per_epoch)  # raises for an infinite dataset without a limit
        y = np.concatenate([labels for _, labels, _ in itertools.islice(iterate_loader_batches(x), steps_per_epoch)])
    labels = convert_to_labels(y, len(y), "y")
    class_count = np.shape(y)[-1] if np.size(y) > len(y) else max(2, int(labels.max()) + 1)
    inputs = keras.Input(model.inputs[0].shape[1:])
    logits = build_auxiliary_head(ModelStructure(model).apply(inputs), class_count, 1, "placeholder_head")
    return keras.Model(inputs, logits, name=model.name)


def _count_loader_batches(loader: Any, steps_per_epoch: int | None) -> int | None:
    """Return the number of batches in `loader`, or None if it is unknown or infinite."""
    if is_infinite(loader) and not steps_per_epoch:
        raise NINError("The dataset is infinite. Pass `steps_per_epoch=` for pre-training.")
    return get_batch_count(loader)


def check_pretraining_arguments(x: Any, y: Any, epochs: int, optimizer: Any = None, callbacks: Any = None) -> None:
    if isinstance(x, Iterator):
        raise NINError("A generator can be read only once. Pass arrays, a tf.data.Dataset or a PyDataset.")
    if (y is None) != is_loader(x):
        raise NINError("Pass images `x` with labels `y`, or only `x`: a tf.data.Dataset or PyDataset that yields both.")
    element_spec = getattr(x, "element_spec", None)
    if element_spec is not None and (not isinstance(element_spec, tuple) or element_spec[-1].shape.rank == 0):
        raise NINError(
            "As in `fit`, the dataset must yield batches of `(images, labels)` or `(images, labels, sample_weights)`. "
            "For TFDS, pass `as_supervised=True` to `tfds.load`, and call `batch` on the result."
        )
    if epochs < 0 or epochs != int(epochs):
        raise NINError(
            f"`epochs` must be a non-negative integer. Received epochs={epochs}. "
            "For a fraction of an epoch, pass `steps_per_epoch=`."
        )
    for name, factory in (("optimizer", optimizer), ("callbacks", callbacks)):
        if factory is not None and not callable(factory):
            raise NINError(
                f"`{name}` must be a function, since each stage needs a new instance. Pass `{name}=lambda: ...`."
            )


def _infer_task(structure: ModelStructure, x: Any, y: Any) -> Task:
    """Validate `x` and `y`, and return their task. It is multi-label for a sigmoid output or multi-hot labels.

    Arrays are validated in full, and a dataset by its first batch.
    """
    if y is None:
        x, y, _ = next(iterate_loader_batches(x))
    images = np.asarray(x)
    _check_image_shape(images, structure.input.shape[1:])
    expects_raw_pixels = any(not isinstance(node.operation, Augmentation) for node in structure.preprocessing)
    if expects_raw_pixels:
        check_pixels(images, "x")
    last_layer = structure.nodes[-1].operation
    activation = last_layer.spec.activation if isinstance(last_layer, Classification) else None
    output_count = structure.output.shape[-1]
    return infer_task_for_fit(convert_to_labels(y, len(images), "y", max(2, output_count)), activation, output_count)


def _check_image_shape(images: np.ndarray, expected_shape: tuple[int | None, ...]) -> None:
    """Raise `NINError` unless `images` is a batch of `expected_shape`. Grayscale images may omit the channel axis."""
    omits_channel_axis = images.ndim == 3 and expected_shape[-1] == 1
    actual_shape = (*images.shape[1:], 1) if omits_channel_axis else images.shape[1:]
    if len(actual_shape) != 3 or any(
        expected not in (None, actual) for expected, actual in zip(expected_shape, actual_shape, strict=True)
    ):
        raise NINError(
            f"The model expects batches of images of shape {expected_shape}. Received a batch of shape {images.shape}."
        )
