"""The textbook formula with one step changed."""

from collections.abc import Iterator

from lossd.verify.edits.catalogue import slips
from lossd.verify.faults.registry import Scope, fault
from lossd.verify.reference import Reference
from lossd.verify.variants import Variant


@fault("one-edit", scope=Scope.GENERAL, rarity=2, fix="Find this step in your code, and write it as the formula does.")
def one_edit(reference: Reference) -> Iterator[Variant]:
    """One step differs from the formula."""
    for edit, rare, degenerate in slips(reference.trace, gradients=bool(reference.call.grad or reference.call.hessian)):
        yield Variant(edits=(edit,), rare=rare, degenerate=degenerate)
