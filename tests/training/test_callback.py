import copy
import itertools

import keras
import numpy as np
import pytest

from nin_keras import NINError, StagewisePretraining, build_cnn, build_dsn, build_mpnin, build_nin, pretrain
from nin_keras.models.graph import iterate_sublayers
from nin_keras.models.structure import ModelStructure
from tests.helpers import TWO_BLOCKS, are_weights_equal, make_square_images, read_csv

pytestmark = pytest.mark.core
X, Y = make_square_images(48)
LOSS = "sparse_categorical_crossentropy"


def build_compiled_model(build=build_mpnin, blocks=TWO_BLOCKS, loss=LOSS, **options):
    model = build((16, 16, 3), 3, blocks=blocks, **options)
    model.compile("adam", loss, metrics=["accuracy"])
    return model


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return X[index::3], Y[index::3]


def create_interrupt_callback(interrupted_epoch):
    def raise_interrupt(epoch, logs):
        if epoch == interrupted_epoch:
            raise KeyboardInterrupt

    return keras.callbacks.LambdaCallback(on_epoch_begin=raise_interrupt)


def test_stagewise_pretraining_updates_one_block_per_stage_before_fit_updates_all():
    model = build_compiled_model(blocks=[((8, 8), 3, "max"), *TWO_BLOCKS], dropout=0.5)
    blocks, parameter_count = ModelStructure(model).blocks, model.count_params()
    snapshots, included_blocks = [[block.get_weights() for block in blocks]], []

    class StageRecorder(keras.callbacks.Callback):
        def on_train_end(self, logs=None):
            snapshots.append([block.get_weights() for block in blocks])
            sublayers = list(iterate_sublayers(self.model))
            included_blocks.append([block.convs[0] in sublayers for block in blocks])
            assert self.model is model or not any(isinstance(layer, keras.layers.Dropout) for layer in sublayers)

    callback = StagewisePretraining(X, Y, callbacks=lambda: [StageRecorder()])
    model.fit(X, Y, callbacks=[callback, StageRecorder()], verbose=0)
    for stage, (old_weights, new_weights) in enumerate(itertools.pairwise(snapshots)):
        for index in range(3):
            change_flags = {
                not np.array_equal(*pair) for pair in zip(old_weights[index], new_weights[index], strict=True)
            }
            assert change_flags == {stage in (index, 3)}
    assert included_blocks[:3] == [[True, False, False], [True, True, False], [True, True, True]]
    assert list(callback.histories) == ["block_1", "block_2", "block_3"]
    assert model.count_params() == parameter_count
    assert not any("temporary" in layer.name for layer in iterate_sublayers(model))
    assert all(layer.trainable for layer in iterate_sublayers(model))


@pytest.mark.slow
def test_pretrain_updates_one_convolution_per_stage_in_layer_mode():
    model = build_compiled_model(build_nin)
    convs = [conv for block in ModelStructure(model).blocks for conv in block.convs]
    snapshots = [[conv.get_weights() for conv in convs]]
    recorder = keras.callbacks.LambdaCallback(
        on_train_end=lambda _: snapshots.append([conv.get_weights() for conv in convs])
    )
    histories = pretrain(model, X, Y, mode="layer", callbacks=lambda: [recorder], verbose=False)
    assert list(histories) == ["block_1.1", "block_1.2", "block_2.1", "block_2.2"]
    is_unchanged = [list(map(are_weights_equal, *pair)) for pair in itertools.pairwise(snapshots)]
    assert is_unchanged == (np.eye(4) == 0).tolist()


@pytest.mark.parametrize("data_format", ["one-hot", "PyDataset", "tf.data"])
@pytest.mark.slow
def test_stagewise_pretraining_reduces_loss_for_each_data_format(data_format):
    if data_format == "tf.data":
        data = (pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices((X, Y)).batch(16),)
    else:
        data = (Batches(),) if data_format == "PyDataset" else (X, np.eye(3)[Y])
    model = build_compiled_model(loss="categorical_crossentropy" if data_format == "one-hot" else LOSS)
    callback = copy.deepcopy(StagewisePretraining(*data, epochs=4, validation_data=data if data[1:] else data[0]))
    assert callback.x is data[0]
    model.fit(*data, callbacks=[callback], shuffle=False, verbose=0)
    for history in callback.histories.values():
        assert len(history["val_accuracy"]) == 4 and history["loss"][-1] < history["loss"][0]
    assert len(callback.histories) == 2


@pytest.mark.slow
def test_early_stopping_ends_only_its_own_stage_or_fit(capsys):
    def create_callbacks():
        return [keras.callbacks.EarlyStopping(min_delta=100, patience=1)]

    callback = StagewisePretraining(X, Y, epochs=9, validation_split=0.25, callbacks=create_callbacks)
    history = build_compiled_model().fit(
        X, Y, epochs=9, validation_split=0.25, callbacks=[callback, *create_callbacks()], verbose=2
    )
    assert [len(logs["loss"]) for logs in (*callback.histories.values(), history.history)] == [2, 2, 2]
    assert "pre-train 2/2 block_2, epoch 2/9" in capsys.readouterr().err


@pytest.mark.slow
def test_stagewise_pretraining_is_skipped_for_resumed_fit_or_trained_model(tmp_path):
    def fit_with_backup(model, *extra_callbacks):
        callback = StagewisePretraining(X, Y)
        callbacks = [callback, keras.callbacks.BackupAndRestore(tmp_path / "backup"), *extra_callbacks]
        return callback, model.fit(X, Y, epochs=3, callbacks=callbacks, verbose=0)

    with pytest.raises(KeyboardInterrupt):
        fit_with_backup(build_compiled_model(), create_interrupt_callback(2))
    callback, history = fit_with_backup(model := build_compiled_model())
    assert history.epoch == [2] and not callback.histories

    trained_model = build_compiled_model()
    trained_model.set_weights(model.get_weights())
    callback, history = fit_with_backup(trained_model)
    assert history.epoch == [0, 1, 2] and not callback.histories


def test_pretrain_restores_weights_and_trainable_flags_when_interrupted():
    model = build_compiled_model()
    frozen_layer = ModelStructure(model).blocks[0].units[0][1]
    frozen_layer.trainable = False
    initial_weights, trainable_count = model.get_weights(), len(model.trainable_weights)
    with pytest.raises(KeyboardInterrupt):
        pretrain(model, X, Y, epochs=2, callbacks=lambda: [create_interrupt_callback(1)], verbose=False)
    assert are_weights_equal(model.get_weights(), initial_weights)
    assert not frozen_layer.trainable and len(model.trainable_weights) == trainable_count


def test_pretrain_updates_model_nested_in_sequential():
    inner_model = build_mpnin((16, 16, 3), 3, blocks=TWO_BLOCKS)
    model = keras.Sequential([keras.Input((16, 16, 3)), keras.layers.RandomFlip("horizontal"), inner_model])
    initial_weights = inner_model.get_weights()
    assert list(pretrain(model, X, Y, verbose=False)) == ["block_1", "block_2"]
    assert not any(map(np.array_equal, initial_weights, inner_model.get_weights()))
    assert len(ModelStructure(model).layers) == 7


def test_stagewise_pretraining_raises_when_only_fit_has_validation_split():
    with pytest.raises(NINError, match=r"Pass `validation_split=0\.25`"):
        build_compiled_model().fit(X, Y, validation_split=0.25, callbacks=[StagewisePretraining(X, Y)], verbose=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X / 255, "y": Y}, "scaled to 0-1"),
        ({"x": X, "y": Y + 1}, "label 3, out of range"),
        ({"x": X[:, :8], "y": Y}, r"shape \(16, 16, 3\)"),
        ({"x": X, "y": Y[:5]}, "each of 48 images"),
        ({"x": X}, "with labels"),
        ({"x": iter([(X, Y)])}, "only once"),
        ({"x": X, "y": Y, "optimizer": "adam"}, "`optimizer` must be a function"),
    ],
)
def test_pretrain_rejects_invalid_arguments(arguments, message):
    with pytest.raises(NINError, match=message):
        pretrain(build_compiled_model(), **arguments)


def build_on_backbone():
    keras.utils.set_random_seed(0)
    backbone = keras.Sequential([keras.Input((16, 16, 3)), keras.layers.Rescaling(1 / 255), keras.layers.Conv2D(8, 3)])
    backbone.trainable = False
    return build_compiled_model(blocks=None, backbone=backbone)


class WeightedBatches(keras.utils.PyDataset):
    def __init__(self, *arrays):
        super().__init__()
        self.arrays = arrays

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return tuple(array[index::3] for array in self.arrays)


@pytest.mark.parametrize("source", ["fit", "callback", "dataset", "small weights"])
def test_linear_probe_ignores_samples_of_zero_weight(source):
    images, labels, weights = np.tile(X, (3, 1, 1, 1)), np.r_[Y, (Y + 1) % 3, (Y + 1) % 3], np.arange(144) < 48
    weights = weights * (1e-6 if source == "small weights" else 1.0)
    expected_model, model = build_on_backbone(), build_on_backbone()
    pretrain(expected_model, X, Y, epochs=0, verbose=False)
    if source == "fit":
        model.compile(keras.optimizers.SGD(0.0), LOSS)
        model.fit(images, labels, sample_weight=weights, callbacks=[StagewisePretraining(images, labels, 0)], verbose=0)
    elif source == "dataset":
        pretrain(model, WeightedBatches(images, labels, weights), epochs=0, verbose=False)
    else:
        pretrain(model, images, labels, epochs=0, sample_weight=weights, verbose=False)
    np.testing.assert_allclose(model(X), expected_model(X), atol=1e-3)


@pytest.mark.parametrize("build", [build_on_backbone, build_compiled_model])
def test_stages_use_class_weight_of_fit(build):
    labels = np.where(np.arange(48) < 12, 0, 1)  # unrelated to the images, so the class weights decide
    model = build()
    model.compile(keras.optimizers.SGD(0.0), LOSS)
    callback = StagewisePretraining(X, labels, epochs=4)
    model.fit(X, labels, class_weight={0: 1.0, 1: 0.001, 2: 1.0}, callbacks=[callback], verbose=0)
    assert np.mean(np.argmax(model(X), axis=1) == 0) > 0.8


def test_companion_losses_use_sample_weight():
    model = build_compiled_model(build_dsn)
    assert model.train_on_batch(X, Y, sample_weight=np.zeros(48), return_dict=True)["loss"] == 0


def test_stagewise_pretraining_rejects_sample_weight_of_fit_when_data_differ():
    with pytest.raises(NINError, match="Pass `sample_weight=` to the callback too"):
        build_compiled_model().fit(
            X, Y, sample_weight=np.ones(48), callbacks=[StagewisePretraining(Batches())], verbose=0
        )


def test_pretrain_rejects_dict_batches_and_suggests_as_supervised():
    dataset = pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices({"image": X, "label": Y}).batch(16)
    with pytest.raises(NINError, match="as_supervised=True"):
        pretrain(build_compiled_model(), dataset)


@pytest.mark.parametrize("function", [build_mpnin, build_cnn, build_dsn, StagewisePretraining])
def test_check_keywords_names_called_function_for_unexpected_keyword(function):
    with pytest.raises(TypeError, match=rf"{function.__name__}\(\) got an unexpected keyword argument 'widht'"):
        function((16, 16, 3), 3, widht=2)


@pytest.mark.parametrize("has_backbone", [False, True])
def test_each_stage_is_scored_on_validation_data_of_fit_and_logged_by_name(has_backbone, tmp_path):
    def create_loggers(stage):
        can_write_events = keras.backend.backend() == "tensorflow"
        tensorboard = [keras.callbacks.TensorBoard(tmp_path / stage, write_graph=False)] if can_write_events else []
        return [keras.callbacks.CSVLogger(tmp_path / f"{stage}.csv"), *tensorboard]

    backbone = keras.Sequential([keras.Input((16, 16, 3)), keras.layers.Conv2D(8, 1, activation="relu")])
    model = build_compiled_model(blocks=None, backbone=backbone) if has_backbone else build_compiled_model()
    model.compile(keras.optimizers.SGD(0.0), LOSS)
    stages = StagewisePretraining(X, Y, epochs=0 if has_backbone else 1, callbacks=create_loggers)
    x_val, y_val = X[:10], np.array([0, 1, 2, 0, 1, 2, 0, 0, 0, 1])  # the last three labels are wrong
    model.fit(X, Y, validation_data=(x_val, y_val), callbacks=[stages], verbose=0)
    assert list(stages.histories) == (["head"] if has_backbone else ["block_1", "block_2"])
    for stage, history in stages.histories.items():
        assert [float(row["val_accuracy"]) for row in read_csv(tmp_path / f"{stage}.csv")] == history["val_accuracy"]
        assert keras.backend.backend() != "tensorflow" or list((tmp_path / stage).glob("validation/events*"))
    assert not has_backbone or stages.histories["head"]["val_accuracy"] == [pytest.approx(0.7)]
