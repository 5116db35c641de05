from concurrent.futures import ThreadPoolExecutor

from chains import installed
from torch.utils.data import DataLoader

from nano_accel.hooks import loaders


class Subclass(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def adding(text):
    return lambda proceed, loader: loaders.Epoch((x + text for x in proceed(loader)), loader)


def test_earlier_wrappers_are_outermost_and_all_end_with_the_block():
    loader = DataLoader(["a", "b"], batch_size=None)
    with installed("loaders", adding(" outer"), adding(" inner")):
        assert list(loader) == ["a inner outer", "b inner outer"]
        assert len(iter(loader)) == 2
    assert list(loader) == ["a", "b"]


def test_a_subclass_made_inside_the_block_is_reached():
    with installed("loaders", adding("!")):
        assert list(Subclass(["a"], batch_size=None)) == ["a!"]


def test_another_threads_epoch_is_left_alone():
    with installed("loaders", adding("!")), ThreadPoolExecutor() as threads:
        assert threads.submit(list, DataLoader(["a"], batch_size=None)).result() == ["a"]
