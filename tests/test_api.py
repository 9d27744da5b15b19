"""Every public name is typed, and its docstring has all its parameters and a passing example."""

import doctest
import inspect
import shutil

import keras
import numpy as np
import pytest

import nin_keras
from tests.helpers import ROOT, make_square_images, run_python

PUBLIC_OBJECTS = {name: getattr(nin_keras, name) for name in nin_keras.__all__}
DOCUMENTED_OBJECTS = {**PUBLIC_OBJECTS, "Classification": nin_keras.layers.Classification}
del DOCUMENTED_OBJECTS["layers"]


@pytest.mark.parametrize("name", DOCUMENTED_OBJECTS)
def test_docstring_has_every_parameter_and_example(name):
    public_object = DOCUMENTED_OBJECTS[name]
    docstring = inspect.getdoc(public_object)
    assert ">>> " in docstring
    if not (inspect.isclass(public_object) and issubclass(public_object, Exception)):
        # Layers and optimizers also take Keras's `**kwargs`.
        parameters = set(inspect.signature(public_object).parameters) - {"kwargs"}
        assert {parameter for parameter in parameters if f"    {parameter}: " not in docstring} == set()


@pytest.mark.slow
@pytest.mark.parametrize("name", DOCUMENTED_OBJECTS)
def test_docstring_example_passes_doctest(name, run, image_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(image_directory, "photos")
    shutil.copytree(run.path, "runs/photos")
    shutil.copy(image_directory / "red/2.png", "new.jpg")
    x, y = make_square_images(48)
    namespace = {**PUBLIC_OBJECTS, "keras": keras, "np": np, "x": x, "y": y}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(DOCUMENTED_OBJECTS[name]), namespace, name, None, 0)
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert result.attempted and not result.failed


@pytest.mark.slow
def test_mypy_reports_misuse_of_public_names(tmp_path):
    (tmp_path / "program.py").write_text("""from nin_keras import build_mpnin, evaluate, nonsense, train
score: str = train().accuracy
build_mpnin(widht=2)
evaluate("run")["acuracy"]
""")
    mypy_output = run_python("-m", "mypy", tmp_path / "program.py", cwd=ROOT, check=False).stdout
    assert all(f"program.py:{line}: error" in mypy_output for line in range(1, 5))


@pytest.mark.slow
@pytest.mark.parametrize("first_statement", ["nin_keras.Augmentation", "import nin_keras.models.graph", "import keras"])
def test_classes_are_registered_with_keras_for_any_import_order(first_statement):
    names = [
        keras.saving.get_registered_name(PUBLIC_OBJECTS[name]) for name in ("MLPConv", "ConvMuon", "DeepSupervision")
    ]
    print_statement = f"print(all(map(keras.saving.get_registered_object, {names})))"
    script = f"import nin_keras; {first_statement}; import keras; {print_statement}"
    assert run_python("-c", script).stdout.split() == ["True"]
