"""What a fault can need of a loss: an option, a kind of input, or a kind of step in its formula."""

from lossd.spec import Content, Kind, Option, Role
from lossd.verify.edits.steps import Step, Value
from lossd.verify.faults.registry import Need
from lossd.verify.reference import Reference

SOFTMAXES = ("softmax", "log_softmax", "logsumexp")
NORMS = ("norm", "vector_norm")


def has_option(option: Option) -> Need:
    return lambda reference: option in reference.loss.option_names


def has_step(*names: str) -> Need:
    return lambda reference: reference.trace.named(*names)


def has_input(*contents: Content) -> Need:
    """Whether the loss can be given such an input, though this call may have none."""
    return lambda reference: any(role.content in contents for role in possible_roles(reference))


def either(*needs: Need) -> Need:
    return lambda reference: any(need(reference) for need in needs)


def possible_roles(reference: Reference) -> list[Role]:
    roles = [declared.role.resolved(reference.params, False) for declared in reference.loss.inputs.values()]
    return roles + [role.dense for role in roles if role.dense]


def reduces(reference: Reference) -> bool:
    return Option.REDUCTION in reference.loss.option_names or reference.right.reduction != "none"


def has_rows_apart(reference: Reference) -> bool:
    """Whether the result can hold a term for each row."""
    return Option.REDUCTION in reference.loss.option_names or reference.right.values.ndim > 0


def has_soft_target(reference: Reference) -> bool:
    return any(role.kind is Kind.TARGET for role in possible_roles(reference))


def log_likelihood_steps(reference: Reference) -> tuple[Step, ...]:
    """The steps that take the logarithm of a probability, which that of a softmax's sum is not."""
    steps = reference.trace.named("log", "log_softmax", "log_sigmoid", "softplus", "logsumexp", "log_cosh")
    return tuple(step for step in steps if step.name not in ("logsumexp", "log_cosh") and not _of_sum(reference, step))


def _of_sum(reference: Reference, step: Step) -> bool:
    source = reference.trace.source_of(step.operands.get(0, Value()))
    return step.name == "log" and source is not None and source.name == "sum"


takes_logarithms = either(log_likelihood_steps, has_input(Content.LOG_DISTRIBUTION))
