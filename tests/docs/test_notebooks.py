import importlib.metadata

import nbformat
import pytest
from nbclient import NotebookClient

from tests.helpers import ROOT

# Colab imports Pillow before the first cell runs. `drive` is a stub that prints when it is flushed.
COLAB_SETUP = """
import sys, types, PIL.Image
drive = types.SimpleNamespace(mount=lambda path: None, flush_and_unmount=lambda: print("flushed"))
"""


def list_installed_packages():
    importlib.invalidate_caches()
    return {(distribution.name, distribution.version) for distribution in importlib.metadata.distributions()}


@pytest.mark.parametrize("name", [path.stem for path in sorted((ROOT / "colab").glob("*.ipynb"))])
@pytest.mark.slow
def test_notebook_runs_all_cells_without_upgrading_packages(name, image_directory, tmp_path):
    notebook = nbformat.read(ROOT / "colab" / f"{name}.ipynb", as_version=4)
    settings_cell, install_cell, *_ = (cell for cell in notebook.cells if cell.cell_type == "code")
    settings_cell.source += (
        f"{COLAB_SETUP}SOURCE, DATA, PRESET, EPOCHS, TRIALS = {str(ROOT)!r}, {str(image_directory)!r}, 'tiny', 3, 1"
    )
    install_cell.source += "\nUSE_DRIVE = True"
    initial_packages = list_installed_packages()
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    stdout = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", []))
    split = "test" if name == "search" else "validation"
    assert "CPU" in stdout and f"on the {split} split" in stdout and stdout.endswith("flushed\n")
    assert list(tmp_path.glob("nin_runs/**/model.keras")) and initial_packages <= list_installed_packages()
