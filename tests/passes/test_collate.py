import collections

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from nano_accel import accelerate
from nano_accel.passes import collate

Pair = collections.namedtuple("Pair", "x y")
IMAGES = np.arange(9 * 24, dtype=np.float32).reshape(9, 2, 3, 4)
FIELDS = {
    **{f"{t} array": lambda i, t=t: IMAGES[i].astype(t) for t in [*"?bBhHilqefdFU", ">f4"]},
    **{f"{t} number": lambda i, t=t: np.dtype(t).type(i) for t in "?bBhHilqefdFU"},
    "no dimension": lambda i: np.array(i),
    "grey": lambda i: IMAGES[i, :1],
    "pixel": lambda i: IMAGES[i, :, :1, :1],
    "transposed": lambda i: IMAGES[i].transpose(2, 0, 1),
    "channels-last clip": lambda i: IMAGES[i : i + 1].transpose(0, 3, 1, 2),
    "flipped": lambda i: IMAGES[i, ::-1],
    "one flipped": lambda i: IMAGES[i, :: -1 if i == 3 else 1],
    "empty": lambda i: IMAGES[i, :0],
    "ragged": lambda i: np.ones(i + 1),
    "mixed dtypes": lambda i: IMAGES[i].astype("f" if i else "l"),
    "mixed numbers": lambda i: np.float32(0.5) if i else np.int64(1),
    "mixed kinds": lambda i: torch.tensor(IMAGES[i]) if i else IMAGES[i],
    "ragged lists": lambda i: [IMAGES[i]] * (1 + (i == 3)),
    "other keys": lambda i: {i == 3: IMAGES[i]},
    "named": lambda i: Pair(IMAGES[i], i),
    "nested": lambda i: {"a": [IMAGES[i], str(i)], "b": (i, i / 2, torch.tensor(i))},
    "none": lambda i: None,
}


def described(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.stride(), value.untyped_storage().resizable(), value.tolist()
    if isinstance(value, (dict, list, tuple)):
        return type(value), [*map(described, value.items() if type(value) is dict else value)]
    return value


def outcome(function, *args):
    try:
        return described(function(*args))
    except Exception as error:
        return type(error), str(error)


@pytest.mark.parametrize("name", FIELDS)
def test_batches_and_errors_are_plain(name):
    for wrap in (lambda x: x, lambda x: (IMAGES[0], x), lambda x: {"x": IMAGES[0], "y": x}):
        batch = [wrap(FIELDS[name](i)) for i in range(9)]
        assert outcome(collate.collated, batch) == outcome(default_collate, batch)


@pytest.mark.parametrize("kind", [torch.Tensor, np.ndarray, np.int64, dict, tuple])
def test_a_users_function_in_the_table_is_called(monkeypatch, kind):
    monkeypatch.setitem(default_collate_fn_map, kind, lambda batch, collate_fn_map: len(batch))
    batch = [{"pair": (image, np.int64(1))} for image in IMAGES]
    assert outcome(collate.collated, batch) == outcome(default_collate, batch)


def test_a_loaders_arrays_do_not_become_tensors_one_by_one(monkeypatch):
    loader = DataLoader(Subset([*zip(IMAGES, np.arange(9), strict=True)], [*range(9)] * 2), 9)
    expected, fast = outcome(list, loader), accelerate(lambda loader: [*loader])
    monkeypatch.setattr(torch, "as_tensor", lambda *given: pytest.fail("one by one"))
    assert described(fast(loader)) == expected
    assert "loader" in fast.report.applied
