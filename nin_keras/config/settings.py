"""Every setting of a run, declared once. The command line, the validation and `help(train)` are derived from this.

Nothing here imports NumPy or Keras, so that `nin --help` starts quickly.
"""

import argparse
import hashlib
import json
import math
import os
import types
import typing
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any

from nin_keras.config.backbones import BACKBONES, CUSTOM_BACKBONE, NO_BACKBONE
from nin_keras.config.networks import NETWORKS
from nin_keras.config.presets import PRESETS
from nin_keras.config.recipes import RECIPES
from nin_keras.errors import NINError, check_choice

MAX_IMAGE_SIZE = 2048
PATH_SETTINGS = ("init", "teacher", "unlabelled", "backbone", "labels", "class_names")
# The groups of settings. Each value is a heading in `--help`.
GENERAL_GROUP = "options"
DATA_GROUP = "data"
NETWORK_GROUP = "network"
OPTIMIZATION_GROUP = "optimization"
AUGMENTATION_GROUP = "augmentation"
# For each declared type of a setting: the types that a value may have, and their description in an error message.
ACCEPTED_TYPES: dict[type, tuple[Any, str]] = {
    int: (int, "an integer"),
    float: (int | float, "a number"),
    bool: (int, "True or False"),
    str: (str, "a string"),
}


@dataclass(frozen=True)
class Option:
    """The description and the constraints of a setting.

    Args:
        help: The description in `--help` and in docstrings.
        group: The group that the setting is listed in.
        choices: The valid values. If this is empty, any value of the setting's type is valid.
        minimum: The inclusive lower bound of a number.
        exclusive_maximum: The exclusive upper bound of a number.
        parse: Converts a command-line argument, if calling the setting's type on it would not.
        normalize: Validates a value and returns the form to store. It replaces the checks of type, choices and bounds.
    """

    help: str
    group: str = GENERAL_GROUP
    choices: Collection[str] = ()
    minimum: float = -math.inf
    exclusive_maximum: float = math.inf
    parse: Callable[[str], Any] | None = None
    normalize: Callable[[Any], Any] | None = None


def define_setting(default: Any, help: str, group: str = GENERAL_GROUP, **option_arguments: Any) -> Any:
    """Return a dataclass field with the value `default`, and with an `Option` of the other arguments as metadata."""
    return field(default=default, metadata={"option": Option(help, group, **option_arguments)})


def _normalize_model(value: Any) -> Any:
    """Return a Keras model as it is, and a name or a path as a string."""
    return value if hasattr(value, "layers") else os.fspath(value)


def _normalize_class_names_path(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise NINError(f"`class_names` must be the path of a file. Received a value of type {type(value).__name__}.")
    return os.fspath(value)


def _normalize_glob_patterns(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else list(map(str, value))


def parse_target_recall(value: Any) -> dict[str, float]:
    """Return `value`, which is a dict, a string `CLASS=RECALL` or a list of such strings, as a recall by class name."""
    try:
        entries = [value] if isinstance(value, str) else value
        pairs = entries.items() if isinstance(entries, Mapping) else (entry.rsplit("=", 1) for entry in entries)
        recalls = {str(class_name): float(recall) for class_name, recall in pairs}
    except (AttributeError, TypeError, ValueError):
        recalls = {}
    if not recalls or not all(0 < recall < 1 for recall in recalls.values()):
        raise NINError(
            f"`target_recall` needs a class and a recall above 0 and below 1, such as crack=0.9. Received {value!r}."
        )
    return recalls


def _parse_image_size(text: str) -> int | tuple[int, ...]:
    try:
        return int(text) if text.isdecimal() else tuple(int(size) for size in text.lower().split("x"))
    except ValueError as error:  # argparse's default message would have this function's name
        raise argparse.ArgumentTypeError(f"invalid size value: {text!r}") from error


def _normalize_image_size(value: Any) -> tuple[int, ...]:
    """Return `value`, which is one size or a pair of sizes, as `(height, width)`."""
    sizes = tuple(value) if isinstance(value, Collection) else (value, value)
    if len(sizes) != 2 or not all(size in range(1, MAX_IMAGE_SIZE + 1) for size in sizes):
        raise NINError(
            f"`image_size` must be one integer, or a height and a width, from 1 to {MAX_IMAGE_SIZE}. Received {value}."
        )
    return tuple(map(int, sizes))


@dataclass(frozen=True)
class Settings:
    """The settings of a run. The defaults are the `fast` recipe, before it is adapted to the data and the hardware.

    A setting of the network group is passed to each builder that has a parameter of that name. With `None`, the
    builder uses its own default.
    """

    model: str = define_setting(
        "mpnin",
        "the type of network, or in Python a built Keras model, of which a copy is trained (default: mpnin)",
        choices=NETWORKS,
    )
    preset: str | None = define_setting(
        None, f"the network's architecture: {', '.join(PRESETS)} (default: tiny)", NETWORK_GROUP
    )
    backbone: str | None = define_setting(
        None,
        f"the pretrained network to build on: {', '.join(BACKBONES)}, none, a directory with the weights of one, "
        "or in Python a Keras model that outputs feature maps (default: mobilenetv4 for large images, unless "
        "another network is requested)",
        NETWORK_GROUP,
        normalize=_normalize_model,
    )
    recipe: str = define_setting("fast", "the named set of training defaults (default: fast)", choices=RECIPES)
    init: str | None = define_setting(
        None, "a trained model to initialize the weights from; its classes may differ", normalize=_normalize_model
    )
    teacher: str | None = define_setting(
        None, "a trained model whose predictions are additional targets (knowledge distillation)", normalize=os.fspath
    )
    unlabelled: str | None = define_setting(
        None, "a directory of unlabeled images, which the teacher pseudo-labels", normalize=os.fspath
    )
    image_size: tuple[int, int] | None = define_setting(
        None,
        "the input size, as N or HxW (default: the original size, 128 for large images, or 224 on a backbone)",
        parse=_parse_image_size,
        normalize=_normalize_image_size,
    )
    validation_fraction: float | None = define_setting(
        None, "the fraction of training images to hold out for validation", minimum=0, exclusive_maximum=1
    )
    calibration_fraction: float | None = define_setting(
        None,
        "the fraction of training images to reserve for calibration (default: 1/8, and at most 600 images)",
        minimum=0,
        exclusive_maximum=0.5,
    )
    target_recall: dict[str, float] | None = define_setting(
        None,
        "CLASS=RECALL: store the threshold at which the model finds this fraction of the class; may be repeated",
        normalize=parse_target_recall,
    )
    seed: int = define_setting(
        0,
        "the random seed of the initial weights, the batch order and the augmentation",
        minimum=0,
        exclusive_maximum=2**31,
    )
    epochs: int = define_setting(
        8, "the number of epochs of the whole network (default: depends on the recipe and the data)", minimum=0
    )
    batch_size: int = define_setting(
        0, "the number of images per training step (default: depends on the data and the memory)", minimum=1
    )

    task: str | None = define_setting(
        None,
        "the task: multiclass, multilabel, or the name of an installed task (default: inferred from the labels)",
        DATA_GROUP,
    )
    labels: str | None = define_setting(
        None, "the path of a table of file names and labels", DATA_GROUP, normalize=os.fspath
    )
    sheet_name: str | None = define_setting(
        None, "the worksheet that has the label table, if that is a workbook", DATA_GROUP
    )
    file_column: str | None = define_setting(
        None, "the table's column of file names, as a header or a number from 1", DATA_GROUP
    )
    label_column: str | None = define_setting(
        None,
        "the table's column of labels, as a header or a number from 1; or several comma-separated columns of 0 "
        "and 1; or a feature of a TFDS dataset",
        DATA_GROUP,
    )
    split_column: str | None = define_setting(
        None, "the table's column of splits (train, validation, test), as a header or a number from 1", DATA_GROUP
    )
    label_depth: int | None = define_setting(
        None,
        "the directory level that names the class: 1 for the top level (default), -1 for each image's parent directory",
        DATA_GROUP,
        minimum=-1,
    )
    label_pattern: str | None = define_setting(
        None, "a regular expression whose first group captures the label from a file name", DATA_GROUP
    )
    class_names: str | None = define_setting(
        None,
        "a file that names numeric labels: one name per line, or a table of IDs and names",
        DATA_GROUP,
        normalize=_normalize_class_names_path,
    )
    multi_label: bool | None = define_setting(
        None, "whether an image may have several labels, or none (default: inferred from the labels)", DATA_GROUP
    )
    group_column: str | None = define_setting(
        None, "the table's column of group IDs; the images of a group stay in one split", DATA_GROUP
    )
    group_pattern: str | None = define_setting(
        None,
        "a regular expression that captures a group ID from a file name; the images of a group stay in one split",
        DATA_GROUP,
    )
    exclude: list[str] | None = define_setting(
        None,
        "a glob pattern of files or directories to skip; may be repeated",
        DATA_GROUP,
        normalize=_normalize_glob_patterns,
    )

    width: float | None = define_setting(
        None, "the multiplier of each hidden layer's filter count", NETWORK_GROUP, minimum=0.001, exclusive_maximum=100
    )
    depth: int | None = define_setting(
        None, "the number of times that each block is repeated", NETWORK_GROUP, minimum=1
    )
    kernel_size: int | None = define_setting(None, "the size of each block's first kernel", NETWORK_GROUP, minimum=1)
    blocks: Any = define_setting(None, "a custom sequence of `Block` entries, instead of a preset", NETWORK_GROUP)
    batch_norm: bool | None = define_setting(
        None, "apply batch normalization before each hidden activation", NETWORK_GROUP
    )
    dropout: float | None = define_setting(
        None, "the dropout rate after pooling layers", NETWORK_GROUP, minimum=0, exclusive_maximum=1
    )
    activation: str | None = define_setting(
        None, "the activation of the hidden layers, such as relu, tanh or sigmoid", NETWORK_GROUP
    )
    pool_size: int | None = define_setting(
        None, "the pooling window's size: 3 for overlapping pooling, 2 for non-overlapping", NETWORK_GROUP, minimum=1
    )
    lrn: bool | None = define_setting(None, "apply AlexNet's local response normalization", NETWORK_GROUP)
    head: str | None = define_setting(
        None, "the classifier head: global average pooling or a dense layer", NETWORK_GROUP, choices=("gap", "dense")
    )
    head_dropout: float | None = define_setting(
        None, "the dropout rate before a dense head", NETWORK_GROUP, minimum=0, exclusive_maximum=1
    )
    head_dropconnect: float | None = define_setting(
        None, "the DropConnect rate of a dense head", NETWORK_GROUP, minimum=0, exclusive_maximum=1
    )
    class_relu: bool | None = define_setting(
        None, "apply a ReLU to the class activation maps, as the NIN authors do", NETWORK_GROUP
    )
    kernel_stddev: float | None = define_setting(
        None, "the standard deviation of a Gaussian kernel initializer", NETWORK_GROUP
    )
    whitening: str = define_setting(
        "standard",
        "the input normalization, fitted on the training images: per-channel standardization, global contrast "
        "normalization, ZCA whitening or local contrast normalization",
        choices=("standard", "gcn", "zca", "lcn"),
    )

    pretrain_epochs: float = define_setting(
        0.0,
        "the number of epochs per pre-training stage; may be fractional, and 0 disables pre-training",
        OPTIMIZATION_GROUP,
        minimum=0,
    )
    pretraining: str = define_setting(
        "mlpconv",
        "what each pre-training stage trains: one mlpconv block or one layer",
        OPTIMIZATION_GROUP,
        choices=("mlpconv", "layer"),
    )
    head_grid: int | None = define_setting(
        None,
        "the height and width that a pre-training stage's auxiliary head pools each feature map to",
        OPTIMIZATION_GROUP,
        minimum=1,
    )
    companion_loss: str | None = define_setting(
        None,
        "enable deep supervision, with this loss for the auxiliary classifiers",
        OPTIMIZATION_GROUP,
        choices=("hinge", "softmax"),
    )
    tuned_share: float | None = define_setting(
        None,
        "the trainable fraction of a backbone's multiply-adds, counted from its last layer",
        OPTIMIZATION_GROUP,
        minimum=0,
        exclusive_maximum=1.001,
    )
    kept_share: float = define_setting(
        1.0,
        "the weight-interpolation factor after fine-tuning a backbone: 0 restores the pretrained weights, and 1 "
        "keeps the fine-tuned ones (default: increases with the number of images)",
        OPTIMIZATION_GROUP,
        minimum=0,
        exclusive_maximum=1.001,
    )
    optimizer: str = define_setting(
        "muon",
        "the optimizer: ConvMuon, or SGD as the NIN authors configured it",
        OPTIMIZATION_GROUP,
        choices=("muon", "sgd"),
    )
    learning_rate: float = define_setting(0.1, "the peak learning rate", OPTIMIZATION_GROUP, minimum=0)
    adam_ratio: float = define_setting(
        0.2, "the ratio of Adam's learning rate to Muon's", OPTIMIZATION_GROUP, minimum=0
    )
    label_smoothing: float = define_setting(
        0.2,
        "the fraction of each target that is distributed uniformly over all classes",
        OPTIMIZATION_GROUP,
        minimum=0,
        exclusive_maximum=1,
    )
    balance: bool = define_setting(
        False,
        "sample each class equally often (default: on if one class has over twice the images of another)",
        OPTIMIZATION_GROUP,
    )
    skip_easy: float = define_setting(
        0.0,
        "the fraction of images, mostly those with the lowest loss, that each epoch skips (hard-example mining)",
        OPTIMIZATION_GROUP,
        minimum=0,
        exclusive_maximum=0.9,
    )
    stop_at_chance: bool = define_setting(
        True, "stop a run that stays at chance level (default: on)", OPTIMIZATION_GROUP
    )
    precision: str = define_setting(
        "float32",
        "the Keras precision policy (default: the fastest on this hardware)",
        OPTIMIZATION_GROUP,
        choices=("float32", "mixed_bfloat16", "mixed_float16"),
    )

    flip: bool = define_setting(
        False, "flip training images horizontally; use it only if a flip preserves the class", AUGMENTATION_GROUP
    )
    flip_in_turn: bool = define_setting(
        False, "flip each image in alternate epochs, instead of at random", AUGMENTATION_GROUP
    )
    shift: float = define_setting(
        1 / 16,
        "the maximum random translation, as a fraction of the height and width",
        AUGMENTATION_GROUP,
        minimum=0,
        exclusive_maximum=0.5,
    )
    crop: float = define_setting(
        0.0,
        "the maximum fraction of the height and width that a random resized crop removes",
        AUGMENTATION_GROUP,
        minimum=0,
        exclusive_maximum=0.9,
    )
    shrink: float = define_setting(
        0.0,
        "the fraction by which the height and width are reduced while a backbone is fine-tuned",
        AUGMENTATION_GROUP,
        minimum=0,
        exclusive_maximum=0.9,
    )
    cutout: float = define_setting(
        0.0,
        "the size of a randomly masked patch, as a fraction of the height and width",
        AUGMENTATION_GROUP,
        minimum=0,
        exclusive_maximum=1,
    )
    color: float = define_setting(
        0.0,
        "the maximum relative change of brightness and contrast (color jitter)",
        AUGMENTATION_GROUP,
        minimum=0,
        exclusive_maximum=0.5,
    )


OPTIONS: dict[str, Option] = {setting.name: setting.metadata["option"] for setting in fields(Settings)}
# Each setting's type, without the `None` that selects its default.
TYPES: dict[str, Any] = {
    setting.name: typing.get_args(setting.type)[0] if isinstance(setting.type, types.UnionType) else setting.type
    for setting in fields(Settings)
}


def get_setting_names(group: str) -> set[str]:
    return {name for name, option in OPTIONS.items() if option.group == group}


# The settings that cannot change once a model has been trained.
ARCHITECTURE_SETTINGS = frozenset({"model", "whitening", *get_setting_names(NETWORK_GROUP)})
# Those that a model's spec stores in `network_settings`. `backbone` is excluded, since it may be a local path.
STORED_NETWORK_SETTINGS = sorted(ARCHITECTURE_SETTINGS - {"backbone"})


def validate_overrides(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Validate the `overrides` that are not `None`, and return them in the form that `run.json` stores."""
    return {name: _validate_setting(name, value) for name, value in overrides.items() if value is not None}


def _validate_setting(name: str, value: Any) -> Any:
    """Return `value` in its stored form, or raise `NINError` if it is invalid for the setting `name`."""
    check_choice("setting", name, OPTIONS)
    option = OPTIONS[name]
    if getattr(value, "shape", None) == ():  # a NumPy scalar
        value = value.item()
    if option.normalize:
        return option.normalize(value)
    if option.choices:
        check_choice(name, value, option.choices)
    accepted_types, type_description = ACCEPTED_TYPES.get(TYPES[name], (object, ""))
    if not isinstance(value, accepted_types):
        raise NINError(f"`{name}` must be {type_description}. Received {value!r}.")
    if TYPES[name] in (int, float) and not option.minimum <= value < option.exclusive_maximum:
        upper_bound = f" and below {option.exclusive_maximum}" if option.exclusive_maximum < math.inf else ""
        raise NINError(f"`{name}` must be at least {option.minimum}{upper_bound}. Received {value}.")
    return value


def normalize_overrides(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Validate `settings`, and make each path absolute, so that the run can be resumed from another directory."""
    if hasattr(settings.get("model"), "layers"):  # `init` is the one way to start from an existing model
        if settings.get("init") is not None:
            raise NINError("A built `model` has its own weights, so `init` cannot be set. Remove one of the two.")
        settings = {**settings, "model": None, "init": settings["model"]}
    overrides = validate_overrides(settings)
    for name in overrides.keys() & PATH_SETTINGS:
        value = overrides[name]
        is_path = isinstance(value, str) and (name != "backbone" or value not in (*BACKBONES, NO_BACKBONE))
        if is_path and Path(value).expanduser().exists():
            overrides[name] = str(Path(value).expanduser().resolve())
    return overrides


def serialize_settings(settings: Any) -> Any:
    """Return `settings`, a dict or a dataclass, as it is read back from JSON."""

    def convert_value(value: Any) -> Any:
        if hasattr(value, "layers"):  # a Keras model
            return CUSTOM_BACKBONE
        return dict(vars(value)) if is_dataclass(value) else value.tolist()  # otherwise it is a NumPy value

    return json.loads(json.dumps(settings, default=convert_value))


def compute_settings_hash(settings: Mapping[str, Any]) -> str:
    """Return the name of the directory of a trial or a study variant. It is the same in every process."""
    # A Keras model is replaced by a constant, since its `repr` differs between processes.
    hashed_values = {name: CUSTOM_BACKBONE if hasattr(value, "layers") else value for name, value in settings.items()}
    return hashlib.sha256(repr(sorted(hashed_values.items())).encode()).hexdigest()[:12]
