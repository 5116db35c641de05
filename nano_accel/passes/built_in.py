"""The built-in passes, in the order in which they are applied."""

from nano_accel.passes.allocator import Allocator
from nano_accel.passes.base import Pass
from nano_accel.passes.channels_last import ChannelsLast
from nano_accel.passes.compile import Compile
from nano_accel.passes.embedding import ShardEmbeddings
from nano_accel.passes.fused import Fused
from nano_accel.passes.ipex import Ipex
from nano_accel.passes.loader import BatchedLoader
from nano_accel.passes.lr import AutoLR
from nano_accel.passes.matmul import Matmul
from nano_accel.passes.precision import Precision
from nano_accel.passes.shared_step import SharedStep
from nano_accel.passes.sparsity import Sparsity

BUILT_IN: tuple[Pass, ...] = (
    Allocator(),
    Precision(),
    Sparsity(),
    ShardEmbeddings(),
    Ipex(),
    Compile(),
    ChannelsLast(),
    Matmul(),
    AutoLR(),
    SharedStep(),
    Fused(),
    BatchedLoader(),
)
