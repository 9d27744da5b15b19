"""Each tutorial runs as written, and prints what it shows."""

import contextlib
import io
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT

FENCED_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def run_block(language, code, namespace):
    """Return what a `python` or `sh` block writes to standard output and standard error."""
    if language == "python":
        with contextlib.redirect_stdout(output := io.StringIO()), contextlib.redirect_stderr(output):
            exec(code, namespace)
        return output.getvalue()
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(
        ["sh", "-ec", code], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert result.returncode == 0, result.stdout
    return result.stdout


def mask_numbers(text):
    """Measured figures differ between machines, and so does the alignment of their columns."""
    return " ".join(re.sub(r"\d[\d,.]*(e[-+]\d+)?", "#", text).split())


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "docs/tutorials").glob("*.md")))
@pytest.mark.slow
def test_tutorial_prints_the_output_that_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    namespace, output = {}, ""
    for language, content in FENCED_BLOCK.findall((ROOT / f"docs/tutorials/{name}.md").read_text()):
        if language in ("python", "sh"):
            output = run_block(language, content, namespace)
        elif language == "text":
            for expected_text in re.split(r"\n|\.\.\.", content):  # `...` stands for omitted text
                assert mask_numbers(expected_text) in mask_numbers(output)
