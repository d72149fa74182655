"""What torch's operators compute, as formulas. Each has the name and the arguments that it has in `torch.ops.aten`.

An operator that is not here is run as torch's own decomposition of it, if it has one.
"""

from lossd.engine.backends.compiled.operators import factories, indexing, reductions, views
from lossd.engine.backends.compiled.operators.pointwise import POINTWISE
from lossd.engine.backends.compiled.operators.tables import FACTORIES, OTHERS, VIEWS
from lossd.engine.backends.compiled.operators.views import broadcast_shape

__all__ = [
    "FACTORIES",
    "OTHERS",
    "POINTWISE",
    "VIEWS",
    "broadcast_shape",
    "factories",
    "indexing",
    "reductions",
    "views",
]
