"""The `fit` callback for stagewise pre-training."""

import copy
import inspect
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from nin_keras.config.signatures import check_keywords, expand_forwarded_signature
from nin_keras.errors import NINError
from nin_keras.training.pretraining import Histories, check_pretraining_arguments, pretrain


@expand_forwarded_signature(pretrain, without=("model",))
class StagewisePretraining(keras.callbacks.Callback):
    """Pre-train the model block by block before the first epoch of `fit`, which then fine-tunes the whole model.

    Keras does not give callbacks the data of `fit`, so pass the same data and `validation_split` here. The
    `validation_data`, `class_weight` and `sample_weight` of `fit` also apply to the stages. Pre-training is skipped if
    `fit` is resumed, or if the model has trained weights. Afterwards, the `histories` attribute maps each stage's name
    to its history, which includes the validation scores.

    Args:
        x: An array of images with values in 0-255, a `tf.data.Dataset` or a `PyDataset`.
        y: Sparse, one-hot or multi-hot labels, if `x` is an array.
        epochs: The number of epochs per stage. With 0, a backbone stays frozen, and only its head is fitted.
        **options: Further arguments of `pretrain`.

    >>> model = build_mpnin((16, 16, 3), 3, blocks=[Block((8, 8)), Block((8,))])
    >>> model.compile("adam", "sparse_categorical_crossentropy")
    >>> pretraining = StagewisePretraining(x, y, epochs=1)
    >>> history = model.fit(x, y, epochs=2, callbacks=[pretraining], verbose=0)
    >>> list(pretraining.histories)
    ['block_1', 'block_2']
    """

    def __init__(self, x: Any, y: Any = None, epochs: int = 1, **options: Any) -> None:
        super().__init__()
        check_keywords(StagewisePretraining, options)
        check_pretraining_arguments(x, y, epochs, options.get("optimizer"), options.get("callbacks"))
        self.x = x
        self.y = y
        self.epochs = epochs
        self.options = options
        self.histories: Histories = {}

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # `on_train_begin` may be called before `BackupAndRestore` or a tuner has restored the weights.
        if epoch == 0 and int(keras.ops.convert_to_numpy(self.model.optimizer.iterations)) == 0:
            fit_arguments = self._get_fit_arguments()
            self._check_validation_split(fit_arguments)
            options = {
                "verbose": self.params.get("verbose") != 0,
                **self._get_validation_options(fit_arguments),
                **self._get_weight_options(fit_arguments),
                **self.options,
            }
            self.histories = pretrain(self.model, self.x, self.y, self.epochs, **options)

    def _get_fit_arguments(self) -> dict[str, Any]:
        """Return the arguments of the running `fit`, which are available only from its stack frame.

        By this time, `fit` has removed the samples of its `validation_split` from the arrays.
        """
        frame = inspect.currentframe()
        while frame and not (frame.f_code.co_name == "fit" and frame.f_locals.get("self") is self.model):
            frame = frame.f_back
        return dict(frame.f_locals) if frame else {}

    def _check_validation_split(self, fit_arguments: dict[str, Any]) -> None:
        """Raise `NINError` if pre-training would train on samples that `fit` holds out."""
        fit_split = fit_arguments.get("validation_split")
        if not fit_split or self.y is None:
            return
        has_validation_data = self.options.get("validation_data") is not None
        pretraining_split = 0 if has_validation_data else self.options.get("validation_split", 0)
        pretraining_sample_count = int(len(self.x) * (1 - pretraining_split))
        if pretraining_sample_count > len(fit_arguments["x"]):
            raise NINError(
                f"`fit` holds out validation_split={fit_split}, and pre-training would train on those images. "
                f"Pass `validation_split={fit_split}` to StagewisePretraining too."
            )

    def _get_validation_options(self, fit_arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the validation data of `fit` as options, unless `self.options` has some, or it is a generator."""
        has_own_data = self.options.keys() & {"validation_data", "validation_split"}
        if has_own_data or isinstance(fit_arguments.get("validation_data"), Iterator):
            return {}
        return {name: fit_arguments.get(name) for name in ("validation_data", "validation_steps")}

    def _get_weight_options(self, fit_arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the `class_weight` or `sample_weight` of `fit` as an option, unless `self.options` has either."""
        if self.options.keys() & {"class_weight", "sample_weight"}:
            return {}
        if fit_arguments.get("sample_weight") is None:
            return {"class_weight": fit_arguments.get("class_weight")}
        sample_weights = np.ravel(fit_arguments["sample_weight"])
        if self.y is None or not np.array_equal(np.asarray(self.y)[: len(sample_weights)], fit_arguments["y"]):
            raise NINError(
                "`fit` has a `sample_weight`, but its data differ from those of StagewisePretraining. Pass "
                "`sample_weight=` to the callback too, or `sample_weight=None` to weight its images equally."
            )
        held_out_count = len(self.x) - len(sample_weights)
        return {"sample_weight": np.pad(sample_weights, (0, held_out_count), constant_values=1)}

    def __deepcopy__(self, memo: dict[int, Any]) -> "StagewisePretraining":
        """Return a shallow copy. KerasTuner deep-copies callbacks, and a `tf.data.Dataset` cannot be copied."""
        clone = copy.copy(self)
        clone.histories = {}
        return clone
