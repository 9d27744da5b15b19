"""`resolve_settings`: from the user's overrides to the complete settings of a run.

A value comes from the first of these that has one: the overrides, the model that `init` names, a value fitted to the
data and the hardware, the task, the recipe, the network's defaults, and the defaults of `Settings`.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from nin_keras.config.backbones import BACKBONE_IMAGE_SIZE, DEFAULT_BACKBONE, NO_BACKBONE, identify_backbone
from nin_keras.config.model_spec import ModelSpec
from nin_keras.config.networks import NETWORKS
from nin_keras.config.presets import PRESETS
from nin_keras.config.recipes import (
    BACKBONE_SETTINGS,
    FAST_SETTINGS_BY_PRESET,
    PAPER_WHITENING_BY_PRESET,
    PRESETS_WITHOUT_STAGES,
    RATES_WITHOUT_BATCH_NORM,
    RECIPES,
)
from nin_keras.config.settings import (
    ARCHITECTURE_SETTINGS,
    NETWORK_GROUP,
    TYPES,
    Settings,
    get_setting_names,
    validate_overrides,
)
from nin_keras.errors import NINError
from nin_keras.images.decoding import DEFAULT_MAX_IMAGE_SIZE, choose_image_size
from nin_keras.images.image_rule import Size

Overrides = Mapping[str, Any]

MIN_BACKBONE_IMAGE_SIZE = 96  # images with at least this side get a pretrained backbone by default
DEFAULT_VALIDATION_FRACTION = 0.2
MAX_CALIBRATION_FRACTION, MAX_CALIBRATION_SAMPLES = 1 / 8, 600
MIN_TRAINING_STEPS = 400
# A pre-training stage gets this fraction of the epochs, up to one epoch, and at least this number of steps.
STAGE_EPOCH_FRACTION, MIN_STAGE_STEPS = 1 / 16, 28
STAGE_COST_IN_EPOCHS = 2  # one epoch of every stage takes about as long as this many epochs of the whole network
# Hard-example mining saves time only with many samples, and with enough epochs to visit each.
DEFAULT_SKIP_FRACTION, MIN_MINING_SAMPLES, MIN_MINING_EPOCHS = 0.375, 20_000, 4
MIN_FINE_TUNING_EPOCHS, MAX_FINE_TUNING_EPOCHS = 2, 12
INIT_LEARNING_RATE_FACTOR = 0.1
STAGE_SETTINGS = frozenset({"pretrain_epochs", "pretraining", "head_grid"})


@dataclass(frozen=True)
class TaskSettings:
    """How a task constrains the settings.

    Args:
        unsupported: Settings that are turned off by default, and that are an error to turn on.
        backbone_image_size: The default side of an image on the default backbone, if the originals are that large.
    """

    unsupported: frozenset[str] = frozenset()
    backbone_image_size: int = BACKBONE_IMAGE_SIZE


@dataclass(frozen=True)
class DataProfile:
    """The properties of a dataset that default settings depend on.

    Args:
        task_name: The name of its task.
        task_settings: That task's constraints.
        class_names: Its classes.
        original_sizes: The height and width of a sample of its original images.
        split_sizes: The number of samples in each split.
        optimization_count: The number of training samples outside the calibration holdout.
        is_imbalanced: Whether one class has more than twice the training samples of another.
        allows_flip: Whether a horizontal flip is known to keep an image's class.
        validation_fraction: The fraction of training samples that was moved to the validation split, or 0.
        image_size: The size that the images were decoded at, if they have been.
    """

    task_name: str
    task_settings: TaskSettings
    class_names: Sequence[str]
    original_sizes: Sequence[Size]
    split_sizes: Mapping[str, int]
    optimization_count: int
    is_imbalanced: bool = False
    allows_flip: bool = False
    validation_fraction: float = 0.0
    image_size: Size | None = None

    @property
    def training_count(self) -> int:
        return max(1, self.split_sizes.get("train", 0))

    @property
    def median_side(self) -> float:
        sides = [math.sqrt(height * width) for height, width in self.original_sizes]
        return statistics.median(sides or [BACKBONE_IMAGE_SIZE])


@dataclass(frozen=True)
class Hardware:
    precision: str = "float32"
    has_accelerator: bool = False
    replica_count: int = 1
    max_batch_size: int = 512


@dataclass(frozen=True)
class InitialModel:
    """The model that `init` names: its spec, and the augmentation settings of its run, if it has one.

    One that is not trained yet gets the stages and the learning rate of a new model.
    """

    spec: ModelSpec
    augmentation_settings: Overrides = field(default_factory=dict)
    is_trained: bool = True


def resolve_settings(
    overrides: Overrides, data: DataProfile, hardware: Hardware, initial_model: InitialModel | None = None
) -> Settings:
    """Return complete settings, or raise `NINError` if an override cannot apply.

    This is a pure function. The profile of undecoded data is enough to decide `backbone`, `image_size` and
    `validation_fraction`. The other values are final once the data has been split.
    """
    if initial_model:
        overrides = _add_initial_model_settings(overrides, initial_model, data)
    else:
        overrides = _add_backbone(overrides, data)
    configured = apply_defaults(overrides)
    fitted = {
        "precision": hardware.precision,
        "flip": data.allows_flip,
        "balance": data.is_imbalanced and not configured.get("class_relu"),
        "batch_size": min(choose_batch_size(data.training_count, hardware.has_accelerator), hardware.max_batch_size),
        "validation_fraction": _choose_validation_fraction(data),
        "calibration_fraction": _choose_calibration_fraction(data),
    }
    image_size = overrides.get("image_size") or data.image_size
    image_size = image_size or choose_image_size(data.original_sizes, _get_max_image_size(configured))
    settings = Settings(**{**fitted, **configured, "image_size": image_size})

    schedule_settings = settings if initial_model and initial_model.is_trained else replace(settings, init=None)
    if settings.backbone:
        schedule = _fit_backbone_schedule(schedule_settings, data, hardware)
    else:
        schedule = _fit_schedule_from_scratch(schedule_settings, data, overrides)
    disabled: dict[str, Any] = {
        name: None if TYPES[name] is str else TYPES[name]()
        for name in data.task_settings.unsupported
        if getattr(settings, name)
    }
    settings = replace(
        settings, **{name: value for name, value in (schedule | disabled).items() if name not in overrides}
    )
    _validate_combination(settings, data, overrides)
    return replace(
        settings, batch_size=math.ceil(settings.batch_size / hardware.replica_count) * hardware.replica_count
    )


def resolve_pretraining_settings(
    overrides: Overrides, backbone: str | None, has_batch_norm: bool, class_count: int, sample_count: int | None
) -> Settings:
    """Return the settings of `pretrain`, for a model and data that the user has built.

    Args:
        overrides: `epochs` per stage, `batch_size`, `pretraining` and `head_grid`.
        backbone: The name of the model's backbone, if it has one.
        has_batch_norm: Whether every block has batch norm.
        class_count: The number of outputs.
        sample_count: The number of training samples, if that is known.
    """
    if backbone:
        interpolation_weight = choose_interpolation_weight(sample_count) if sample_count else 1.0
        return Settings(**{**apply_defaults({"backbone": backbone}), **overrides, "kept_share": interpolation_weight})
    rates = get_muon_rates(has_batch_norm, class_count)
    return Settings(**{**rates, **overrides, "pretrain_epochs": overrides["epochs"], "epochs": 0})  # `fit` fine-tunes


def apply_defaults(overrides: Overrides) -> dict[str, Any]:
    """Return `overrides` over the recipe over the network's defaults. Raise `NINError` if one cannot apply."""
    recipe_name = overrides.get("recipe", Settings.recipe)
    if overrides.get("backbone"):
        return _apply_backbone_defaults(overrides, RECIPES[recipe_name])
    if overrides.get("epochs") == 0 or overrides.get("shrink") or {"tuned_share", "kept_share"} & overrides.keys():
        raise NINError(
            "Without a backbone, `epochs` must be at least 1, "
            "and `tuned_share`, `kept_share` and `shrink` do not apply."
        )
    model = overrides.get("model", RECIPES[recipe_name].get("model", Settings.model))
    network, unsupported = NETWORKS[model], get_unsupported_options(model)
    recipe = {name: value for name, value in RECIPES[recipe_name].items() if name not in unsupported}
    if "preset" not in network.defaults:  # it chooses a preset by the input, and `tiny` is the documented default
        overrides = {name: value for name, value in overrides.items() if (name, value) != ("preset", "tiny")}
        recipe.pop("preset", None)
    if rejected := sorted(unsupported & overrides.keys()):
        raise NINError(
            f"The model {model!r} has no option {rejected[0]!r}. It takes: {', '.join(sorted(network.options))}."
        )
    if "blocks" in unsupported and any(overrides.get(name) for name in (*STAGE_SETTINGS, "companion_loss")):
        raise NINError(f"The model {model!r} has no mlpconv blocks to pre-train or supervise. Remove that setting.")

    configured = {**network.defaults, **recipe, "model": model}
    preset = overrides.get("preset", "")
    if recipe_name == "fast":
        configured |= FAST_SETTINGS_BY_PRESET.get(preset, {})
    if recipe_name == "paper":
        configured["whitening"] = PAPER_WHITENING_BY_PRESET.get(preset, configured["whitening"])
    configured |= overrides
    if (configured.get("head_dropout") or configured.get("head_dropconnect")) and configured.get("head") != "dense":
        raise NINError("`head_dropout` and `head_dropconnect` need a dense head. Set `head` to 'dense'.")
    if "adam_ratio" in overrides and configured.get("optimizer") == "sgd":
        raise NINError("`adam_ratio` applies only to the optimizer 'muon'. Remove it, or set `optimizer` to 'muon'.")
    return configured


def get_unsupported_options(model: str) -> set[str]:
    """Return the network settings that the builder of `model` does not take."""
    return get_setting_names(NETWORK_GROUP) - NETWORKS[model].options


def requires_training_from_scratch(overrides: Overrides) -> bool:
    """Return whether `overrides` has a setting that a network on a backbone cannot take."""
    scratch_settings = get_setting_names(NETWORK_GROUP) - {"backbone"}
    scratch_settings |= {"whitening", "pretraining", "head_grid", "companion_loss"}
    recipe_sets_model = "model" in RECIPES[overrides.get("recipe", Settings.recipe)]
    return recipe_sets_model or overrides.get("optimizer") == "sgd" or bool(scratch_settings & overrides.keys())


def choose_batch_size(sample_count: int, has_accelerator: bool = False) -> int:
    """Return a multiple of 32 that keeps the device busy, and gives about 50 steps per epoch or more."""
    return min(512 if has_accelerator else 256, max(32, sample_count // 50 // 32 * 32))


def choose_interpolation_weight(sample_count: int) -> float:
    """Return the default `kept_share`. With few samples fine-tuning overfits, so less of its change is kept."""
    return round(max(0.5, sample_count / (sample_count + 800)), 2)


def count_steps_per_epoch(sample_count: int, batch_size: int, skip_fraction: float = 0.0) -> int:
    return max(1, math.ceil((1 - skip_fraction) * sample_count / batch_size))


def get_muon_rates(has_batch_norm: bool, class_count: int, model: str = Settings.model) -> dict[str, float]:
    """Return the default `learning_rate` and `adam_ratio` of `ConvMuon`."""
    rates = {"learning_rate": Settings.learning_rate, "adam_ratio": Settings.adam_ratio}
    if not has_batch_norm:
        rates = {name: NETWORKS[model].defaults.get(name, rate) for name, rate in RATES_WITHOUT_BATCH_NORM.items()}
    # Adam updates a class's weights at the full rate even in batches without that class, so many classes need less.
    return {**rates, "adam_ratio": rates["adam_ratio"] * min(1.0, math.sqrt(100 / class_count))}


def _add_backbone(overrides: Overrides, data: DataProfile) -> dict[str, Any]:
    """Decide `backbone`, and its `image_size`. Large images get the default one, unless a network is requested."""
    backbone = overrides.get("backbone")
    other_overrides = {name: value for name, value in overrides.items() if name != "backbone"}
    is_network_requested = backbone is not None or "model" in overrides or requires_training_from_scratch(overrides)
    min_side = min([data.median_side, *overrides.get("image_size", ())])
    if not is_network_requested and min_side >= MIN_BACKBONE_IMAGE_SIZE:
        backbone = DEFAULT_BACKBONE
    if backbone is None or backbone == NO_BACKBONE:
        return other_overrides
    side = BACKBONE_IMAGE_SIZE
    if backbone == DEFAULT_BACKBONE and data.median_side >= data.task_settings.backbone_image_size:
        side = data.task_settings.backbone_image_size
    fixed_size = getattr(backbone, "input_shape", (None, None, None))[1:3]
    image_size = fixed_size if all(fixed_size) else data.image_size or (side, side)
    return {"image_size": image_size, **other_overrides, "backbone": backbone}


def _add_initial_model_settings(overrides: Overrides, initial_model: InitialModel, data: DataProfile) -> dict[str, Any]:
    """Add the network, the image size and the augmentation of the model that `init` names."""
    spec = initial_model.spec
    stored = {**spec.network_settings, "backbone": spec.backbone or NO_BACKBONE}
    conflicts = [name for name in ARCHITECTURE_SETTINGS & overrides.keys() if stored.get(name) != overrides[name]]
    if conflicts:
        raise NINError(
            f"`init` or a built `model` determines the network, so `{min(conflicts)}` cannot be set. Remove one."
        )

    inherited: dict[str, Any] = {"image_size": spec.image_size}
    if spec.backbone:
        # A linear probe replaces the head only if there is a new class. Otherwise the head keeps what it has learned.
        needs_new_head = not initial_model.is_trained or bool(set(data.class_names) - set(spec.class_names))
        inherited["pretrain_epochs"] = float(needs_new_head)
    elif initial_model.is_trained and (stage_settings := [name for name in STAGE_SETTINGS if overrides.get(name)]):
        raise NINError(
            f"`init` starts from trained weights, so there is no pre-training for `{min(stage_settings)}` to apply to. "
            "Remove one of the two."
        )
    else:
        inherited |= spec.network_settings
    # An augmentation that kept the earlier classes intact may not suit entirely different ones.
    if set(data.class_names) & set(spec.class_names) and "recipe" not in overrides:
        inherited |= initial_model.augmentation_settings
    combined = {**validate_overrides(inherited), **overrides, "backbone": spec.backbone}
    return {name: value for name, value in combined.items() if value is not None}


def _apply_backbone_defaults(overrides: Overrides, recipe: Overrides) -> dict[str, Any]:
    if requires_training_from_scratch(overrides) or overrides.get("model", "mpnin") not in ("mpnin", "nin"):
        raise NINError(
            "A backbone has fixed layers and is fine-tuned by Muon, so it takes no preset, other model, network "
            "option or paper recipe. Remove those, or set `backbone` to none."
        )
    backbone = identify_backbone(overrides["backbone"])
    backbone_defaults = {"tuned_share": backbone.trainable_fraction, "shrink": backbone.shrink}
    return {**recipe, **BACKBONE_SETTINGS, **backbone_defaults, **overrides}


def _get_max_image_size(configured: Overrides) -> int:
    """Return the side that large images are reduced to. A published network has the size that it was designed for."""
    preset = configured.get("preset")
    if image_sizes := NETWORKS[configured.get("model", Settings.model)].image_sizes:
        return image_sizes.get(preset, image_sizes[None])
    if preset in PRESETS and PRESETS[preset].is_published:
        return PRESETS[preset].image_size
    return DEFAULT_MAX_IMAGE_SIZE


def _choose_validation_fraction(data: DataProfile) -> float:
    has_held_out_split = bool(data.split_sizes.keys() - {"train"})
    return data.validation_fraction if has_held_out_split else DEFAULT_VALIDATION_FRACTION


def _choose_calibration_fraction(data: DataProfile) -> float:
    """If a test split gives the score, the validation split calibrates, and no training sample is reserved."""
    if {"validation", "test"} <= data.split_sizes.keys():
        return 0.0
    return min(MAX_CALIBRATION_FRACTION, MAX_CALIBRATION_SAMPLES / data.training_count)


def _fit_schedule_from_scratch(settings: Settings, data: DataProfile, overrides: Overrides) -> dict[str, Any]:
    """Return the learning rates and the lengths of the phases."""
    schedule: dict[str, Any] = {}
    if settings.optimizer == "muon":
        schedule = get_muon_rates(bool(settings.batch_norm), len(data.class_names), settings.model)
        if settings.batch_norm:  # a recipe's learning rate is for networks with batch norm
            schedule["learning_rate"] = settings.learning_rate
    if settings.init:
        schedule["learning_rate"] = INIT_LEARNING_RATE_FACTOR * schedule.get("learning_rate", settings.learning_rate)
    steps_per_epoch = count_steps_per_epoch(data.optimization_count, settings.batch_size)
    if settings.recipe != "paper":
        has_large_images = math.prod(settings.image_size or ()) > 48**2
        min_epochs = max(math.ceil(MIN_TRAINING_STEPS / steps_per_epoch), 20 if has_large_images else 0)
        schedule |= {"flip_in_turn": True, "epochs": max(settings.epochs, min_epochs)}
    if settings.model == "mpnin":
        epoch_budget = overrides.get("epochs", schedule.get("epochs", settings.epochs))
        schedule |= _divide_epoch_budget(epoch_budget, steps_per_epoch, settings, data, overrides)
    return schedule


def _divide_epoch_budget(
    epoch_budget: int, steps_per_epoch: int, settings: Settings, data: DataProfile, overrides: Overrides
) -> dict[str, Any]:
    """Return an MPNIN's `pretrain_epochs`, `skip_easy` and `epochs`, which together cost `epoch_budget` epochs."""
    schedule: dict[str, Any] = {}
    fine_tuning_epochs: float = epoch_budget
    if settings.preset in PRESETS_WITHOUT_STAGES and not (overrides.get("model") or overrides.get("pretrain_epochs")):
        schedule["model"] = "nin"
    elif not settings.init and "pretrain_epochs" not in overrides:
        min_stage_epochs = min(MIN_STAGE_STEPS / steps_per_epoch, epoch_budget / 2)
        schedule["pretrain_epochs"] = round(max(min_stage_epochs, min(1.0, STAGE_EPOCH_FRACTION * epoch_budget)), 2)
        fine_tuning_epochs -= STAGE_COST_IN_EPOCHS * schedule["pretrain_epochs"]
    if settings.recipe == "paper":
        return schedule
    is_long_run = data.optimization_count >= MIN_MINING_SAMPLES and epoch_budget >= MIN_MINING_EPOCHS
    if is_long_run and "skip_easy" not in data.task_settings.unsupported:
        schedule["skip_easy"] = DEFAULT_SKIP_FRACTION
        fine_tuning_epochs /= 1 - overrides.get("skip_easy", DEFAULT_SKIP_FRACTION)
    return {**schedule, "epochs": max(1, round(fine_tuning_epochs))}


def _fit_backbone_schedule(settings: Settings, data: DataProfile, hardware: Hardware) -> dict[str, Any]:
    sample_budget = identify_backbone(settings.backbone).fine_tuning_samples
    epochs = min(MAX_FINE_TUNING_EPOCHS, max(MIN_FINE_TUNING_EPOCHS, round(sample_budget / data.training_count)))
    if settings.recipe == "best":
        epochs *= 3
    elif not sample_budget and settings.pretrain_epochs:
        epochs = 0
    schedule: dict[str, Any] = {
        "epochs": epochs,
        "batch_size": min(64 if hardware.has_accelerator else 32, hardware.max_batch_size),
    }
    if settings.pretrain_epochs:
        return {**schedule, "kept_share": choose_interpolation_weight(data.training_count)}
    # No final linear probe corrects the head for whole images, so the training views must stay close to those.
    schedule |= {"shrink": 0.0, "crop": settings.crop / 2}
    if settings.init:
        schedule["learning_rate"] = INIT_LEARNING_RATE_FACTOR * settings.learning_rate
    return schedule


def _validate_combination(settings: Settings, data: DataProfile, overrides: Overrides) -> None:
    if unsupported := [name for name in data.task_settings.unsupported if getattr(settings, name)]:
        raise NINError(f"`{min(unsupported)}` does not apply to the task {data.task_name!r}. Remove it.")
    is_pretraining_decided = settings.pretrain_epochs or "pretrain_epochs" in overrides
    if not is_pretraining_decided and (stage_settings := STAGE_SETTINGS & overrides.keys()):
        raise NINError(
            f"This model has no stages by default, so `{min(stage_settings)}` cannot apply. Set `pretrain_epochs`."
        )
    if settings.unlabelled and not settings.teacher:
        raise NINError("`unlabelled` needs a `teacher` to label those images. Pass one, such as a run on dinov2.")
    if settings.class_relu and settings.balance:
        raise NINError(
            "`balance` is undone by an offset per class, which cannot pass the ReLU of `class_relu`. "
            "Set --no-balance or --no-class-relu."
        )
    if not (settings.epochs or settings.pretrain_epochs):
        raise NINError("`epochs` and `pretrain_epochs` are both 0, so nothing would be trained. Set one of them.")
