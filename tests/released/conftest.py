import json
import zipfile
from pathlib import Path

import pytest


@pytest.fixture
def expected(request, tmp_path, monkeypatch):
    """Extract the test module's ARCHIVE into the working directory, and return the outputs recorded in it."""
    monkeypatch.chdir(tmp_path)
    archive = Path(__file__).with_name(request.module.ARCHIVE)
    zipfile.ZipFile(archive).extractall()
    for path in tmp_path.glob("*/run.json"):  # each records the absolute path of its data
        path.write_text(path.read_text().replace(f"/tmp/{archive.stem}", tmp_path.as_posix()))
    return json.loads(Path("expected.json").read_text())
