"""Ports written by hand in numpy, as people write them. `bug` names the mistake that one makes."""

import math

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn

CNN = {
    "inputs": {"x": {"shape": [3, 12, 12]}},
    "layers": [
        {"name": "conv1", "type": "conv2d", "filters": 8, "kernel": 3, "stride": 2, "padding": 1},
        {"name": "bn", "type": "batch_norm"},
        {"name": "relu", "type": "activation"},
        {"name": "conv2", "type": "conv2d", "filters": 8, "kernel": 3},
        {"name": "add", "type": "merge", "from": ["conv2", "relu"]},
        {"name": "pool", "type": "max_pool2d", "kernel": 2},
        {"name": "flat", "type": "flatten"},
        {"name": "fc1", "type": "dense", "units": 16},
        {"name": "norm", "type": "layer_norm"},
        {"name": "gelu", "type": "activation", "function": "gelu"},
        {"name": "drop", "type": "dropout", "p": 0.25},
        {"name": "fc2", "type": "dense", "units": 16},
        {"name": "out", "type": "dense", "units": 5},
    ],
}
_erf = np.vectorize(math.erf)


def cnn_weights(seed=0):
    random = np.random.default_rng(seed)
    shapes = {"conv1": (8, 3, 3, 3), "conv2": (8, 8, 3, 3), "fc1": (16, 72), "fc2": (16, 16), "out": (5, 16)}
    weights = {
        f"{name}.weight": random.normal(0, math.prod(shape[1:]) ** -0.5, shape) for name, shape in shapes.items()
    }
    weights |= {f"{name}.weight": random.uniform(0.5, 1.5, size) for name, size in (("bn", 8), ("norm", 16))}
    weights |= {name.replace("weight", "bias"): random.normal(0, 0.3, len(each)) for name, each in weights.items()}
    weights |= {"bn.running_mean": random.normal(0, 0.5, 8), "bn.running_var": random.uniform(0.2, 2, 8)}
    return {name: each.astype(np.float32) for name, each in weights.items()} | {"bn.num_batches_tracked": np.array(0)}


def conv(x, weight, bias, stride=1, pad=(1, 1), mode="constant"):
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), pad, pad], mode), weight.shape[2:], (2, 3))
    columns = windows[:, :, ::stride, ::stride].transpose(0, 2, 3, 1, 4, 5)
    products = columns.reshape(*columns.shape[:3], -1) @ weight.reshape(len(weight), -1).T
    return (products + bias).transpose(0, 3, 1, 2)


def layer_norm(x, weight, bias, bug=""):
    mean, variance = x.mean(-1, keepdims=True), x.var(-1, keepdims=True, ddof=int(bug == "unbiased variance"))
    if bug == "rms norm":
        mean, variance = 0, (x * x).mean(-1, keepdims=True)
    eps = 1e-3 if bug in ("layer norm epsilon", "epsilon outside the root") else 1e-5
    deviation = np.sqrt(variance) + 1e-5 if bug == "epsilon outside the root" else np.sqrt(variance + eps)
    return (x - mean) / deviation * weight + bias


def gelu(x, bug=""):
    if bug == "tanh gelu":
        return 0.5 * x * (1 + np.tanh(0.7978845608028654 * (x + 0.044715 * x**3)))
    return np.maximum(x, 0) if bug == "relu for gelu" else 0.5 * x * (1 + _erf(x / 2**0.5).astype(x.dtype))


def cnn(x, weights, bug="", dtype=np.float32):
    w, x, v = {name: each.astype(dtype) for name, each in weights.items()}, x.astype(dtype), {}
    x = {
        "bgr": x[:, ::-1],
        "pixels to 255": x * 255,
        "image channels last": x.transpose(0, 2, 3, 1).reshape(x.shape),
    }.get(bug, x)
    pad = {"tensorflow padding": (0, 1), "no padding": (0, 0)}.get(bug, (1, 1))
    v["conv1"] = conv(x, w["conv1.weight"], w["conv1.bias"], 2, pad)
    mean, variance = w["bn.running_mean"], w["bn.running_var"]
    if bug == "batch statistics":
        mean, variance = v["conv1"].mean((0, 2, 3)), v["conv1"].var((0, 2, 3))
    deviation = variance + 1e-5 if bug == "no root" else np.sqrt(variance + (1e-3 if bug == "epsilon" else 1e-5))
    scale = w["bn.weight"] / deviation
    v["bn"] = v["conv1"] * scale[:, None, None] + (w["bn.bias"] - mean * scale)[:, None, None]
    v["relu"] = v["bn"] if bug == "no relu" else np.maximum(v["bn"], 0)
    kernel = w["conv2.weight"]
    kernel = {
        "flipped kernel": kernel[:, :, ::-1, ::-1],
        "hwio": kernel.transpose(2, 3, 1, 0).reshape(kernel.shape),
    }.get(bug, kernel)
    v["conv2"] = conv(v["relu"], kernel, w["conv2.bias"], mode="edge" if bug == "edge padding" else "constant")
    v["add"] = v["conv2"] + {"no residual": 0, "residual before the relu": v["bn"]}.get(bug, v["relu"])
    if bug == "no padding":
        return v
    blocks = v["add"].reshape(-1, 8, 3, 2, 3, 2)
    v["pool"] = blocks.mean((3, 5)) if bug == "average pool" else blocks.max((3, 5))
    v["flat"] = (v["pool"].transpose(0, 2, 3, 1) if bug == "flatten channels last" else v["pool"]).reshape(len(x), -1)
    first = w["fc1.weight"].reshape(72, 16) if bug == "reshaped weight" else w["fc1.weight"].T
    v["fc1"] = v["flat"] @ first + (0 if bug == "no bias" else w["fc1.bias"])
    v["norm"] = v["fc1"] if bug == "no norm" else layer_norm(v["fc1"], w["norm.weight"], w["norm.bias"], bug)
    v["gelu"] = gelu(v["norm"], bug)
    kept = (np.random.default_rng(1).random(v["gelu"].shape) > 0.25).astype(dtype)
    v["drop"] = v["gelu"] * kept / 0.75 if bug == "dropout" else v["gelu"]
    second = w["fc2.weight"] if bug == "transposed" else w["fc2.weight"].T
    second = (
        second * np.random.default_rng(2).normal(1, 0.1, (16, 16)).astype(dtype) if bug == "stale weights" else second
    )
    v["fc2"] = v["drop"] @ second + w["fc2.bias"]
    v["out"] = v["fc2"] @ w["out.weight"].T + w["out.bias"]
    if bug == "softmax":
        v["out"] = np.exp(v["out"]) / np.exp(v["out"]).sum(-1, keepdims=True)
    return v


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.proj = nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x, mask):
        q, k, v = (each.reshape(-1, 7, 4, 8).transpose(1, 2) for each in self.qkv(x).split(32, -1))
        scores = (q @ k.transpose(2, 3) / 8**0.5).masked_fill(mask[:, None, None] == 0, -1e9)
        return self.proj((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    """A transformer block with its norms first."""

    def __init__(self):
        super().__init__()
        self.embed, self.ln1, self.attn, self.ln2 = (
            nn.Embedding(50, 32),
            nn.LayerNorm(32),
            Attention(),
            nn.LayerNorm(32),
        )
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.Dropout(0.1))
        with torch.no_grad():
            for parameter in self.parameters():
                parameter.add_(0.1 * torch.randn_like(parameter))

    def forward(self, ids, mask):
        x = self.embed(ids)
        x = x + self.attn(self.ln1(x), mask)
        return x + self.mlp(self.ln2(x))


def block(ids, mask, weights, bug="", dtype=np.float32):
    w, v = {name: each.numpy().astype(dtype) for name, each in weights.items()}, {}

    def dense(name, x):
        return x @ (w[f"{name}.weight"] if bug == f"transposed {name}" else w[f"{name}.weight"].T) + w[f"{name}.bias"]

    def heads(x):
        if bug == "interleaved heads":
            return x.reshape(len(x), -1, 8, 4).transpose(0, 3, 1, 2)
        return (
            x.reshape(len(x), 4, -1, 8) if bug == "heads not transposed" else x.reshape(len(x), -1, 4, 8).swapaxes(1, 2)
        )

    x = v["embed"] = w["embed.weight"][ids] * (32**0.5 if bug == "scaled embedding" else 1)
    v["ln1"] = layer_norm(x, w["ln1.weight"], w["ln1.bias"], bug)
    v["attn.qkv"] = dense("attn.qkv", v["ln1"])
    q, k, values = map(heads, np.split(v["attn.qkv"], 3, -1))
    q, k = (k, q) if bug == "key before query" else (q, k)
    scores = q @ k.swapaxes(2, 3) / {"no scale": 1, "scale by the width": 32**0.5}.get(bug, 8**0.5)
    scores = scores if bug == "no mask" else np.where(mask[:, None, None] > 0, scores, -1e4)
    axis = -2 if bug == "softmax axis" else -1
    scores = np.where(mask[:, None, None] > 0, scores, -1e9).astype(dtype) if bug == "softmax axis" else scores
    odds = np.exp(scores - scores.max(axis, keepdims=True))
    mixed = odds / odds.sum(axis, keepdims=True) @ values
    joined = (mixed if bug == "joined without transposing" else mixed.swapaxes(1, 2)).reshape(x.shape)
    v["attn.proj"] = v["attn"] = dense("attn.proj", joined)
    x = (v["ln1"] if bug == "residual after the norm" else x) + v["attn"]
    norm = "ln1" if bug == "first norm's weights" else "ln2"
    v["ln2"] = layer_norm(x, w[f"{norm}.weight"], w[f"{norm}.bias"], bug)
    v["mlp.0"] = dense("mlp.0", v["ln2"])
    v["mlp.1"] = gelu(v["mlp.0"], bug)
    v["mlp.2"] = v["mlp"] = dense("mlp.2", v["mlp.1"])
    v["y"] = v["mlp"] if bug == "no residual" else x + v["mlp"]
    return v
