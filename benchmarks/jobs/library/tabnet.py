"""pytorch-tabnet: the classifier with its defaults, on 20,000 rows of 54 features."""

from __future__ import annotations

import numpy as np
from pytorch_tabnet.tab_model import TabNetClassifier
from sklearn.datasets import make_classification

X, Y = make_classification(20_000, 54, n_informative=20, n_classes=7, random_state=0)
X = X.astype(np.float32)


def train() -> list[float]:
    model = TabNetClassifier(seed=0, verbose=0, device_name="cpu")
    model.fit(X[:18_000], Y[:18_000], eval_set=[(X[18_000:], Y[18_000:])], max_epochs=7)
    return [float(loss) for loss in model.history["loss"]]
