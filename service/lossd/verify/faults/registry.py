"""A fault is one decorated function, which yields the ways in which it could change a call."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from lossd.spec import Content, Option
from lossd.spec.declaration import Loss
from lossd.verify.reference import Reference, Variant, family_of

Variants: TypeAlias = Callable[[Reference], Iterator[Variant]]

CE, NLL, KL = "cross_entropy", "nll_loss", "kl_div"
BCE, BCEL = "binary_cross_entropy", "binary_cross_entropy_with_logits"
NPAIR, TRIPLET, SOFT_MARGIN = "npair_loss", "triplet_margin_loss", "soft_margin_loss"
SOFTMAXES = ("softmax", "log_softmax")
REGRESSIONS = ("mse_loss", "l1_loss", "huber_loss", "smooth_l1_loss")


@dataclass(frozen=True, eq=False)
class Fault:
    slug: str
    explanation: str
    fix: str
    variants: Variants
    families: tuple[str, ...]  # plain names, which stand for their dialects too; none means every loss
    needs: Callable[[Loss], bool] | None  # what else a loss must have for the fault to be possible
    gradient_only: bool
    general: bool  # named after any specific fault that fits as well
    alone: bool  # a whole other formula: never one of two causes, nor a ground for suspicion

    def applies_to(self, loss: Loss, family: str | None = None) -> bool:
        listed = not self.families or (family or family_of(loss)) in self.families
        return listed and (self.needs is None or self.needs(loss))


FAULTS: dict[str, Fault] = {}


def fault(
    *families: str,
    fix: str,
    needs: Callable[[Loss], bool] | None = None,
    gradient_only: bool = False,
    general: bool = False,
    alone: bool = False,
) -> Callable[[Variants], Variants]:
    """Declare a fault. The function's name gives the slug, and its docstring the explanation."""

    def declare(variants: Variants) -> Variants:
        slug = variants.__name__.replace("_", "-")
        explanation = inspect.getdoc(variants) or ""
        FAULTS[slug] = Fault(slug, explanation, fix, variants, families, needs, gradient_only, general, alone)
        return variants

    return declare


def has_option(*names: str) -> Callable[[Loss], bool]:
    return lambda loss: any(name in loss.params or name in loss.inputs for name in names)


def has_class_ids(loss: Loss) -> bool:
    return any(declared.role.content is Content.CLASS_IDS for declared in loss.inputs.values())


def can_ignore(loss: Loss) -> bool:
    return Option.IGNORE_INDEX in loss.option_names
