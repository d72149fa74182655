"""Small torch models of the ordinary kinds, each with a function that draws inputs of a given batch and length."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass(frozen=True)
class Sample:
    make: Callable[[], nn.Module]
    draw: Callable[[int, int], dict[str, torch.Tensor]]
    axes: dict[int, str]  # those that every input leaves open
    oldest_opset: int = 11


def images(channels=3, side=16):
    return lambda batch, _: {"x": torch.randn(batch, channels, side, side)}


def images_of_any_size(batch, length):
    return {"x": torch.randn(batch, 3, 4 * length, 4 * length + 4)}


def tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, -2:] = 0
    return {"ids": torch.randint(2, 30, (batch, length)), "mask": mask}


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 7, 2, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8, momentum=0.3), nn.ReLU())
        self.shortcut = nn.Sequential(nn.Conv2d(8, 8, 1, 2, bias=False), nn.BatchNorm2d(8))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.body(x) + self.shortcut(x))


class Mobile(nn.Module):
    """Depthwise filters, a squeeze-and-excite gate and a channel shuffle."""

    def __init__(self):
        super().__init__()
        self.expand = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.Hardswish())
        self.depthwise = nn.Sequential(nn.Conv2d(8, 8, 3, padding="same", dilation=2, groups=8), nn.ReLU6())
        self.gate = nn.Sequential(nn.Conv2d(8, 4, 1), nn.SiLU(), nn.Conv2d(4, 8, 1), nn.Hardsigmoid())
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(8, 5), nn.BatchNorm1d(5), nn.LogSoftmax(1))

    def forward(self, x):
        x = self.depthwise(self.expand(x))
        x = x * self.gate(x.mean((2, 3), keepdim=True))
        batch, channels, height, width = x.shape
        x = x.view(batch, 2, channels // 2, height, width).transpose(1, 2).reshape(batch, -1, height, width)
        left, right = x.chunk(2, 1)
        return self.head(torch.cat([right, left], 1).amax((2, 3)))


class EncoderDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(
            nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"),
            nn.GroupNorm(2, 4),
            nn.LeakyReLU(0.2),
            nn.AvgPool2d(2),
        )
        self.up = nn.Sequential(nn.ConvTranspose2d(4, 4, 3, 2, 1, 1), nn.PReLU(4), nn.InstanceNorm2d(4, affine=True))
        self.shuffle = nn.Sequential(nn.Conv2d(4, 4, 1), nn.PixelShuffle(2), nn.Tanh(), nn.InstanceNorm2d(1))
        self.out = nn.Conv2d(17, 2, 3, padding=1, padding_mode="replicate")

    def forward(self, x):
        low = self.down(x)
        resized = [
            F.interpolate(low, scale_factor=2),
            F.interpolate(low, size=x.shape[2:], mode="bilinear"),
            F.interpolate(low, size=x.shape[2:], mode="bicubic", align_corners=True),
        ]
        return self.out(torch.cat([self.up(low), self.shuffle(low), *resized], 1))


class Assorted(nn.Module):
    """The remaining activations and pools."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, (3, 2), padding="same")
        self.activations = nn.Sequential(nn.ELU(0.7), nn.SELU(), nn.CELU(1.3), nn.GELU(), nn.GELU("tanh"), nn.Mish())
        self.activations.extend([nn.Softplus(), nn.Softsign(), nn.Tanh(), nn.Sigmoid(), nn.LogSigmoid()])
        self.activations.extend([nn.Hardtanh(-0.3, 0.4), nn.Softmax(1), nn.Softmin(2), nn.GLU(1)])
        self.pools = nn.Sequential(nn.MaxPool2d(3, 2, ceil_mode=True), nn.MaxPool2d(2, dilation=2))
        self.pools.extend([nn.AvgPool2d(3, 2, 1), nn.AvgPool2d(3, 2, 1, count_include_pad=False), nn.PixelUnshuffle(2)])
        self.pools.extend([nn.AdaptiveAvgPool2d(4), nn.AdaptiveAvgPool2d((1, 2)), nn.ZeroPad2d((1, 0, 2, -1))])
        self.line = nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 2, 5, 3), nn.MaxPool1d(2), nn.AvgPool1d(2))
        self.volume = nn.Sequential(nn.Conv3d(1, 2, 3), nn.BatchNorm3d(2), nn.MaxPool3d(2))

    def forward(self, x):
        x = self.conv(x)
        parts = [each(x) for each in (*self.activations, *self.pools, self.line)]
        parts += [self.volume(x[:, None]), F.normalize(x), x.std(1), x[:, :, ::2, 1:].flip(3), x.max(1).values]
        return torch.cat([part.flatten(1) for part in parts], 1)


class Encoder(nn.Module):
    """torch's own transformer layers, with padding masked and the mean taken over the rest."""

    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(30, 8), nn.Linear(8, 3)
        self.register_buffer("positions", torch.randn(64, 8))
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)

    def forward(self, ids, mask):
        x = self.layer(self.words(ids) + self.positions[: ids.shape[1]], src_key_padding_mask=mask == 0)
        return self.head((x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1))


class Decoder(nn.Module):
    """Causal attention spelt out and fused, and an output layer tied to the embedding."""

    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(30, 8), nn.Embedding(64, 8)
        self.norm, self.qkv, self.head = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 30, bias=False)
        self.head.weight = self.words.weight
        self.register_buffer("visible", torch.ones(64, 64).tril())
        self.register_buffer("penalty", torch.full((64, 64), -math.inf).triu(3))
        self.temperature = nn.Parameter(torch.tensor(0.7))

    def forward(self, ids, mask):
        batch, length = ids.shape
        x = self.words(ids) + self.positions(torch.arange(length))
        q, k, v = (each.view(batch, length, 2, 4).transpose(1, 2) for each in self.qkv(self.norm(x)).split(8, -1))
        hidden = torch.ones(length, length).triu(1).bool() | (mask[:, None, None] == 0)
        scores = torch.einsum("bhqd,bhkd->bhqk", q, k) / math.sqrt(4) * self.temperature
        spelt = scores.masked_fill(self.visible[:length, :length] == 0, -math.inf).softmax(-1) @ v
        spelt = spelt + (scores + self.penalty[:length, :length]).softmax(-1) @ v
        fused = F.scaled_dot_product_attention(q, k, v, is_causal=True) + F.scaled_dot_product_attention(
            q, k, v, ~hidden
        )
        return self.head(x + (spelt + fused).transpose(1, 2).reshape(batch, length, 8))


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(30, 8), nn.Linear(8, 30)
        self.loss = nn.CrossEntropyLoss(torch.rand(30))

    def forward(self, ids, mask):
        logits, labels = self.head(self.words(ids))[:, :-1], ids.masked_fill(mask == 0, -100)[:, 1:]
        return self.loss(logits.transpose(1, 2), labels) + F.nll_loss(logits.flatten(0, 1), labels.flatten())


class Text(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask)[0]


class Vision(Text):
    def forward(self, x):
        return self.model(pixel_values=x)[0]


def from_transformers(face, kind, **settings):
    def make():
        import transformers

        config = transformers.AutoConfig.for_model(kind, **settings)
        config.use_cache = False
        return face(transformers.AutoModel.from_config(config))

    return make


BATCH, SEQUENCE, PLANE = {0: "batch"}, {0: "batch", 1: "length"}, {0: "batch", 2: "height", 3: "width"}
OWN = {
    "residual": Sample(Residual, images_of_any_size, PLANE),
    "mobile": Sample(Mobile, images_of_any_size, PLANE),
    "encoder_decoder": Sample(EncoderDecoder, images_of_any_size, PLANE),
    "assorted": Sample(Assorted, images(side=8), BATCH, 12),
    "encoder": Sample(Encoder, tokens, SEQUENCE, 14),
    "decoder": Sample(Decoder, tokens, SEQUENCE, 14),
    "with_loss": Sample(WithLoss, tokens, SEQUENCE, 12),
}

_SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
_TEXT = _SIZES | {"vocab_size": 30, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 0}
PUBLISHED = {
    "bert": Sample(from_transformers(Text, "bert", **_TEXT), tokens, SEQUENCE, 14),
    "roberta": Sample(from_transformers(Text, "roberta", **_TEXT), tokens, SEQUENCE, 14),
    "gpt2": Sample(from_transformers(Text, "gpt2", **_TEXT), tokens, SEQUENCE, 14),
    "llama": Sample(from_transformers(Text, "llama", **_TEXT, num_key_value_heads=1), tokens, SEQUENCE, 14),
    "mpnet": Sample(from_transformers(Text, "mpnet", **_TEXT), tokens, SEQUENCE, 14),
    "vit": Sample(from_transformers(Vision, "vit", **_SIZES, image_size=16, patch_size=4), images(), BATCH, 14),
    "swin": Sample(
        from_transformers(
            Vision, "swin", image_size=16, patch_size=2, embed_dim=8, depths=[2], num_heads=[2], window_size=4
        ),
        images(),
        BATCH,
        14,
    ),
    "convnext": Sample(
        from_transformers(Vision, "convnext", num_stages=2, hidden_sizes=[8, 8], depths=[1, 1]), images(), BATCH
    ),
}
