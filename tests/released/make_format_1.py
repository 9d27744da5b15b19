"""How the files in format_1.zip were written, with commit 100bc8b installed: python make_format_1.py FOLDER"""

import json
import os
import sys
from pathlib import Path

import keras
import numpy as np

import nin_keras
from tests.helpers import NAMES, TWO_BLOCKS, randomized, squares, write_folder

SETTINGS = {"blocks": TWO_BLOCKS, "epochs": 8, "pretrain_epochs": 2, "batch_size": 16, "precision": "float32"}

os.chdir(sys.argv[1])
photos = write_folder(Path("photos"), *squares(45))
finished = nin_keras.train(photos, "finished", flip=True, **SETTINGS)
nin_keras.export(finished, int8=True, float16=True)
nin_keras.train(photos, "fine-tuning", until_epoch=3, flip=True, **SETTINGS)
nin_keras.train(photos, "from-init", init=finished, epochs=3, until_epoch=1, precision="float32")
nin_keras.train(photos, "dsn", until_epoch=3, model="dsn", **{**SETTINGS, "pretrain_epochs": 0})

save, calls = np.savez, []


def stop_in_the_second_stage(path, **arrays):
    calls.append(path)
    if len(calls) == 4:
        raise KeyboardInterrupt
    save(path, **arrays)


np.savez = stop_in_the_second_stage
try:
    nin_keras.train(photos, "pre-training", flip=True, **SETTINGS)
except KeyboardInterrupt:
    np.savez = save

keras.utils.set_random_seed(0)
own = randomized(nin_keras.build_mpnin((16, 16, 3), 3, blocks=TWO_BLOCKS, class_names=NAMES))
own.compile(nin_keras.ConvMuon(0.1), "sparse_categorical_crossentropy")
own.fit(*squares(45), epochs=10, verbose=0)
own.save("own.keras")

models = ["finished", "own.keras", "finished/export/savedmodel", *map(str, Path("finished/export").glob("model*"))]
images = squares(4, seed=7)[0]
expected = {model: nin_keras.load(model).predict(images).tolist() for model in sorted(models)}
for paused in ("from-init", "dsn"):
    os.system(f"cp -r {paused} resumed")
    expected[paused] = nin_keras.load(nin_keras.train(out="resumed", resume=True)).predict(images).tolist()
    os.system("rm -r resumed")
Path("expected.json").write_text(json.dumps(expected) + "\n")
