"""The argument parser. It imports no heavy module, so that `nin --help` starts quickly."""

import argparse
from collections.abc import Collection
from pathlib import Path
from typing import Any

from nin_keras import __version__
from nin_keras.config.settings import DATA_GROUP, GENERAL_GROUP, OPTIONS, TYPES, get_setting_names
from nin_keras.workflows.studies import STUDIES

DATA_HELP = "a directory, a .zip file, a label table, an .npz file or a TFDS name"
MODEL_HELP = (
    "a run directory, a .keras, .onnx or .tflite file, a SavedModel directory, or bundled weights such as tiny-cifar10"
)
METAVARS = {int: "N", float: "X"}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nin", description="Train, explain and export Network in Network classifiers."
    )
    parser.add_argument("--version", action="version", version=f"nin_keras {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        return subparsers.add_parser(name, help=summary, description=summary)

    _add_train_arguments(add_command("train", "Train a classifier, and save it in a run directory."))
    _add_inspect_arguments(add_command("inspect", "Show how DATA would be read, without training."))
    _add_evaluate_arguments(add_command("evaluate", "Score a model on held-out images."))
    _add_predict_arguments(add_command("predict", "Predict the labels of images."))
    _add_explain_arguments(add_command("explain", "Draw a heatmap of the predicted class on each image."))
    _add_update_arguments(add_command("update", "Add images or classes to a run on a backbone, or correct its labels."))
    _add_export_arguments(add_command("export", "Write SavedModel, TFLite and ONNX files, and verify them."))
    _add_tune_arguments(add_command("tune", "Search for better hyperparameters. Run it again to resume."))
    _add_compare_arguments(add_command("compare", "Rerun one of the papers' comparisons. Run it again to resume."))
    return parser


def _add_train_arguments(parser: argparse.ArgumentParser) -> None:
    _add_training_job_arguments(parser)
    parser.add_argument("--resume", action="store_true", help="continue from the last completed epoch")
    parser.add_argument("--tensorboard", action="store_true", help="write TensorBoard logs in the run directory")
    cluster_group = parser.add_argument_group("multi-host training, on JAX")
    cluster_group.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    cluster_group.add_argument("--processes", type=int, metavar="N")
    cluster_group.add_argument("--process-id", type=int, metavar="I")


def _add_inspect_arguments(parser: argparse.ArgumentParser) -> None:
    _add_data_argument(parser)
    _add_json_argument(parser)
    _add_setting_arguments(parser, get_setting_names(DATA_GROUP))


def _add_evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_argument(parser)
    _add_json_argument(parser)
    parser.add_argument("data", nargs="*", metavar="DATA", help=f"{DATA_HELP} (default: the run's data)")
    parser.add_argument("--top-k", type=int, metavar="K", help="also score the K highest-ranked classes as a whole")
    parser.add_argument(
        "--compare-to", metavar="MODEL", help="compare with this model, on images that neither has seen"
    )
    _add_setting_arguments(parser, get_setting_names(DATA_GROUP))
    _add_runtime_argument(parser)


def _add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    _add_inference_arguments(parser)
    parser.add_argument("--top-k", type=int, metavar="K", help="give the K highest-ranked classes of each image")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="also write the predictions to a CSV file")
    parser.add_argument(
        "--sort-into", type=Path, metavar="DIR", help="also copy the images into one subdirectory per label"
    )


def _add_explain_arguments(parser: argparse.ArgumentParser) -> None:
    _add_inference_arguments(parser)
    parser.add_argument("--out", default="heatmaps", metavar="DIR", help="the output directory (default: heatmaps)")
    parser.add_argument(
        "--against", metavar="CLASS", help="contrast the predicted class with this one, such as a defect-free class"
    )
    parser.add_argument("--all-classes", action="store_true", help="also draw every class map, as in the NIN paper")


def _add_update_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a finished run on a backbone, which is not changed")
    parser.add_argument("data", nargs="*", metavar="DATA", help=f"the images to add: {DATA_HELP}")
    parser.add_argument(
        "--corrections", metavar="FILE", help="a table with the columns name and label, such as an edited suspects.csv"
    )
    parser.add_argument("--out", metavar="DIR", help="the new run directory (default: a directory under runs/)")
    _add_setting_arguments(parser, {"target_recall", *get_setting_names(DATA_GROUP)})


def _add_export_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_argument(parser)
    _add_json_argument(parser)
    parser.add_argument("--out", metavar="DIR", help="the output directory (default: the run's export directory)")
    parser.add_argument(
        "--format",
        action="append",
        help="savedmodel, tflite or onnx; may be repeated or comma-separated (default: all)",
    )
    parser.add_argument("--int8", action="store_true", help="add int8 files for TFLite, TFLite Micro and ONNX")
    parser.add_argument("--float16", action="store_true", help="add a float16 TFLite file")
    parser.add_argument(
        "--data", action="append", help="images to calibrate and verify on; may be repeated (default: the run's data)"
    )
    _add_setting_arguments(parser, {"target_recall", *get_setting_names(DATA_GROUP)})


def _add_tune_arguments(parser: argparse.ArgumentParser) -> None:
    _add_training_job_arguments(parser)
    parser.add_argument("--trials", type=int, metavar="N", help="default: 10, or one full cycle of Hyperband brackets")
    parser.add_argument("--algorithm", default="random", choices=("random", "hyperband", "bayesian"))
    parser.add_argument("--max-parameters", type=float, metavar="N")
    parser.add_argument("--max-multiply-adds", type=float, metavar="N")


def _add_compare_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("study", metavar="STUDY", help=", ".join(STUDIES))
    _add_training_job_arguments(parser, excluded_settings=("seed", "model", "init"))
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="default: 3")


def _add_training_job_arguments(parser: argparse.ArgumentParser, excluded_settings: Collection[str] = ()) -> None:
    """Add the arguments that `train`, `tune` and `compare` have in common."""
    _add_data_argument(parser)
    parser.add_argument("--out", metavar="DIR", help="the output directory (default: a directory under runs/)")
    _add_setting_arguments(parser, OPTIONS.keys() - set(excluded_settings))


def _add_inference_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that `predict` and `explain` have in common."""
    _add_model_argument(parser)
    _add_json_argument(parser)
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="an image file, or a directory of images")
    _add_runtime_argument(parser)


def _add_data_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", nargs="*", metavar="DATA", help=f"{DATA_HELP}; several are merged (default: the built-in sample)"
    )


def _add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)


def _add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _add_runtime_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--runtime", choices=("onnx", "keras"), help="for a run directory; only keras can use a GPU (default: onnx)"
    )


def _add_setting_arguments(parser: argparse.ArgumentParser, setting_names: Collection[str]) -> None:
    """Add an option for each of `setting_names`, in the argument group of its setting."""
    groups: dict[str, Any] = {GENERAL_GROUP: parser}
    for name, option in OPTIONS.items():
        value_type = TYPES[name]
        is_python_only = value_type is Any and not option.parse
        if name not in setting_names or is_python_only:
            continue
        if option.group not in groups:
            groups[option.group] = parser.add_argument_group(option.group)
        parsing_arguments: dict[str, Any]
        if value_type is bool:
            parsing_arguments = {"action": argparse.BooleanOptionalAction}
        elif value_type in (list[str], dict[str, float]):
            parsing_arguments = {"action": "append"}
        else:
            metavar = "|".join(option.choices) or METAVARS.get(value_type)
            parsing_arguments = {"type": option.parse or value_type, "metavar": metavar}
        groups[option.group].add_argument(f"--{name.replace('_', '-')}", help=option.help, **parsing_arguments)
