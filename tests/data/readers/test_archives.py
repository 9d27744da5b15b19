import os
import shutil
import time
import zipfile

import pytest

from nin_keras import NINError, inspect
from nin_keras.data.readers import archives


def write_zip(path, names, replacements=()):
    with zipfile.ZipFile(path, "w") as archive:
        for index, name in enumerate(names):
            archive.writestr(name, str(index))
    for placeholder, raw_name in replacements:
        path.write_bytes(path.read_bytes().replace(placeholder, raw_name))
    return path


def test_extract_archive_decodes_utf_8_names_and_rejects_invalid_names(tmp_path):
    without_utf_8_flag = write_zip(tmp_path / "a.zip", ["QQQ/a.png", "été/a.png"], [(b"QQQ", "表".encode())])
    assert inspect(without_utf_8_flag)["class_names"] == ["été", "表"]
    with pytest.raises(NINError, match="unknown encoding"):
        inspect(write_zip(tmp_path / "b.zip", ["QQ/a.png", "b/a.png"], [(b"QQ", "表".encode("shift_jis"))]))
    with pytest.raises(NINError, match=r"two different files named 'a/1\.png'"):
        inspect(write_zip(tmp_path / "c.zip", ["a/1.png", "QQQ.png"], [(b"QQQ", b"a/1")]))


def test_extract_archive_reuses_cache_entry_and_removes_expired_entry(tmp_path):
    extracted_directory = archives.extract_archive(write_zip(tmp_path / "a.zip", ["a/old.png"]))
    assert archives.extract_archive(shutil.copy(tmp_path / "a.zip", tmp_path / "copy.zip")) == extracted_directory
    os.utime(extracted_directory.parent, (time.time() - 40 * 86400,) * 2)
    archives.extract_archive(write_zip(tmp_path / "b.zip", ["a/new.png"]))
    assert not extracted_directory.parent.exists()
