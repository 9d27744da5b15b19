import json
import statistics
from unittest.mock import Mock

import pytest

from nin_keras import compare, train
from nin_keras.cli.parser import build_parser
from nin_keras.config.resolution import Hardware, resolve_settings
from nin_keras.config.settings import validate_overrides
from nin_keras.data.sources import load_data, profile_data
from nin_keras.training.building import build_network
from nin_keras.workflows.compare import _compute_equal_time_epochs, _merge_variant_settings
from nin_keras.workflows.studies import STUDIES, Study, Variant
from tests.helpers import TWO_BLOCKS, make_square_images, read_csv


def test_studies_are_listed_in_help_and_have_distinct_buildable_variants(capsys):
    dataset = load_data(make_square_images(9, 32))
    with pytest.raises(SystemExit):
        build_parser().parse_args(["compare", "--help"])
    help_text = capsys.readouterr().out
    for name, study in STUDIES.items():
        assert name in help_text
        user_overrides = {"backbone": "mobilenetv4", "image_size": 32} if name == "transfer" else {"width": 0.1}
        previous_names, previous_settings = set(), set()
        for variant in study.variants:
            overrides = _merge_variant_settings(study, variant, user_overrides)
            settings = resolve_settings(validate_overrides(overrides), profile_data(dataset), Hardware())
            if variant.same_time_as is None:
                assert settings not in previous_settings
            else:
                assert variant.same_time_as in previous_names
            previous_names.add(variant.name)
            previous_settings.add(settings)
            assert build_network(settings, dataset).output_shape == (None, 3)


def test_compare_reports_mean_and_stddev_and_retries_only_failed_runs(image_directory, tmp_path, monkeypatch):
    variants = [Variant("baseline", {}, 10.41), Variant("diverging", {"optimizer": "sgd", "learning_rate": 1e30})]
    monkeypatch.setitem(STUDIES, "small", Study({"model": "nin"}, variants, "shifted"))
    options = {"seeds": 2, "epochs": 1, "blocks": TWO_BLOCKS, "verbose": False}
    baseline_row, diverging_row = compare("small", image_directory, tmp_path, **options)
    records = [json.loads(path.read_text()) for path in tmp_path.glob("runs/*/run.json")]
    accuracies = [record["scores"]["validation"]["accuracy"] for record in records if "scores" in record]
    assert len({record["data"]["fingerprint"] for record in records}) == 1
    assert baseline_row["accuracy"] == pytest.approx(statistics.mean(accuracies), abs=1e-4)
    assert baseline_row["spread"] == pytest.approx(statistics.stdev(accuracies), abs=1e-4)
    assert baseline_row["shifted"][0] == pytest.approx(baseline_row["accuracy"], abs=1e-3)
    assert "2 of 2 seeds" in diverging_row["note"]
    assert read_csv(tmp_path / "results.csv")[0]["paper_error"] == "10.41" and (tmp_path / "results.png").is_file()
    train_spy = Mock(wraps=train)
    monkeypatch.setattr("nin_keras.workflows.compare.train", train_spy)
    assert compare("small", image_directory, tmp_path, **options) == [baseline_row, diverging_row]
    assert [call.kwargs["optimizer"] for call in train_spy.call_args_list] == ["sgd"] * 2


@pytest.mark.slow
def test_compare_records_gradient_norms_and_computes_equal_time_epochs(image_directory, tmp_path, monkeypatch):
    variants = [
        Variant("none"),
        Variant("staged", {"pretrain_epochs": 1}),
        Variant("none, equal time", {}, None, "staged"),
    ]
    monkeypatch.setitem(STUDIES, "small", Study({"model": "nin"}, variants, "gradients"))
    rows = compare("small", image_directory, tmp_path, seeds=1, epochs=1, blocks=TWO_BLOCKS, verbose=False)
    assert len(rows[0]["gradients"]) == 2 and rows[0]["gradients"] == rows[2]["gradients"] != rows[1]["gradients"]
    assert _compute_equal_time_epochs({"seconds": 16}, {"seconds": 10, "epochs": 4, "epoch_seconds": 2}) == 7
