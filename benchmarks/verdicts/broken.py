"""The faults that the tiled kernels can have, each with the public report or fix that shows its kind."""

from typing import NamedTuple

from benchmarks.verdicts.tiled import Kernels
from lossd.testing import assert_loss

TYPES = ("float64", "float32", "float16", "bfloat16")


class Broken(NamedTuple):
    fault: str
    source: str | None  # on GitHub; None for one of our own
    loss: str = "cross_entropy"
    types: tuple[str, ...] = TYPES  # in which it is a fault
    strict: bool = False  # only the strict vectors have the input that it needs


BROKEN = (
    Broken("no-rescale", "KarhouTam/cuda-kernels#1"),
    Broken("maximum-of-first-block", "Infatoshi/cuda-course#10"),
    Broken("maximum-from-0", "NVIDIA/TransformerEngine#2009"),
    Broken("fixed-maximum", "HabanaAI/vllm-fork#275"),
    Broken("masked-block", "Dao-AILab/flash-attention#1930", strict=True),
    Broken("masked-block", "flashinfer-ai/flashinfer#1178", "softmax"),
    Broken("spare-lanes-read-0", "m0at/rvllm#1"),
    Broken("reads-next-row", "ggml-org/llama.cpp#3194"),
    Broken("grid-of-65535-rows", "ggml-org/llama.cpp#3921"),
    Broken("past-shared-memory", "ggml-org/llama.cpp#10467"),
    Broken("one-block-of-65536", "linkedin/Liger-Kernel#1252"),
    Broken("16-bit-offsets", "PaddlePaddle/Paddle#30590"),  # there 32-bit, past 2^31 elements
    Broken("only-negative-ids-ignored", "PaddlePaddle/Paddle#31201"),
    Broken("ignored-rows-counted", "ROCm/TransformerEngine#336"),
    Broken("unreduced-gradient-divided", "ROCm/TransformerEngine#336"),
    Broken("upstream-stride", "ROCm/TransformerEngine#623"),
    Broken("row-stride", "vllm-project/vllm#42739"),
    Broken("first-upstream", "linkedin/Liger-Kernel#680"),
    Broken("0-without-gradient", "linkedin/Liger-Kernel#507"),
    Broken("ignored-rows-smoothed", "linkedin/Liger-Kernel#198"),
    Broken("sum-in-16-bits", "linkedin/Liger-Kernel#300", types=("float16",)),
    Broken("first-upstream-for-head", "linkedin/Liger-Kernel#1298", "linear_cross_entropy"),
    Broken("z-loss-of-one-block", "linkedin/Liger-Kernel#234", "linear_cross_entropy"),
    Broken("16-bit-logits", "linkedin/Liger-Kernel#1432", "linear_cross_entropy", ("float64", "float32")),
    Broken("tanh-from-exp", "vllm-project/vllm#56578", "linear_cross_entropy"),
    Broken("reload-not-scaled", "ServiceNow/Fast-LLM#228", "distillation_loss"),
    Broken("log-of-mixture", "linkedin/Liger-Kernel#769", "generalized_jsd_loss"),
    Broken("gradient-not-divided", "linkedin/Liger-Kernel#262", "kl_div"),
    Broken("first-256", None),
    Broken("first-4096", None),
    Broken("16-bit-labels", None),
    Broken("no-softmax-term", None),
    Broken("full-last-block-dropped", None),
    Broken("mean-of-chunk-means", None, "mse_loss"),
)
LOSSES = tuple(dict.fromkeys(each.loss for each in BROKEN))


def passes(loss: str, fault: str, dtype: str, *, strict: bool = False, seed: int = 0) -> bool:
    try:
        return assert_loss(getattr(Kernels(fault), loss), loss, dtype=dtype, strict=strict, seed=seed).ok
    except AssertionError as error:
        if " raised " in str(error):  # a mistake of the study's, which must not count as a fault found
            raise
        return False
