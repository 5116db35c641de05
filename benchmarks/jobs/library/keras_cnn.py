"""Keras 3 on the torch backend: a two-block convnet on Fashion-MNIST, through fit()."""

from __future__ import annotations

import os

import numpy as np

from benchmarks.jobs.data import fashion_bytes

os.environ["KERAS_BACKEND"] = "torch"

import keras
from keras import layers

IMAGES, LABELS = fashion_bytes("t10k")
X, Y = IMAGES.reshape(-1, 28, 28, 1).astype(np.float32) / 255, LABELS.astype(np.int64)


def train() -> list[float]:
    keras.utils.set_random_seed(0)
    stack = [keras.Input((28, 28, 1))]
    for width in 32, 64:
        stack += layers.Conv2D(width, 3, activation="relu"), layers.MaxPooling2D()
    stack += layers.Flatten(), layers.Dropout(0.5), layers.Dense(10, activation="softmax")
    model = keras.Sequential(stack)
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(X, Y, batch_size=128, epochs=2, validation_split=0.1, verbose=0).history
    return [*history["loss"], *history["val_loss"]]
