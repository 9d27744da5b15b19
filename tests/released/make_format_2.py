"""How the files in format_2.zip were written, with commit 58f83b3 installed: python make_format_2.py DIRECTORY"""

import json
import os
import shutil
import sys
from pathlib import Path

import keras
import numpy as np

import nin_keras
from tests.helpers import NAMES, TWO_BLOCKS, squares, write_folder

SETTINGS = {"blocks": TWO_BLOCKS, "epochs": 8, "pretrain_epochs": 2, "batch_size": 16, "precision": "float32"}

os.chdir(sys.argv[1])
images, labels = squares(90)
photos = write_folder(Path("photos"), images, labels)
nin_keras.export(nin_keras.train(photos, "finished", flip=True, **SETTINGS), int8=True, float16=True)
nin_keras.train(photos, "fine-tuning", until_epoch=3, flip=True, **SETTINGS)
nin_keras.train(photos, "skipping", until_epoch=3, skip_easy=0.25, **SETTINGS)
nin_keras.train(photos, "default-stages", until_epoch=3, **{**SETTINGS, "pretrain_epochs": None})

keras.utils.set_random_seed(0)
inputs = keras.Input((16, 16, 3))
backbone = keras.Model(inputs, keras.layers.Conv2D(8, 3, activation="relu")(keras.layers.Rescaling(1 / 255)(inputs)))
nin_keras.train(photos, "backbone", until_epoch=1, backbone=backbone, epochs=3, precision="float32")

# Every second image also has the label "stripe".
striped_images = images.copy()
striped_images[::2, :2] = 255
multi_hot = np.c_[np.eye(3)[labels], np.arange(len(labels)) % 2 == 0].astype("uint8")
np.savez_compressed("stripes.npz", x_train=striped_images, y_train=multi_hot, class_names=[*NAMES, "stripe"])
nin_keras.export(nin_keras.train("stripes.npz", "multi-label", **{**SETTINGS, "epochs": 20}), int8=True)

test_images = squares(4, seed=7)[0]
expected = {}
for run in ("finished", "multi-label"):
    for model in (run, f"{run}/export/savedmodel", *map(str, sorted(Path(run, "export").glob("model*.*")))):
        if not model.endswith(".config"):
            classifier = nin_keras.load(model)
            probabilities, scores = classifier.answers(test_images)
            expected[model] = {
                "probabilities": probabilities.tolist(),
                "labels": classifier.labels(test_images),
                "unfamiliarity": None if scores is None else scores.tolist(),
            }
for paused in ("fine-tuning", "skipping", "default-stages", "backbone"):
    shutil.copytree(paused, "resumed")
    classifier = nin_keras.load(nin_keras.train(out="resumed", resume=True))
    expected[paused] = {"probabilities": classifier.predict(test_images).tolist()}
    shutil.rmtree("resumed")
Path("expected.json").write_text(json.dumps(expected) + "\n")
