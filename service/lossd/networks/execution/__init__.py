"""Running a graph on torch: every shape is checked and priced first."""

from lossd.networks.execution.executor import Executor, check_inputs
from lossd.networks.execution.plan import ExecutionPlan, RunResult

__all__ = ["ExecutionPlan", "Executor", "RunResult", "check_inputs"]
