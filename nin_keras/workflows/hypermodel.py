"""A keras-tuner `HyperModel` whose trials are ordinary runs of `train`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import keras_tuner
from keras_tuner.errors import FailedTrialError, FatalError, FatalValueError

from nin_keras.config.backbones import NO_BACKBONE
from nin_keras.config.presets import PRESETS
from nin_keras.config.resolution import (
    DEFAULT_VALIDATION_FRACTION,
    INIT_LEARNING_RATE_FACTOR,
    apply_defaults,
    get_unsupported_options,
    requires_training_from_scratch,
    resolve_settings,
)
from nin_keras.config.settings import (
    DATA_GROUP,
    NETWORK_GROUP,
    OPTIONS,
    TYPES,
    compute_settings_hash,
    get_setting_names,
    normalize_overrides,
    validate_overrides,
)
from nin_keras.config.signatures import expand_settings_signature
from nin_keras.data.dataset import Dataset
from nin_keras.data.options import LabelOptions
from nin_keras.data.sources import build_manifest, profile_data
from nin_keras.data.splits import split_validation
from nin_keras.errors import NINError
from nin_keras.models.folding import get_spec_task
from nin_keras.models.structure import ModelStructure, get_output_layer
from nin_keras.runs.directory import Run
from nin_keras.training.building import build_network
from nin_keras.training.checkpoints import Checkpoint
from nin_keras.training.phases import FINE_TUNING
from nin_keras.training.training_model import TrainingModel
from nin_keras.workflows.plan import Plan, create_plan
from nin_keras.workflows.search_data import (
    DATA_HYPERPARAMETER,
    build_described_network,
    describe_data,
    get_fingerprint,
    parse_search_arguments,
)
from nin_keras.workflows.train import train

# A list contains choices, and a tuple is a `(low, high)` range. The default setting is always added to either.
FROM_SCRATCH_SEARCH_SPACE: dict[str, Any] = {
    "width": [0.5, 0.75, 1.0, 1.5, 2.0],
    "depth": [1, 2],
    "kernel_size": [3, 5],
    "dropout": [0.0, 0.1, 0.2],
    "pretrain_epochs": [0.0, 0.5, 1.0],
    "learning_rate": (0.02, 0.3),
    "shift": [0.0, 0.0625, 0.125],
    "cutout": [0.0, 0.25],
}
BACKBONE_SEARCH_SPACE: dict[str, Any] = {
    "learning_rate": (0.001, 0.012),
    "tuned_share": [0.15, 0.35, 0.62, 1.0],
    "crop": [0.0, 0.2, 0.4],
    "color": [0.0, 0.2],
    "label_smoothing": [0.0, 0.1, 0.2],
}
# Trials are comparable only if they have the same images and the same length, so these settings cannot be searched.
UNSEARCHABLE_SETTINGS = {
    "model",
    "recipe",
    "init",
    "image_size",
    "validation_fraction",
    "epochs",
    "blocks",
    "backbone",
    "teacher",
    "unlabelled",
    "calibration_fraction",
    "target_recall",
    *get_setting_names(DATA_GROUP),
}
SEARCHABLE_SETTINGS = OPTIONS.keys() - UNSEARCHABLE_SETTINGS
# The hyperparameter value that is equivalent to a setting of None. `kernel_size=0` keeps the preset's kernel sizes.
NONE_EQUIVALENTS = {"width": 1.0, "depth": 1, "kernel_size": 0, "dropout": 0.0}


class SearchStoppedError(NINError, FatalError):
    """An I/O error that the trial did not cause. keras-tuner stops, and reruns the trial when the search resumes."""


@expand_settings_signature()
class NINHyperModel(keras_tuner.HyperModel):
    """A search space for any keras-tuner tuner, in which each trial is a run of `train`.

    It covers the architecture, the learning rate and the augmentation, or with a backbone the fine-tuning settings.
    Trials use only the training and validation splits. A setting that is passed as an argument is fixed, and is not
    searched.

    Args:
        data: Any `data` that `train` accepts. If it has no validation split, one is taken from the training images.
            The default is the `x`, `y` and `validation_data` of the tuner's `search`, or else the built-in sample.
        space: Search ranges to add or replace, by setting name. Each is a list of choices or a `(low, high)` tuple.
            A tuple is sampled logarithmically, unless the setting is an integer or `low` is 0.
        max_parameters: Candidates with more parameters are rejected before training.
        max_multiply_adds: Candidates with more multiply-adds per image are rejected before training.
        **settings: The fields of `Settings`.

    >>> import keras_tuner
    >>> hypermodel = NINHyperModel("photos", epochs=1, pretrain_epochs=0, depth=1, space={"width": [0.125, 0.25]})
    >>> tuner = keras_tuner.RandomSearch(hypermodel, "val_accuracy", max_trials=1, directory="runs")
    >>> tuner.search(verbose=0)
    >>> hypermodel.settings_for(tuner.get_best_hyperparameters()[0])["depth"]
    1
    """

    def __init__(
        self,
        data: Any = None,
        *,
        space: Mapping[str, Any] | None = None,
        max_parameters: float | None = None,
        max_multiply_adds: float | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        self._takes_search_data = data is None
        self._search_data: tuple[Any, str] | None = None  # the `x` of `search`, and the value of `DATA_HYPERPARAMETER`
        self._requested_settings = settings
        # A range for an architecture setting, or a cost limit, implies a network that is trained from scratch.
        self._searches_architecture = bool(
            requires_training_from_scratch(space or {}) or max_parameters or max_multiply_adds
        )
        plan = self._load_data(data, settings)
        self.cost_limits = {"parameters": max_parameters, "multiply_adds": max_multiply_adds}
        self._execution_counts: Counter[tuple[str, str]] = Counter()  # by project directory and trial ID

        self.space = {
            name: self._define_hyperparameter(name, values, include_default=True)
            for name, values in self._select_default_space(
                bool(plan.initial_model and plan.initial_model.is_trained)
            ).items()
        }
        for name, values in (space or {}).items():
            self.space[name] = self._define_hyperparameter(name, values, include_default=False)

    def _load_data(self, data: Any, settings: Mapping[str, Any]) -> Plan:
        """Set the datasets, `overrides` and `default_settings`, and return the plan of a run with those settings."""
        self.overrides = normalize_overrides(settings)
        plan_overrides = (
            {"backbone": NO_BACKBONE} if self._searches_architecture and "init" not in self.overrides else {}
        )
        plan_overrides |= self.overrides
        plan = create_plan(build_manifest(data, LabelOptions.from_settings(self.overrides)), plan_overrides)

        # `final_dataset` is split as `train` would split it. `dataset`, for the trials, always has a validation split.
        self.final_dataset = self._create_final_dataset(plan.dataset)
        validation_fraction = self.overrides.get("validation_fraction", DEFAULT_VALIDATION_FRACTION)
        self.dataset = split_validation(self.final_dataset, validation_fraction, plan.previously_trained_hashes)
        if "validation" not in self.dataset.splits:
            raise NINError(
                "A search requires validation images. Pass data with a validation split, or `validation_fraction=`."
            )

        defaults = resolve_settings(plan_overrides, profile_data(self.dataset), plan.hardware, plan.initial_model)
        # A trial's score is that of its last epoch, so it needs at least one.
        self.default_settings = replace(defaults, epochs=max(1, defaults.epochs))
        if self.overrides.get("backbone") == NO_BACKBONE:
            del self.overrides["backbone"]  # every trial has an architecture setting, which implies no backbone
        elif defaults.backbone and not defaults.init:
            self.overrides["backbone"] = defaults.backbone
        return plan

    def _use_search_data(self, hp: keras_tuner.HyperParameters, *args: Any, **kwargs: Any) -> None:
        """Load the data in the arguments of `search`, unless an earlier trial has, and describe it in `hp`."""
        if not self._takes_search_data:
            raise NINError("Pass the data to NINHyperModel or to `search`, not to both.")
        data, search_settings = parse_search_arguments(*args, **kwargs)
        images = args[0] if args else kwargs["x"]
        if self._search_data is None or self._search_data[0] is not images:
            if "whitening" in self.space:
                raise NINError("To search `whitening`, pass the data to NINHyperModel.")
            settings = {name: value for name, value in search_settings.items() if value is not None}
            if not (self.default_settings.backbone or self.default_settings.init):
                settings["backbone"] = NO_BACKBONE  # the tuner already has the space of a network from scratch
            self._load_data(data, self._requested_settings | settings)
            self._search_data = images, describe_data(self.default_settings, self.dataset)
        description = self._search_data[1]
        if get_fingerprint(hp.Fixed(DATA_HYPERPARAMETER, description)) != get_fingerprint(description):
            raise NINError("This search was started on other data. Pass `overwrite=True` or another `project_name`.")

    def _create_final_dataset(self, dataset: Dataset) -> Dataset:
        """Return the dataset to train the best trial's settings on. `tune` overrides this to hold out a test split."""
        return dataset

    def _select_default_space(self, is_fine_tuning: bool) -> dict[str, Any]:
        """Return the built-in search ranges, without the settings that are fixed or unsupported."""
        defaults = self.default_settings
        fixed_names = get_setting_names(NETWORK_GROUP) if defaults.init else get_unsupported_options(defaults.model)
        if "blocks" in fixed_names:
            fixed_names.add("pretrain_epochs")
        excluded_names = fixed_names | self.overrides.keys() | self.dataset.task.settings.unsupported

        space = BACKBONE_SEARCH_SPACE if defaults.backbone else FROM_SCRATCH_SEARCH_SPACE
        if is_fine_tuning and not defaults.backbone:
            learning_rate_range = tuple(INIT_LEARNING_RATE_FACTOR * bound for bound in space["learning_rate"])
            space = {**space, "learning_rate": learning_rate_range}
        return {name: values for name, values in space.items() if name not in excluded_names}

    def _define_hyperparameter(self, name: str, values: Any, include_default: bool) -> tuple[Any, Any]:
        """Validate the choices or range `values` of the setting `name`, and return `(values, default)`.

        With `include_default`, `values` is extended to contain the default setting. Otherwise `values` is kept, and
        the default is clipped to the range or replaced by the first choice.
        """
        values = values if isinstance(values, list | tuple) else [values]
        if name not in SEARCHABLE_SETTINGS or not values or (isinstance(values, tuple) and len(values) != 2):
            raise NINError(
                f"Cannot search {name}={values!r}. Pass a list of choices or a (low, high) tuple, for any of: "
                f"{', '.join(sorted(SEARCHABLE_SETTINGS))}."
            )
        for value in values:
            apply_defaults(validate_overrides({**self.overrides, name: value}))  # raises if `value` is invalid
        default = self._get_default_value(name, fallback=values[0])

        if isinstance(values, tuple):
            low, high = values
            if include_default:
                low, high = min(low, default), max(high, default)
            clipped_default = min(max(default, low), high)
            value_type = TYPES[name]
            return (value_type(low), value_type(high)), value_type(clipped_default)

        choices = sorted({*values, default}) if include_default else values
        if any(isinstance(value, float) for value in (*choices, default)):  # keras-tuner requires a single type
            choices = [float(value) for value in choices]
            default = float(default)
        return choices, default if default in choices else choices[0]

    def _get_default_value(self, name: str, fallback: Any) -> Any:
        """Return the hyperparameter value that equals the default of the setting `name`, or else `fallback`."""
        defaults = self.default_settings
        default = getattr(defaults, name)
        if default is None:
            default = NONE_EQUIVALENTS.get(name, fallback)
        if name == "kernel_size" and not default and defaults.blocks is None and defaults.preset in PRESETS:
            kernel_sizes = {block.kernel_size for block in PRESETS[defaults.preset].blocks}
            default = kernel_sizes.pop() if len(kernel_sizes) == 1 else 0
        return default

    def settings_for(self, hp: keras_tuner.HyperParameters) -> dict[str, Any]:
        """Return the keyword arguments of `train` that reproduce a trial.

        Args:
            hp: The trial's hyperparameters.
        """
        sampled_settings = {}
        for name, (values, default) in self.space.items():
            if isinstance(values, tuple) and TYPES[name] is int:
                sampled_settings[name] = hp.Int(name, *values, default=default)
            elif isinstance(values, tuple):
                sampling = "log" if values[0] else "linear"
                sampled_settings[name] = hp.Float(name, *values, sampling=sampling, default=default)
            else:
                sampled_settings[name] = hp.Choice(name, values, default=default)
        for name in hp.values.keys() - self.space.keys():  # from the tuner's `hyperparameters` argument
            if name in SEARCHABLE_SETTINGS - self.overrides.keys():
                sampled_settings[name] = hp.values[name]
            elif not name.startswith("tuner/"):
                raise NINError(
                    f"The tuner's hyperparameter {name!r} cannot be applied. It must be a setting that is not fixed in "
                    f"NINHyperModel, and one of: {', '.join(sorted(SEARCHABLE_SETTINGS))}."
                )
        if sampled_settings.get("kernel_size") == 0:
            del sampled_settings["kernel_size"]
        return {**self.overrides, **sampled_settings}

    def build(self, hp: keras_tuner.HyperParameters) -> keras.Model:
        """Return a trial's compiled, untrained model.

        Args:
            hp: The trial's hyperparameters.
        """
        overrides = self.settings_for(hp)
        apply_defaults(validate_overrides(overrides))  # raises if the network does not support one of the settings
        settings = replace(self.default_settings, **overrides)
        if description := hp.values.get(DATA_HYPERPARAMETER):
            model = build_described_network(settings, description)
        else:
            model = build_network(settings, self.dataset)
        model.compile("adam", **get_spec_task(get_output_layer(model).spec).get_compile_arguments())
        return model

    @property
    def objective(self) -> keras_tuner.Objective:
        """The task's primary metric on the validation split, with its direction."""
        metric = self.dataset.task.primary_metric
        return keras_tuner.Objective(f"val_{metric.name}", "max" if metric.higher_is_better else "min")

    def find_exceeded_limit(self, costs: Mapping[str, float]) -> str | None:
        """Return a message if a candidate exceeds `max_parameters` or `max_multiply_adds`, and otherwise None.

        Args:
            costs: The candidate's `"parameters"` and `"multiply_adds"`.
        """
        for name, limit in self.cost_limits.items():
            if limit is not None and costs[name] > limit:
                return f"Rejected before training: {costs[name]:,.0f} {name}, over the limit of {limit:,.0f}."
        return None

    def get_run_directory(self, project_directory: str, hp: keras_tuner.HyperParameters, execution: int = 0) -> Path:
        """Return a trial's run directory.

        Its name is a hash of the settings, so a trial that Hyperband promotes resumes from its checkpoint.

        Args:
            project_directory: The tuner's `project_dir`.
            hp: The trial's hyperparameters.
            execution: The index of the execution, if the tuner has several `executions_per_trial`.
        """
        settings_hash = compute_settings_hash(self.settings_for(hp))
        directory_name = f"{settings_hash}-{execution}" if execution else settings_hash
        return Path(project_directory) / "runs" / directory_name

    def run_trial(
        self,
        hp: keras_tuner.HyperParameters,
        costs: Mapping[str, float],
        run_directory: Path,
        epochs: int,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        execution: int = 0,
    ) -> dict[str, float]:
        """Train one candidate, and return its costs and the metrics of its last epoch. `tune` and `fit` call this.

        Args:
            hp: The trial's hyperparameters.
            costs: The candidate's `"parameters"` and `"multiply_adds"`.
            run_directory: The directory of the run to start or resume.
            epochs: The length of the learning-rate schedule. Hyperband pauses it early, at `hp["tuner/epochs"]`.
            callbacks: Keras callbacks to pass to `train`.
            execution: The index of the execution, which is added to the seed.

        Raises:
            FailedTrialError: If `costs` exceed a limit.
        """
        if message := self.find_exceeded_limit(costs):
            raise FailedTrialError(message)
        overrides = {**self.settings_for(hp), "epochs": epochs}
        if execution:
            overrides["seed"] = overrides.get("seed", self.default_settings.seed) + execution
        until_epoch = hp.values.get("tuner/epochs", epochs)
        try:
            train(
                self.dataset,
                run_directory,
                resume=True,
                until_epoch=until_epoch,
                callbacks=callbacks,
                verbose=False,
                **overrides,
            )
        except (OSError, NINError) as error:
            if isinstance(error, OSError) or isinstance(error.__cause__, OSError):
                raise SearchStoppedError(f"The search stopped: {error}. Run it again to resume.") from error
            raise
        checkpoint = Checkpoint(run_directory)
        metric_name = self.dataset.task.primary_metric.name
        last_epoch: Any = checkpoint.history[-1]
        return {
            **{name: last_epoch[name] for name in ("loss", metric_name, "val_loss", f"val_{metric_name}")},
            "epochs": checkpoint.count_epochs(FINE_TUNING),
            "seconds": sum(epoch["seconds"] for epoch in checkpoint.history),
            **costs,
        }

    def fit(
        self,
        hp: keras_tuner.HyperParameters,
        model: keras.Model,
        *args: Any,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        epochs: int | None = None,
        initial_epoch: int = 0,
        verbose: Any = 0,
        **kwargs: Any,
    ) -> dict[str, float]:
        """Run one execution of a trial, and return its metrics. Each further execution uses the next seed.

        Args:
            hp: The trial's hyperparameters.
            model: The model from `build`. The trained weights are copied into it.
            *args: The `x` and `y` of `search`, if the constructor got no data.
            callbacks: The user's callbacks, followed by the tuner's.
            epochs: The number of epochs. Defaults to the `epochs` setting.
            initial_epoch: Ignored, because a promoted trial resumes from its checkpoint.
            verbose: Ignored.
            **kwargs: Any of `x`, `y`, `validation_data`, `validation_split` and `batch_size`, as in Keras's `fit`.
        """
        if args or kwargs:
            try:
                self._use_search_data(hp, *args, **kwargs)
            except NINError as error:  # every other trial would fail in the same way
                raise FatalValueError(str(error)) from error
            model = self.build(hp)
        # A tuner appends its callbacks to the user's. The first of them references the tuner and the trial.
        has_tuner = [isinstance(getattr(callback, "tuner", None), keras_tuner.Tuner) for callback in callbacks]
        user_callback_count = has_tuner.index(True)
        user_callbacks, tuner_callbacks = callbacks[:user_callback_count], callbacks[user_callback_count:]
        tuner, trial = tuner_callbacks[0].tuner, tuner_callbacks[0].trial

        trial_key = (tuner.project_dir, trial.trial_id)
        execution = self._execution_counts[trial_key] % tuner.executions_per_trial
        self._execution_counts[trial_key] += 1
        if "tuner/epochs" in hp:
            oracle = getattr(tuner.oracle, "_oracle", tuner.oracle)  # a worker's oracle client has no `max_epochs`
            epochs = self.overrides.get("epochs", getattr(oracle, "max_epochs", None))
        epochs = epochs or self.default_settings.epochs
        run_directory = self.get_run_directory(tuner.project_dir, hp, execution)
        logs = self.run_trial(hp, compute_costs(model), run_directory, epochs, user_callbacks, execution)

        training_model = TrainingModel(model, Run.open(run_directory).settings)
        Checkpoint(run_directory, training_model.model.variables)  # restores the trained weights into the variables
        training_model.copy_weights_to_original()
        for callback in tuner_callbacks:  # one of them saves the weights for `get_best_models`
            callback.set_model(model)
            callback.on_epoch_end(int(logs["epochs"]) - 1, logs)
        return logs


def compute_costs(model: keras.Model) -> dict[str, float]:
    """Return the parameter count of `model`, and its multiply-adds per image."""
    structure = ModelStructure(model)
    return {"parameters": structure.count_parameters(), "multiply_adds": structure.count_multiply_adds()}
