"""Tiny GGUFs with MTP layers, and MTP and EAGLE-3 heads in files of their own.

They are random, or else they count: a token is two digits, each of which goes round a cycle of its
own. A counting head is right only if it is given the right hidden states, and its own after them.
"""

import numpy as np

from tests.support.random_gguf import VOCABULARY, write

WIDTH, LAYERS = 64, 3
_HIGH, _LOW = 16, 15
PERIOD = _HIGH * _LOW
_LOUD = 2000  # beside what the random layers add
_NORMED = np.sqrt(WIDTH / 2)  # each of a state's two digits, after an RMS norm


def following(token):
    high, low = divmod(token, _LOW)
    return (high + 1) % _HIGH * _LOW + (low + 1) % _LOW


def _digits():
    """Each token's state, and the matrices that keep its high digit and advance each digit."""
    states = np.zeros((VOCABULARY, WIDTH))
    for token in range(PERIOD):
        states[token, [token // _LOW, _HIGH + token % _LOW]] = 1
    keep_high, advance_high, advance_low = np.zeros((3, WIDTH, WIDTH))
    keep_high[:_HIGH, :_HIGH] = np.eye(_HIGH)
    advance_high[:_HIGH, :_HIGH] = np.roll(np.eye(_HIGH), 1, axis=0)
    advance_low[_HIGH : _HIGH + _LOW, _HIGH : _HIGH + _LOW] = np.roll(np.eye(_LOW), 1, axis=0)
    return states, keep_high, advance_high, advance_low


def _count(tensors):
    states, _, advance_high, advance_low = _digits()
    tensors["token_embd"] = _LOUD * states + tensors["token_embd"]
    tensors["output"] = 2 * states @ (advance_high + advance_low)


def write_target(path, architecture, counting=False):
    write(path, architecture, WIDTH, LAYERS, lambda _, tensors: counting and _count(tensors))
    return path


def write_mtp(path, architecture, counting=False, trunk=True, head=True):
    """A model with its MTP layer, or either part alone."""

    def edit(writer, tensors):
        writer.add_nextn_predict_layers(1)
        block = f"blk.{LAYERS}."
        if architecture == "deepseek2":
            _as_glm(writer, tensors, block)
        projection = np.random.default_rng(1).standard_normal((WIDTH, 2 * WIDTH)) / 8
        if counting:  # the high digit comes from the token, and the low one from the state
            _count(tensors)
            _, keep_high, _, advance_low = _digits()
            projection = np.hstack([keep_high, advance_low]) * _LOUD / _NORMED
        tensors[block + "nextn.eh_proj"] = projection
        tensors[block + "nextn.enorm"] = tensors[block + "nextn.hnorm"] = np.ones(WIDTH)
        for name in [name for name in tensors if name.startswith("blk.")]:
            if not (head if name.startswith(block) else trunk):
                del tensors[name]

    write(path, architecture, WIDTH, LAYERS + 1, edit)
    return path


def _as_glm(writer, tensors, block):
    """An MTP layer of GLM's kind has experts, and all layers have low-rank queries."""
    numbers = {"leading_dense_block_count": LAYERS, "expert_shared_count": 1}
    for key, value in (numbers | {"attention.q_lora_rank": WIDTH}).items():
        writer.kv_data[0][f"deepseek2.{key}"].value = value
    writer.add_expert_count(2)
    writer.add_expert_used_count(2)
    for name in [name for name in tensors if name.endswith("attn_q")]:
        tensors[name + "_a"], tensors[name + "_a_norm"] = np.eye(WIDTH), np.ones(WIDTH)
        tensors[name + "_b"] = tensors.pop(name)
    tensors[block + "ffn_gate_inp"] = np.eye(2, WIDTH)
    for name in (f"{block}ffn_{part}" for part in ("gate", "up", "down")):
        tensors[name + "_exps"] = tensors.pop(name).reshape(2, WIDTH, WIDTH)
        tensors[name + "_shexp"] = tensors[name + "_exps"][0]


def write_eagle(path, counting=False, layers=(0, 1, 2), width=WIDTH, borrows=True):
    def edit(writer, tensors):
        writer.add_array("eagle3.target_layers", list(layers))
        writer.add_uint32("eagle3.target_hidden_size", width)
        tensors["fc"] = np.random.default_rng(1).standard_normal((WIDTH, 3 * width)) / 8
        if counting:  # its feed-forward layer advances both digits
            _count(tensors)
            _, keep_high, advance_high, advance_low = _digits()
            keep_low, identity = advance_low.T @ advance_low, np.eye(2 * WIDTH, WIDTH)
            tensors["fc"] = np.hstack([keep_high, keep_low / 2, keep_low / 2])
            tensors["blk.0.ffn_up"] = identity
            tensors["blk.0.ffn_gate"] = np.ones_like(identity)  # the same for any state
            step = advance_high + advance_low - keep_high - keep_low
            tensors["blk.0.ffn_down"] = step @ identity.T * _LOUD / (2 * _NORMED**2)
        if borrows:
            del tensors["token_embd"], tensors["output"]

    write(path, "eagle3", WIDTH, 1, edit)
    return path
