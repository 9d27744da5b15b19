"""Measure `nin update` against training again: python benchmarks/updating.py SET [--out DIR]

SET is a directory whose train/ and test/ subdirectories contain one directory per class, at any depth. Every tenth
class is left out of a first run, and is then added from five of its training images.
"""

import argparse
import json
import shutil
import statistics
from pathlib import Path

import common

CLASS_STRIDE, NEW_IMAGE_COUNT = 10, 5


def copy_images(dataset_directory: Path, output_directory: Path) -> list[str]:
    """Write the datasets `old`, `new` and `new_test`, with one directory per class. Return the new classes."""
    class_names = sorted({path.parent.name for path in dataset_directory.glob("train/**/*.jpg")})
    new_classes = class_names[CLASS_STRIDE // 2 :: CLASS_STRIDE]
    for split, new_part in (("train", "new"), ("test", "new_test")):
        for directory in {path.parent for path in dataset_directory.glob(f"{split}/**/*.jpg")}:
            paths, part = sorted(directory.glob("*.jpg")), new_part if directory.name in new_classes else "old"
            if part == "new":
                paths = paths[:: len(paths) // NEW_IMAGE_COUNT][:NEW_IMAGE_COUNT]
            target_directory = output_directory / part / split / directory.name
            target_directory.mkdir(parents=True, exist_ok=True)
            for path in paths:
                shutil.copy2(path, target_directory)
    return new_classes


def measure_accuracy(run_directory: Path, data_directory: Path) -> float:
    _, output = common.time_python_command("-m", "nin_keras", "evaluate", run_directory, data_directory, "--json")
    return json.loads(output)["accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", type=Path, metavar="SET")
    parser.add_argument(
        "--out", type=Path, default=Path("runs/update-benchmark"), help="finished runs in it are reused"
    )
    arguments = parser.parse_args()
    directory = arguments.out
    common.print_system_info()
    new_classes = copy_images(arguments.set, directory)
    old, new = directory / "old", directory / "new"
    for name, sources in (("first", [old]), ("retrained", [old, new])):
        common.time_nin_command("train", *sources, "--flip", "--resume", "--out", directory / name)
    shutil.rmtree(directory / "updated", ignore_errors=True)
    update_seconds = common.time_nin_command("update", directory / "first", new, "--out", directory / "updated")
    import_seconds = statistics.median(
        common.time_python_command("-c", "import tensorflow, keras")[0] for _ in range(3)
    )
    print(f"{len(new_classes)} new classes: {update_seconds:.1f} s, {update_seconds / import_seconds:.1f} imports")
    print(f"first: {measure_accuracy(directory / 'first', old):.1%} on the old classes")
    for name in ("updated", "retrained"):
        old_accuracy, new_recall = (measure_accuracy(directory / name, data) for data in (old, directory / "new_test"))
        print(f"{name}: {old_accuracy:.1%} on the old classes, {new_recall:.1%} on the new ones")


if __name__ == "__main__":
    main()
