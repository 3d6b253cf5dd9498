"""Compiles every Triton kernel for real GPUs, which needs none, and prints what the PTX holds."""

import json
import re
from dataclasses import replace

import triton
from triton.backends.compiler import GPUTarget

from recall.kernels.mamba2 import triton as gpu
from recall.kernels.mamba2 import triton_kernels as gpu_kernels
from recall.state.formats import FP32, S16, StateFormat

SQ = StateFormat(16, 64, 48)
FORMATS = [SQ, S16, FP32, StateFormat(0, 128, 0), replace(SQ, rounding="dither", stored_scale=True)]


def compiled(kernel, format, architecture, options):
    constants = gpu.constants(format, 128, 64, 8, 128) | ({"SAVE": True} if "SAVE" in kernel.arg_names else {})
    floats = "*fp32" if format == FP32 else "*fp16"
    types = {"T": "i32", "old_floats": floats, "new_floats": floats} | dict.fromkeys(constants, "constexpr")
    types |= dict.fromkeys(("old8", "old4", "new8", "new4"), "*i8")
    source = triton.compiler.ASTSource(kernel, {name: types.get(name, "*fp32") for name in kernel.arg_names}, constants)
    result = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
    inexact = re.findall(r"\b(?:fma|mad)\.\S*f32\S*|\bdiv\.(?:full|approx)|\batom\.|\bred\.", result.asm["ptx"])
    return {"cubin": len(result.asm["cubin"]), "inexact": sorted(set(inexact))}


if __name__ == "__main__":
    found = {
        f"{kernel.__name__} {format} sm_{architecture}": compiled(kernel, format, architecture, gpu.OPTIONS)
        for kernel in (gpu_kernels.forward, gpu_kernels.backward)
        for format in FORMATS
        for architecture in (80, 90)
    }
    fused = compiled(gpu_kernels.forward, SQ, 90, gpu.OPTIONS | {"enable_fp_fusion": True})
    print(json.dumps({"kernels": found, "fused": fused}))
