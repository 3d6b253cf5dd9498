"""Recall's decoding kernel beside vLLM's for a BF16 state, compiled for sm_90. No GPU is needed.

`python -m tests.vllm.kernel_costs` prints the table of docs/performance.md. Triton either compiles or interprets in one
process, so the bytes and the rounds of loops are counted in a second.
"""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from unittest import mock

from tests.vllm.environment import ON_GPU

os.environ["TRITON_INTERPRET"] = "1" if "interpret" in sys.argv else "0"

# isort: split
import torch
from vllm.model_executor.layers.mamba.ops import mamba_ssm
from vllm.third_party.flash_linear_attention.ops import fused_recurrent_gated_delta_rule_packed_decode

from tests.kernels.compile_triton import compiling
from tests.kernels.costs import (
    BATCH,
    PUBLISHED,
    bytes_in_a_batch,
    costs_of,
    decode,
    instructions_run,
    lines_run,
    moved_bytes,
    published_layer,
)
from tests.vllm.rig.worker import mend_linear_attention_kernels

H100 = "NVIDIA_H100_80GB_HBM3"  # the name under which vLLM keeps its tuned settings
BYTES_A_SECOND = 3.35e12
INSTRUCTIONS_A_SECOND = 132 * 4 * 1.98e9  # its multiprocessors, their schedulers, and the highest clock

zeros = partial(torch.zeros, dtype=torch.bfloat16)


def stock_step(layer):
    """Runs one sequence as vLLM's layer does, with the settings that it takes at `BATCH`."""
    H, P, N, G = layer.H, layer.P, layer.N, layer.G
    state = zeros(2, H, P, N)
    page = torch.ones(1, dtype=torch.int32)
    if layer.rule == "delta":
        gates = (zeros(1, H), zeros(1, H), torch.zeros(H), torch.zeros(H))
        rest = (N**-0.5, state, zeros(1, 1, H, P), page, True)
        fused_recurrent_gated_delta_rule_packed_decode(zeros(1, 2 * G * N + H * P), *gates, *rest)
        return
    with mock.patch.object(mamba_ssm, "get_ssm_device_name", lambda: H100):
        tuned = mamba_ssm.try_get_optimal_ssm_config(P, N, BATCH, H, "bfloat16", False)
    inputs = (zeros(1, H, P), zeros(1, H, 1).expand(1, H, P), torch.zeros(H, 1, 1).expand(H, P, N))
    rest = (zeros(1, G, N), zeros(1, G, N), zeros(H, 1).expand(H, P), zeros(H, 1).expand(H, P))
    with mamba_ssm.override_ssm_config(tuned), mock.patch("torch.accelerator.device_index", nullcontext):
        mamba_ssm.selective_state_update(
            state, *inputs, *rest, dt_softplus=True, state_batch_indices=page, out=zeros(1, H, P)
        )


def interpreted(name):
    """Returns the bytes that both kernels move for a sequence, and the lines that one of Recall's programs runs."""
    layer = published_layer(name)
    group = published_layer(name, heads=layer.H // layer.G)
    moved = [round(layer.G * bytes_in_a_batch(group)), moved_bytes(partial(stock_step, layer))]
    return moved, lines_run(partial(decode, published_layer(name, heads=1)))


def show(name, moved, lines):
    layer = published_layer(name)
    with compiling(90) as found:
        decode(layer)
        stock_step(layer)
    own, stock = (costs_of(*each) for each in found)
    rows = [
        ("Recall", own, instructions_run(found[0][0], lines) * own.warps, layer.page_bytes),
        ("vLLM", stock, stock.instructions * stock.warps, 2 * layer.H * layer.P * layer.N),  # it has no loop
    ]
    for (title, kernel, work, state), size in zip(rows, moved, strict=True):
        least = 1e6 * BATCH * max(size / BYTES_A_SECOND, work / INSTRUCTIONS_A_SECOND)
        cells = (kernel.registers, kernel.spilled, kernel.barriers, f"{size:,} ({size / state / 2:.2f})", f"{work:,}")
        print(name, title, *cells, f"{least:.0f}", sep=" | ")


if __name__ == "__main__" and "interpret" in sys.argv:
    mend_linear_attention_kernels()
    print(json.dumps(list(map(interpreted, PUBLISHED))))
elif __name__ == "__main__":
    assert not ON_GPU, "hide the GPU with CUDA_VISIBLE_DEVICES="
    said = subprocess.run([sys.executable, "-m", __spec__.name, "interpret"], stdout=subprocess.PIPE, check=True).stdout
    print("model | kernel | registers | spilled | barriers | bytes | warp instructions | least microseconds")
    for name, counted in zip(PUBLISHED, json.loads(said.splitlines()[-1]), strict=True):
        show(name, *counted)
