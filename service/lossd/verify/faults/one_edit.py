"""The textbook formula with one step changed."""

from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor

from lossd.spec import Terms
from lossd.verify.edits.branches import on_one_branch
from lossd.verify.edits.catalogue import slips
from lossd.verify.edits.transforms import OF_TENSORS, ROOTED, SQUARED
from lossd.verify.faults.registry import Scope, fault
from lossd.verify.reference import Reference
from lossd.verify.variants import Tensors, Variant


@fault("one-edit", scope=Scope.GENERAL, rarity=2, fix="Find this step in your code, and write it as the formula does.")
def one_edit(reference: Reference) -> Iterator[Variant]:
    """One step differs from the formula."""
    whole = list(slips(reference.trace, gradients=reference.differentiates))
    # A user's function already has the branches that its port has.
    usual = (slip for slip in whole if not slip.rare and reference.built_in)
    for edit, rare, degenerate in (*whole, *on_one_branch(usual, reference.inputs)):
        yield Variant(edits=(edit,), rare=rare, degenerate=degenerate)
    if reference.right.reduction != "none":
        for words, _, function in (ROOTED, SQUARED, *OF_TENSORS):
            explanation = f"After the reduction, the result is {words}."
            yield Variant(words, on_terms=(partial(_of_result, function),), explanation=explanation, rare=True)


def _of_result(function: Callable[[Tensor], Tensor], terms: Terms, _: Tensors) -> Terms:
    return Terms(function(terms.reduced()), extras=terms.extras)
