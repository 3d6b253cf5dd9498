"""Compiles every Triton kernel for real GPUs, which needs none, and prints what the PTX holds."""

import json
import re
from dataclasses import replace

import triton
from triton.backends.compiler import GPUTarget

from recall.kernels import tiles
from recall.kernels.delta import triton_kernels as delta
from recall.kernels.mamba2 import triton_kernels as mamba2
from recall.state.formats import FP32, S16, StateFormat

SQ = StateFormat(16, 64, 48)
FORMATS = [SQ, S16, FP32, StateFormat(0, 128, 0), replace(SQ, rounding="dither", stored_scale=True)]
BUILDS = [  # small rows compile quickly; without SAVE, the forward kernel is the one that decodes
    *((mamba2, format, 128, {}) for format in FORMATS),
    (delta, SQ, 128, {}),
    (delta, S16, 128, {"KDA": True}),
    (delta, FP32, 16, {}),
    (delta, StateFormat(16, 0, 0), 16, {"SAVE": False}),
    (delta, StateFormat(0, 16, 0), 16, {"KDA": True, "SAVE": False}),
    (delta, StateFormat(3, 9, 4, rounding="dither", stored_scale=True), 16, {"KDA": True}),
]


def compiled(kernel, format, N, flags, architecture, options):
    constants = tiles.constants(format, 128, 64, 8, N) | {"SAVE": True, "KDA": False} | flags
    constants = {name: x for name, x in constants.items() if name in kernel.arg_names}
    floats = "*fp32" if format == FP32 else "*fp16"
    types = {"T": "i32", "old_floats": floats, "new_floats": floats} | dict.fromkeys(constants, "constexpr")
    types |= dict.fromkeys(("old8", "old4", "new8", "new4"), "*i8")
    source = triton.compiler.ASTSource(kernel, {name: types.get(name, "*fp32") for name in kernel.arg_names}, constants)
    result = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
    inexact = re.findall(r"\b(?:fma|mad)\.\S*f32\S*|\bdiv\.(?:full|approx)|\batom\.|\bred\.", result.asm["ptx"])
    return {"cubin": len(result.asm["cubin"]), "inexact": sorted(set(inexact))}


if __name__ == "__main__":
    found = {
        f"{module.__name__}.{kernel.__name__} {format} sm_{sm}": compiled(kernel, format, *build, sm, tiles.OPTIONS)
        for module, format, *build in BUILDS
        for kernel in (module.forward, module.backward)
        for sm in (80, 90)
    }
    fused = compiled(mamba2.forward, SQ, 128, {}, 90, tiles.OPTIONS | {"enable_fp_fusion": True})
    print(json.dumps({"kernels": found, "fused": fused}))
