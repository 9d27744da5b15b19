import errno
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from nin_keras import NINError
from nin_keras.data import cache
from nin_keras.data.sources import load_data
from tests.helpers import make_square_images, run_python, write_image_directory


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("NIN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "images"


def test_eviction_deletes_only_expired_entries(cache_directory, tmp_path):
    load_data(write_image_directory(tmp_path / "old", *make_square_images(3)))
    (entry_directory,) = cache_directory.glob("[!.]*")
    entry_like_name = f"{'a' * 16}-{'b' * 16}"
    user_files = [
        cache_directory / "holiday/a.png",
        cache_directory / "holiday/index.json",
        cache_directory / entry_like_name / "a.png",
        cache_directory / "loose.png",
    ]
    user_files += [tmp_path / "elsewhere/index.json", cache_directory / entry_like_name / ".partial-notes.txt"]
    for path in user_files:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    (cache_directory / f"{'c' * 16}-{'d' * 16}").symlink_to(tmp_path / "elsewhere")
    for path in cache_directory.rglob("*"):
        os.utime(path, (time.time() - 40 * 86400,) * 2)
    load_data(write_image_directory(tmp_path / "new", *make_square_images(3)))
    assert not entry_directory.exists() and all(path.exists() for path in user_files)


def test_load_data_decodes_once_for_concurrent_calls(cache_directory, tmp_path, monkeypatch):
    directory = write_image_directory(tmp_path / "source", *make_square_images(9))
    decode_to_file, calls = cache._decode_to_file, []

    def decode_slowly(*arguments):
        calls.append(arguments)
        time.sleep(0.2)
        return decode_to_file(*arguments)

    monkeypatch.setattr(cache, "_decode_to_file", decode_slowly)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(load_data, [directory] * 2)
    assert len(calls) == 1 and first.compute_fingerprint() == second.compute_fingerprint()


@pytest.mark.parametrize(
    "corrupt_text", [lambda text: text[:50], lambda _: "[]", lambda text: text.replace('"keys": [', '"keys": [1,')]
)
def test_load_data_rebuilds_corrupt_cache_entry(cache_directory, tmp_path, corrupt_text):
    expected = load_data(write_image_directory(tmp_path / "source", *make_square_images(9)))
    (index_path,) = cache_directory.glob("*/index.json")
    index_path.write_text(corrupt_text(index_path.read_text()))
    assert load_data(tmp_path / "source").compute_fingerprint() == expected.compute_fingerprint()


def test_load_data_names_cache_directory_when_full_or_unwritable(cache_directory, image_directory, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(NINError, match=f"{cache_directory}: 120 images of 16×16 need.*NIN_CACHE_DIR"):
        load_data(image_directory)
    monkeypatch.setenv("NIN_CACHE_DIR", __file__)
    with pytest.raises(NINError, match=r"test_cache\.py.*NIN_CACHE_DIR"):
        load_data(image_directory)


def test_load_data_retries_io_error_and_caches_decode_error(cache_directory, tmp_path, monkeypatch):
    directory, open_path = write_image_directory(tmp_path / "source", *make_square_images(9)), Path.open
    (directory / "red/corrupt.png").write_bytes(b"not an image")

    def open_unless_denied(path, *arguments, **options):
        if path.name == "2.png":
            raise PermissionError(errno.EACCES, "Permission denied")
        return open_path(path, *arguments, **options)

    monkeypatch.setattr(cache, "_decode_to_file", decode := Mock(wraps=cache._decode_to_file))
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_unless_denied)
        assert [len(load_data(directory).splits["train"]) for _ in range(2)] == [8, 8]
    assert [len(load_data(directory).splits["train"]) for _ in range(2)] == [9, 9] and decode.call_count == 2


WORKER_PROGRAM = """
import multiprocessing, sys, nin_keras

def count_wrong_labels(batches):
    pairs = (batches[index % len(batches)] for index in range(300))
    return sum(int((2 - images.mean(axis=(1, 2)).argmax(axis=1) != labels).sum()) for images, labels in pairs)

def count_in_inherited_batches(_):
    return count_wrong_labels(training_batches)

if __name__ == "__main__":
    training_batches, _ = nin_keras.image_batches(sys.argv[1], 16)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        print(sum(pool.map(count_in_inherited_batches, range(4), 1)))
    for method in ("spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.apply(count_wrong_labels, [training_batches]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="requires the fork start method")
@pytest.mark.slow
def test_image_batches_yields_correct_samples_under_each_start_method(image_directory, tmp_path):
    (tmp_path / "program.py").write_text(WORKER_PROGRAM)
    assert run_python(tmp_path / "program.py", image_directory).stdout.split() == ["0", "0", "0"]
