"""A frozen convolution's filters are transformed or packed once."""

import pytest
import torch
from operators import image
from threads import using

from nano_accel.ops import convolution, frozen
from nano_accel.system import native_library

pytestmark = pytest.mark.usefixtures("kernels", "every_pass_applies")


@pytest.mark.parametrize(
    ("weight", "options"),
    [
        ((32, 48, 3, 3), {"padding": 1}),
        ((144, 80, 3, 3), {}),
        ((64, 64, 1, 5), {"padding": (0, 2)}),
        ((83, 70, 3, 3), {"padding": 1, "stride": 2}),
        ((300, 40, 1, 1), {"stride": 2}),
        ((3, 160, 5, 5), {"padding": 2}),
        ((64, 3, 7, 7), {"padding": 3, "stride": 2, "dilation": 2}),
        ((40, 24, 4, 4), {"stride": 2, "output_padding": 0}),
    ],
    ids=str,
)
@pytest.mark.parametrize("threads", [1, 5])
def test_they_are_made_once_and_again_after_a_change(monkeypatch, weight, options, threads):
    torch.manual_seed(0)
    is_transposed = "output_padding" in options
    find = convolution.transposed_candidates if is_transposed else convolution.candidates
    x, weight = image(2, weight[not is_transposed], 11, 13), torch.randn(weight)
    _, ours = find(x, weight, **options).implementations.values()
    made, call = [], native_library.call

    def noting(name, *given):
        if (
            name in ("winograd_filters", "direct_pack")
            and given[-3 - (name != "direct_pack")] is not None
        ):
            made.append(name)
        return call(name, *given)

    def results(weight):
        output = ours(x, weight, None)
        return output, *torch.autograd.grad(output, x, output.detach().cos())

    monkeypatch.setattr(native_library, "call", noting)
    with using(threads), frozen.cache.held():
        for changes in range(2):
            expected = results(weight.clone().requires_grad_())
            for _ in range(4):
                torch.testing.assert_close(results(weight), expected, rtol=0, atol=0)
            assert len(made) == 2 * (changes + 1)
            weight.data[1, 2, 0, 0] += 1


def test_a_large_filters_transform_takes_no_room():
    x, weight = image(1, 256, 4, 4), torch.randn(256, 256, 3, 3)
    with frozen.cache.held():
        for _ in range(3):
            convolution.candidates(x, weight).implementations["Winograd"](x, weight, None)
        assert frozen.kept_bytes() == 0
