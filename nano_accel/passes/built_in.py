"""The built-in passes, in the order in which they are applied."""

from nano_accel.ops import catalog
from nano_accel.passes.allocator import Allocator
from nano_accel.passes.blas import Blas
from nano_accel.passes.channels_last import ChannelsLast
from nano_accel.passes.compile import Compile
from nano_accel.passes.embedding import ShardEmbeddings
from nano_accel.passes.fused import Fused
from nano_accel.passes.gradients import Gradients
from nano_accel.passes.graph import Graph
from nano_accel.passes.interface import Pass
from nano_accel.passes.ipex import Ipex
from nano_accel.passes.kernels import Kernel
from nano_accel.passes.loader import BatchedLoader
from nano_accel.passes.loss_scale import LossScaling
from nano_accel.passes.lr import AutoLR
from nano_accel.passes.plans import Plans
from nano_accel.passes.precision import Precision
from nano_accel.passes.shared_step import SharedStep
from nano_accel.passes.sparsity import Sparsity
from nano_accel.passes.timing import Timing
from nano_accel.passes.tuning import Tuning

BUILT_IN: tuple[Pass, ...] = (
    Allocator(),
    Tuning(),
    Precision(),
    LossScaling(),
    Sparsity(),
    ShardEmbeddings(),
    Ipex(),
    Compile(),
    ChannelsLast(),
    *map(Kernel, catalog.operators()),
    Blas(),
    Graph(),
    Plans(),
    AutoLR(),
    SharedStep(),
    Fused(),
    Gradients(),
    BatchedLoader(),
    Timing(),
)
