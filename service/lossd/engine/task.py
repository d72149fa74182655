"""A call that has been validated and priced, and has yet to run."""

from collections.abc import Callable
from typing import NamedTuple

from lossd.limits import Cost
from lossd_client.wire.json_form import Document


class Task(NamedTuple):
    cost: Cost
    run: Callable[[], Document]
