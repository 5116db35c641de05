import dataclasses

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nano_accel import ConfigError, NanoTrainer, accelerate
from nano_accel.config import flags as config

FLAGS = [field.name for field in dataclasses.fields(config.Config) if field.name != "counted_by"]


def parse(**flags):
    return config.parse(flags)


def test_no_flags_give_the_defaults():
    assert parse() == parse(num_processes=None, precision=None) == config.Config()


def test_the_typed_keywords_are_the_flags():
    assert list(config.Flags.__annotations__) == FLAGS


@pytest.mark.parametrize(
    ("dtype", "spellings"),
    [
        (torch.float64, [64, "64", "fp64", "double", "64-true"]),
        (torch.float32, [32, "FP32", "float32", "32-true"]),
        (torch.float16, [16, "16-mixed", "half"]),
        (torch.bfloat16, ["bf16", "BF16", "bf16-mixed", "torch.bfloat16"]),
    ],
)
def test_a_precision_has_several_spellings(dtype, spellings):
    assert {parse(precision=each).precision for each in (dtype, *spellings)} == {dtype}


def test_int16_is_an_arithmetic_and_no_dtype_to_cast_to():
    assert {parse(precision=each).precision for each in ("int16", torch.int16)} == {"int16"}


def test_values_take_one_form():
    parsed = parse(
        num_processes=numpy.int64(2),
        cpu_for_each_process=[range(2), {3, 2}],
        channels_last="AUTO",
        disable="fused",
    )
    expected = config.Config(2, "user", cpu_for_each_process=((0, 1), (2, 3)), disable=("fused",))
    assert parsed == expected
    assert type(parsed.num_processes) is int


@pytest.mark.parametrize(
    ("flags", "whole", "scaled"),
    [
        ({}, False, False),
        ({"auto_lr": False}, False, False),
        ({"split_batches": True}, False, False),
        ({"auto_lr": True}, True, True),
        ({"split_batches": False}, True, True),
        ({"split_batches": False, "auto_lr": False}, True, False),
    ],
)
def test_two_flags_choose_the_data_mode(flags, whole, scaled):
    assert (parse(**flags).whole_batches, parse(**flags).scales_lr) == (whole, scaled)


@pytest.mark.parametrize("entry", [accelerate, NanoTrainer])
@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        *(({"num_processes": bad}, "1 to 256") for bad in (0, -1, 257, 2.0, True, "2")),
        *(({"precision": bad}, "64, 32, 16, 'bf16'") for bad in (8, "bf32", True, torch.int8)),
        ({"channels_last": 1}, "'auto', True, False"),
        ({"sync_batchnorm": None}, "True, False"),
        ({"distributed_backend": "mpi"}, "'subprocess', 'spawn'"),
        ({"process_group_backend": "nccl"}, "None, 'gloo'"),
        *(({"cpu_for_each_process": bad}, "[[0, 1], [2, 3]]") for bad in ([0], [[]], [[-1]], "0")),
        ({"cpu_for_each_process": [[0], [1], [2]], "num_processes": 2}, "has 3 lists"),
        ({"split_batches": True, "auto_lr": True}, "Leave one of them out"),
        *(({"timeout": bad}, "above 0") for bad in (0, -1, "5", True, float("nan"))),
        ({"shard_embeddings": [1]}, "module names"),
        ({"num_processes": "auto", "auto_lr": True}, "Give num_processes a number"),
        ({"disable": ["fuse"]}, "Did you mean 'fused'?"),
        ({"num_proceses": 2}, "Did you mean 'num_processes'?"),
    ],
)
def test_a_bad_flag_is_refused_at_once_with_advice(entry, flags, advice):
    with pytest.raises(ConfigError) as caught:
        entry(**flags)
    assert advice in str(caught.value)
    assert isinstance(caught.value, ValueError)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    st.dictionaries(
        st.sampled_from(FLAGS),
        st.recursive(
            st.none() | st.booleans() | st.integers(-1, 64) | st.floats() | st.text(max_size=3),
            lambda inner: st.lists(inner, max_size=2),
            max_leaves=4,
        ),
        max_size=2,
    )
)
def test_any_value_is_refused_by_name_or_has_a_form_that_parses_to_itself(flags):
    try:
        parsed = parse(**flags)
    except ConfigError as error:
        assert any(name in str(error) for name in flags)
    else:
        assert parse(**{name: getattr(parsed, name) for name in FLAGS}) == dataclasses.replace(
            parsed, counted_by="user"
        )
