"""The transfer-learning baseline, which follows the Keras guide: python benchmarks/stock_transfer.py SET

It trains a dense head on the frozen MobileNetV4 backbone for 10 epochs with Adam. It then fine-tunes all layers for 5
epochs at a learning rate of 1e-4, and prints the test accuracy.
"""

import argparse
from pathlib import Path

import keras
from keras import layers

from nin_keras.backbones import mobilenetv4
from nin_keras.backbones.weights import load_backbone_weights
from nin_keras.models.on_backbone import IMAGENET_MEAN, IMAGENET_STDDEV

IMAGE_SIZE = (224, 224)
INPUT_SHAPE = (*IMAGE_SIZE, 3)


def build_backbone() -> keras.Model:
    pixels = keras.Input(INPUT_SHAPE)
    last_feature_maps, *_ = mobilenetv4.build_feature_maps(pixels, load_backbone_weights("mobilenetv4"))
    return keras.Model(pixels, last_feature_maps)


def build_classifier(backbone: keras.Model, class_count: int) -> keras.Model:
    standardization = layers.Normalization(mean=IMAGENET_MEAN, variance=[stddev**2 for stddev in IMAGENET_STDDEV])
    head = [layers.GlobalAveragePooling2D(), layers.Dropout(0.2), layers.Dense(class_count, "softmax")]
    augmentation = layers.RandomFlip("horizontal")
    return keras.Sequential([keras.Input(INPUT_SHAPE), augmentation, standardization, backbone, *head])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, metavar="SET", help="a directory with train/ and test/ subdirectories")
    directory = parser.parse_args().directory

    keras.utils.set_random_seed(0)
    training_data = keras.utils.image_dataset_from_directory(directory / "train", image_size=IMAGE_SIZE, verbose=False)
    test_data = keras.utils.image_dataset_from_directory(directory / "test", image_size=IMAGE_SIZE, verbose=False)
    backbone = build_backbone()
    model = build_classifier(backbone, len(training_data.class_names))
    for is_backbone_trainable, learning_rate, epoch_count in ((False, 1e-3, 10), (True, 1e-4, 5)):
        backbone.trainable = is_backbone_trainable
        model.compile(keras.optimizers.Adam(learning_rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
        model.fit(training_data, epochs=epoch_count, shuffle=False, verbose=0)
    _, accuracy = model.evaluate(test_data, verbose=0)
    print(accuracy)


if __name__ == "__main__":
    main()
