"""Copy a finished run into the package, under a name that every MODEL argument accepts.

python scripts/ship_weights.py RUN tiny-cifar10 cifar10 "nin train cifar10 --recipe best ..."
"""

import argparse
import copy
import re
import shutil
from pathlib import Path

from nin_keras.config.settings import PATH_SETTINGS
from nin_keras.runs.directory import BUNDLED_WEIGHTS_DIRECTORY, KERAS_MODEL_FILE, ONNX_MODEL_FILE, Run
from nin_keras.runs.records import RunRecord
from nin_keras.utils.console import log_message
from nin_keras.utils.files import write_json

ABSOLUTE_PATH_PATTERN = re.compile(r"""(^|[\s="'])[/~]""")


def remove_local_paths(original_record: RunRecord, tfds_name: str) -> RunRecord:
    """Return a copy of `original_record` whose data source is `tfds_name`, and whose path settings are base names."""
    record = copy.deepcopy(original_record)
    record["data"].update({"kind": "tfds", "source": tfds_name, "sources": [], "reader_options": {}})
    if summary := record["data"].get("summary"):
        # The tables, skipped files and notes describe the local copy of the data, and can contain its paths.
        summary.update({"source": tfds_name, "label_source": "TFDS", "tables": [], "skipped_files": {}, "notes": []})
    for settings in (record["request"], record["settings"]):
        for name in PATH_SETTINGS:
            value = settings.get(name)
            if isinstance(value, str) and Path(value).is_absolute():
                settings[name] = Path(value).name
    return record


def bundle_run(run: Run, output_directory: Path, tfds_name: str, command: str) -> None:
    """Write the models, the history and the record of `run` to `output_directory`."""
    output_directory.mkdir(parents=True, exist_ok=True)
    for filename in (KERAS_MODEL_FILE, "history.csv"):
        shutil.copyfile(run.path / filename, output_directory / filename)
    if (run.path / ONNX_MODEL_FILE).is_file():
        shutil.copyfile(run.path / ONNX_MODEL_FILE, output_directory / ONNX_MODEL_FILE)
    else:  # the JAX backend does not write one
        (output_directory / ONNX_MODEL_FILE).unlink(missing_ok=True)  # it would be from the previous weights
        log_message(f"Note: {run.path} has no {ONNX_MODEL_FILE}, so the bundled weights will run in Keras.")
    write_json(output_directory / "run.json", {**remove_local_paths(run.record, tfds_name), "command": command})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run_directory", type=Path)
    parser.add_argument("name", help="the name of the bundled weights")
    parser.add_argument("tfds_name", help="the TFDS name of the run's data, which replaces its local path")
    parser.add_argument("command", help="the training command to record, without local paths")
    arguments = parser.parse_args()
    if ABSOLUTE_PATH_PATTERN.search(arguments.command):
        parser.error(f"`command` must not contain an absolute path. Received {arguments.command!r}.")
    run = Run.open(arguments.run_directory)
    if not run.complete:
        parser.error(f"The run in {run.path} has not finished, or is missing its {KERAS_MODEL_FILE}.")
    bundle_run(run, BUNDLED_WEIGHTS_DIRECTORY / arguments.name, arguments.tfds_name, arguments.command)


if __name__ == "__main__":
    main()
