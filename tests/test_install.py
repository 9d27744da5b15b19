import tomllib

import pytest

from tests.helpers import ROOT, run_python


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="installs from the git repository")
@pytest.mark.slow
def test_wheel_from_git_url_trains_outside_checkout(tmp_path):
    run_python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, f"git+{ROOT.as_uri()}")
    (wheel,) = tmp_path.glob("*.whl")
    run_python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", wheel)
    process_options = {"cwd": tmp_path, "PYTHONPATH": str(tmp_path / "site")}
    assert str(tmp_path) in run_python("-c", "import nin_keras; print(nin_keras.__file__)", **process_options).stdout
    options = ["--epochs", "1", "--width", "0.25", "--pretrain-epochs", "0"]
    assert run_python(tmp_path / "site/bin/nin", "train", *options, **process_options).stdout.startswith(
        "test accuracy"
    )
    template_names = {path.name for path in (ROOT / "export").iterdir() if path.is_file()}
    assert template_names <= {path.name for path in (tmp_path / "site/nin_keras/templates").iterdir()}
    assert wheel.stat().st_size < 15e6 and (tmp_path / "site/nin_keras/weights/tiny-cifar10/model.keras").is_file()


def test_dependencies_exclude_gpl_package_and_offer_jax_cuda_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert not any(name.startswith("pillow-heif") for name in project["dependencies"])
    assert project["optional-dependencies"]["jax-cuda"][0].startswith("jax[cuda12]")
