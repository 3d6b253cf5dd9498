"""A Mamba-2 or a Qwen3.5 in llama.cpp's file format, with a tokenizer of bytes."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from recall.models.mamba2.geometry import Geometry
from recall.models.mamba2.model import Mamba2

_BYTES = 256  # its tokenizer needs a token for each
_CONTEXT = 2**20


def _write(writer: Any, layers: int, vocabulary: int, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Finishes a file whose sizes are entered. The tensors have transformers' names, and are FP32 or BF16."""
    import gguf

    others = range(_BYTES, vocabulary)
    writer.add_context_length(_CONTEXT)
    writer.add_block_count(layers)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*(f"<0x{byte:02X}>" for byte in range(_BYTES)), *(f"token{index}" for index in others)])
    writer.add_token_types([gguf.TokenType.BYTE] * _BYTES + [gguf.TokenType.NORMAL] * len(others))
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == writer.arch)
    names = gguf.get_tensor_name_map(architecture, layers)
    for name, x in tensors:
        theirs = names.get_name(name.replace("dt_bias", "dt_proj.bias"), (".weight", ".bias"))
        if x.dtype == torch.bfloat16:
            writer.add_tensor(theirs, x.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(theirs, x.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _of_mamba2(name: str, x: Tensor, g: Geometry, dtype: torch.dtype) -> Tensor:
    """Returns a parameter in the shape and the terms that llama.cpp reads."""
    if Mamba2.in_compute_type(name):
        return x.to(dtype)
    if name.endswith("A_log"):
        return -x.exp()[:, None]
    if name.endswith(".D"):
        return x[:, None]
    if name.endswith("conv1d.weight"):
        return x[:, 0]
    return x.view(g.groups, -1) if name.endswith("mixer.norm.weight") else x


def write_mamba2(path: Path, model: Mamba2, dtype: torch.dtype) -> None:
    """The projections and the embeddings are written in `dtype`, which is FP32 or BF16."""
    import gguf

    g = model.geometry
    writer = gguf.GGUFWriter(path, "mamba2")
    writer.add_embedding_length(g.d_model)
    writer.add_feed_forward_length(0)
    writer.add_head_count(g.heads)  # some builds size the input projection by it
    writer.add_ssm_conv_kernel(g.conv_width)
    writer.add_ssm_inner_size(g.inner)
    writer.add_ssm_state_size(g.state_size)
    writer.add_ssm_time_step_rank(g.heads)
    writer.add_ssm_group_count(g.groups)
    writer.add_layer_norm_rms_eps(g.eps)
    tensors = ((name, _of_mamba2(name, x.detach().float(), g, dtype)) for name, x in model.named_parameters())
    _write(writer, g.layers, g.vocabulary, tensors)


def _of_qwen(name: str, x: Tensor) -> Tensor:
    """transformers keeps the weight of each norm as its distance from 1, except in the recurrent layer."""
    if name.endswith("A_log"):
        return -x.exp()
    if name.endswith("conv1d.weight"):
        return x[:, 0]
    return x + 1 if name.endswith("norm.weight") and ".linear_attn." not in name else x


def write_qwen(path: Path, stock: Any) -> None:
    """Takes transformers' text model in FP32. It has a key head for each value head, so no head is reordered."""
    import gguf

    config = stock.config
    rotary = config.rope_parameters
    turned = int(config.head_dim * rotary["partial_rotary_factor"])
    writer = gguf.GGUFWriter(path, "qwen35")
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(turned)
    writer.add_rope_dimension_sections([*(len(range(axis, turned // 2, 3)) for axis in range(3)), 0])  # in turn
    writer.add_rope_freq_base(rotary["rope_theta"])
    writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    tensors = ((name, _of_qwen(name, x.detach())) for name, x in stock.named_parameters())
    _write(writer, config.num_hidden_layers, config.vocab_size, tensors)
