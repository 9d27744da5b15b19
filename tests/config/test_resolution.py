import inspect
import pkgutil
from dataclasses import replace

import numpy as np
import pytest

from nin_keras import NINError
from nin_keras.config.model_spec import ModelSpec
from nin_keras.config.networks import NETWORKS
from nin_keras.config.resolution import Hardware, InitialModel, resolve_settings
from nin_keras.config.settings import NETWORK_GROUP, get_setting_names, validate_overrides
from nin_keras.data.sources import load_data, profile_data
from tests.helpers import CLASS_NAMES, make_square_images


def resolve_overrides(dataset, replica_count=1, initial_model=None, **overrides):
    hardware = Hardware(replica_count=replica_count)
    return resolve_settings(validate_overrides(overrides), profile_data(dataset), hardware, initial_model)


def test_resolve_settings_adapts_batch_size_and_epochs_to_sample_count():
    small, sample = resolve_overrides(load_data(make_square_images(90))), resolve_overrides(load_data())
    assert (small.batch_size, small.epochs, small.pretrain_epochs) == (32, 115, 9.33)  # 28 steps per stage
    assert (sample.batch_size, sample.epochs, sample.pretrain_epochs) == (96, 7, 0.5)
    assert resolve_overrides(load_data(make_square_images(90)), replica_count=3, epochs=2).batch_size == 33


def test_resolve_settings_schedules_stages_only_for_mpnin():
    dataset = load_data()

    def get_schedule(**overrides):
        settings = resolve_overrides(dataset, **overrides)
        return settings.model, settings.batch_norm, settings.pretrain_epochs, settings.epochs

    assert get_schedule(model="nin", batch_norm=True) == get_schedule(preset="sprint") == ("nin", True, 0, 8)
    assert get_schedule() == get_schedule(preset="sprint", model="mpnin") == ("mpnin", True, 0.5, 7)
    assert get_schedule(recipe="best") == ("mpnin", True, 1, 58)
    assert get_schedule(epochs=3) == ("mpnin", True, 0.44, 3) and get_schedule(pretrain_epochs=2)[2:] == (2, 8)


def test_resolve_settings_enables_flip_only_for_override_or_flippable_tfds_dataset():
    dataset = load_data(make_square_images(9))
    assert not resolve_overrides(dataset).flip and not resolve_overrides(dataset, recipe="best").flip
    assert resolve_overrides(dataset, flip=True).flip
    assert resolve_overrides(replace(dataset, kind="tfds", source="cifar10")).flip is True
    assert resolve_overrides(replace(dataset, kind="tfds", source="svhn_cropped")).flip is False


def test_resolve_settings_uses_published_values_for_paper_recipe():
    dataset = load_data(make_square_images(9))
    settings = resolve_overrides(dataset, recipe="paper")
    assert (settings.model, settings.preset, settings.whitening, settings.optimizer) == ("nin", "cifar", "zca", "sgd")
    assert (settings.epochs, settings.batch_size, settings.dropout, settings.pretrain_epochs) == (260, 128, 0.5, 0)
    assert resolve_overrides(dataset, recipe="paper", preset="svhn").whitening == "lcn"


def test_resolve_settings_enables_skip_easy_and_adds_epochs_only_for_large_dataset():
    large_dataset = load_data((np.zeros((20_000, 1, 1, 1), "uint8"), np.arange(20_000) % 2))
    settings = resolve_overrides(large_dataset)
    assert (settings.skip_easy, settings.epochs) == (0.375, 11)
    assert resolve_overrides(large_dataset, skip_easy=0).epochs == 7
    assert resolve_overrides(large_dataset, epochs=5).epochs == 5
    for overrides in ({"epochs": 2}, {"recipe": "paper"}, {"model": "nin"}):
        assert not resolve_overrides(large_dataset, **overrides).skip_easy
    assert not resolve_overrides(load_data(make_square_images(99))).skip_easy


def test_resolve_settings_enables_balance_only_for_imbalanced_classes():
    assert resolve_overrides(load_data((make_square_images(100)[0], np.arange(100) < 5))).balance
    assert not resolve_overrides(load_data(make_square_images(99))).balance


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"epochs": 0}, "`epochs` must be at least 1"),
        ({"shrink": 0.2}, "Without a backbone"),
        ({"epochs": 2.5}, "must be an integer"),
        ({"epoch": 3}, "Unknown setting 'epoch'"),
        ({"model": "maxout", "width": 2}, "no option 'width'"),
        ({"model": "alexnet", "pretrain_epochs": 1}, "no mlpconv blocks"),
        ({"head_dropout": 0.5}, "dense head"),
        ({"class_relu": True, "balance": True}, "cannot pass the ReLU"),
        ({"image_size": 99_999}, "1 to 2048"),
        ({"optimizer": "sgd", "adam_ratio": 0.1}, "`adam_ratio` applies only to the optimizer 'muon'"),
        ({"recipe": "paper", "adam_ratio": 0.1}, "`adam_ratio` applies only to the optimizer 'muon'"),
    ],
)
def test_resolve_settings_rejects_invalid_overrides(overrides, message):
    with pytest.raises(NINError, match=message):
        resolve_overrides(load_data(make_square_images(9)), **overrides)


def test_resolve_settings_rejects_pretrain_epochs_with_init(tmp_path):
    dataset = load_data(make_square_images(9))
    arguments = {"initial_model": InitialModel(ModelSpec(tuple(CLASS_NAMES), (16, 16))), "init": tmp_path}
    assert resolve_overrides(dataset, **arguments).pretrain_epochs == 0
    with pytest.raises(NINError, match="no pre-training for `pretrain_epochs`"):
        resolve_overrides(dataset, **arguments, pretrain_epochs=1)


@pytest.mark.parametrize("name", NETWORKS)
def test_network_options_equal_network_settings_in_builder_signature(name):
    builder = pkgutil.resolve_name(f"nin_keras.models.{NETWORKS[name].builder}")
    assert NETWORKS[name].options == inspect.signature(builder).parameters.keys() & get_setting_names(NETWORK_GROUP)


@pytest.mark.parametrize("overrides", [{"head_grid": 2}, {"pretraining": "layer"}])
def test_resolve_settings_rejects_stage_setting_for_model_without_stages(overrides):
    dataset = load_data(make_square_images(9))
    with pytest.raises(NINError, match="Set `pretrain_epochs`"):
        resolve_overrides(dataset, model="nin", **overrides)
    assert resolve_overrides(dataset, model="nin", pretrain_epochs=1, **overrides).pretrain_epochs == 1
