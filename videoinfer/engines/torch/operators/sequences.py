"""Operators on sequences of tokens: attention, rotary positions and recurrent layers."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from .registry import OnnxNode, TorchOp, operator


@operator("Attention")
def _attention(node: OnnxNode) -> TorchOp:
    node.require(not any(map(node.has, (4, 5, 6))), "a cache of keys and values")
    node.require(not any(node.proto.output[1:]), "more than one output")
    for option, default in (("softcap", 0), ("left_window_size", -1), ("right_window_size", -1)):
        node.choice(option, default)
    is_causal, scale = bool(node.attribute("is_causal")), node.attribute("scale")
    is_flat = node.example().ndim == 3
    heads = node.attribute("q_num_heads"), *[node.attribute("kv_num_heads")] * 2
    if node.has(3):
        keys = node.example(1).shape[-2]
        node.require(node.example(3).shape[-1] == keys, "a mask that is shorter than its keys")
        node.require(not is_causal, "both a mask and is_causal")
    node.resolved.update((4, 5, 6))

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        if is_flat:
            q, k, v = (_by_head(x, count) for x, count in zip((q, k, v), heads, strict=True))
        y = functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )
        return y.transpose(1, 2).flatten(2) if is_flat else y

    return attend


def _by_head(x: Tensor, heads: int) -> Tensor:
    return x.reshape(*x.shape[:2], heads, -1).transpose(1, 2)


@operator("RotaryEmbedding")
def _rotary_embedding(node: OnnxNode) -> TorchOp:
    is_flat, heads = node.example().ndim == 3, node.attribute("num_heads")
    is_interleaved = node.attribute("interleaved")
    rotary_width = node.attribute("rotary_embedding_dim")

    def rotate(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None) -> Tensor:
        x = _by_head(x, heads) if is_flat else x
        half = (rotary_width or x.shape[-1]) // 2
        if positions is not None:
            cos, sin = cos[positions], sin[positions]
        cos, sin = cos[:, None, :, :half], sin[:, None, :, :half]
        pair_axis, pairs = (-1, (half, 2)) if is_interleaved else (-2, (2, half))
        a, b = x[..., : 2 * half].reshape(*x.shape[:-1], *pairs).unbind(pair_axis)
        y = torch.stack([a * cos - b * sin, a * sin + b * cos], pair_axis).flatten(-2)
        y = torch.cat([y, x[..., 2 * half :]], -1) if 2 * half < x.shape[-1] else y
        return y.transpose(1, 2).flatten(2) if is_flat else y

    return rotate


# From what a token adds to the gates, the recurrent weights and bias, and the state, to the next.
_Cell = Callable[[Tensor, Tensor, Tensor, list[Tensor]], list[Tensor]]


def _lstm_cell(given: Tensor, weights: Tensor, bias: Tensor, state: list[Tensor]) -> list[Tensor]:
    gates, size = torch.baddbmm(given + bias, state[0], weights), state[0].shape[-1]
    input_gate, output_gate, forget_gate = gates[..., : 3 * size].sigmoid().chunk(3, -1)
    memory = torch.addcmul(forget_gate * state[1], input_gate, gates[..., 3 * size :].tanh())
    return [output_gate * memory.tanh(), memory]


def _gru_cell(resets_last: bool) -> _Cell:
    def step(given: Tensor, weights: Tensor, bias: Tensor, state: list[Tensor]) -> list[Tensor]:
        [hidden], cut = state, 2 * state[0].shape[-1]
        own = torch.baddbmm(bias, hidden, weights)
        update, reset = (given[..., :cut] + own[..., :cut]).sigmoid().chunk(2, -1)
        if resets_last:
            recalled = reset * own[..., cut:]
        else:
            recalled = torch.baddbmm(bias[..., cut:], reset * hidden, weights[..., cut:])
        return [torch.lerp((given[..., cut:] + recalled).tanh(), hidden, update)]

    return step


@operator("LSTM", "GRU")
def _recurrent(node: OnnxNode) -> TorchOp:
    is_lstm = node.proto.op_type == "LSTM"
    direction = node.choice("direction", "forward", "reverse", "bidirectional")
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    node.choice("activations", ([b"Sigmoid", b"Tanh"] + [b"Tanh"] * is_lstm) * len(backwards))
    for option, default in (("clip", None), ("input_forget", 0), ("layout", 0)):
        node.choice(option, default)
    node.require(set(node.constant(4, default=[])) <= {len(node.example())}, "sequence_lens")
    node.require(not node.has(7), "peepholes")
    node.resolved.add(7)
    cell = _lstm_cell if is_lstm else _gru_cell(bool(node.attribute("linear_before_reset")))
    count = len(node.proto.output)

    def in_order(x: Tensor) -> Tensor:
        """Each direction's tokens as it reads them, or back again."""
        return torch.stack([x[i].flip(0) if flips else x[i] for i, flips in enumerate(backwards)])

    def run(
        x: Tensor, w: Tensor, r: Tensor, biases: Tensor | None = None, *first: Tensor | None
    ) -> tuple[Tensor, ...]:
        if biases is None:
            biases = x.new_zeros(len(w), 2 * w.shape[1])
        input_bias, bias = biases[:, None].chunk(2, -1)
        given = in_order(x @ w.mT[:, None] + input_bias[:, None])
        blank = x.new_zeros(len(w), x.shape[1], r.shape[2])
        state = [blank if each is None else each for each in (*first, None, None)][: 1 + is_lstm]
        hidden = []
        for token in given.unbind(1):
            state = cell(token, r.mT, bias, state)
            hidden.append(state[0])
        return (in_order(torch.stack(hidden, 1)).transpose(0, 1), *state)[:count]

    return run
