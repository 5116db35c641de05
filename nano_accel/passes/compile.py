"""Runs the largest blocks of a model that can be compiled exactly through `torch.compile`."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from collections.abc import Iterator

from nano_accel.backends.torch_compile import compile_graphs, compile_stages
from nano_accel.backends.torch_compile.compile_blocks import Blocks
from nano_accel.config.flags import Config
from nano_accel.engine.job import Job
from nano_accel.hooks.chain import Order
from nano_accel.passes.interface import Pass
from nano_accel.system import operating_system


class Compile(Pass):
    """The other passes go on acting on whatever is left uncompiled."""

    name = "compile"

    def is_requested(self, config: Config) -> bool:
        return config.compile

    def skip_reason(self, job: Job) -> str | None:
        if not job.config.compile:
            return "not asked for"
        compiler = os.environ.get("CXX", operating_system.CPP_COMPILER)
        if shutil.which(compiler) is None:
            job.warn(
                f"torch.compile needs a C++ compiler, and there is no {compiler!r}, so the model "
                "runs uncompiled.\nInstall one, name it in CXX, or leave `compile` out."
            )
            return "there is no C++ compiler"
        return None

    @contextlib.contextmanager
    def apply(self, job: Job) -> Iterator[str]:
        blocks = Blocks(job)
        job.compiled = functools.partial(compile_stages.compiled, job)
        job.hooks.calls.models.add(Order.COMPILE, blocks.model_call)
        job.on_model.append(lambda model, _: blocks.name(model))
        job.hooks.calls.layer = blocks.layer_call
        job.hooks.backward.add(Order.COMPILED_BACKWARD, blocks.backward)
        try:
            with compile_graphs.admitting(blocks.admits):
                yield str(blocks)
        finally:
            shared = "compiled each worker's share of the shared calls; elsewhere "
            job.report.applied[self.name] = shared * (self.name in job.report.uses) + str(blocks)
