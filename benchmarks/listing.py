"""The time of `nin inspect`, as a function of the number of files."""

import shutil
from pathlib import Path

from common import time_nin_command

FILE_COUNTS = (5_000, 50_000, 500_000)
CLASS_COUNT = 10
FILES_PER_DIRECTORY = 10


def get_parent_directory(file_index: int) -> str:
    """Return the directory of file `file_index`, relative to the data directory."""
    directory_index = file_index // FILES_PER_DIRECTORY
    return f"class{directory_index % CLASS_COUNT}/{directory_index}"


def measure_listing_time(temporary_directory: Path) -> None:
    """Time the command on class directories, and on a table whose files share `FILES_PER_DIRECTORY` base names."""
    data_directory = temporary_directory / "data"
    for file_count in FILE_COUNTS:
        for file_index in range(0, file_count, FILES_PER_DIRECTORY):
            (data_directory / get_parent_directory(file_index)).mkdir(parents=True)
        image_paths = [data_directory / get_parent_directory(index) / f"{index}.jpg" for index in range(file_count)]
        for image_path in image_paths:
            image_path.touch()
        directory_seconds = time_nin_command("inspect", data_directory)

        table_lines = ["file,label\n"]
        for file_index, image_path in enumerate(image_paths):
            label = file_index % FILES_PER_DIRECTORY
            relative_path = f"{get_parent_directory(file_index)}/{label}.jpg"
            image_path.rename(data_directory / relative_path)
            table_lines.append(f"{relative_path},{label}\n")
        table_path = data_directory / "labels.csv"
        table_path.write_text("".join(table_lines))
        table_seconds = time_nin_command("inspect", table_path)

        print(f"{file_count:,} files: directories {directory_seconds:.2f} s, table {table_seconds:.2f} s", flush=True)
        shutil.rmtree(data_directory)
