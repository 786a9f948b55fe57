"""The old entry point, until its callers have moved."""  # TRANSITION

from functools import cached_property
from pathlib import Path

from outsize.memory.weight import LOSSLESS
from outsize.planning.demand import Demand
from outsize.planning.forecast import USUAL, Forecast, Workload
from outsize.planning.plan import Plan
from outsize.runtime import loading
from outsize.runtime.model_files import ModelFiles
from outsize.runtime.model_planner import ModelPlanner
from outsize.runtime.runner import Runner


class Loader(ModelFiles):
    @cached_property
    def planner(self) -> ModelPlanner:
        return ModelPlanner(self)

    def plan(self) -> Plan:
        return self.planner.plan()

    def demand(self) -> Demand:
        return Demand.of(self.model, self.options.kv_format)

    def forecast(self, plan: Plan, workload: Workload = USUAL) -> Forecast:
        return self.planner.forecast(plan, workload)

    def substitute(self, plan: Plan) -> bool:
        return self.planner.draft is not self.draft

    def pack(self, out: Path | None = None) -> Path:
        return loading.pack(self, out)

    def pack_with_others(self, may_compress: bool) -> None:
        self.planner.choose_compression(wanted=may_compress)
        if not all(self.options.ranks.gather(self.packed_as == LOSSLESS)) and self.can_pack:
            self.select(self.precision)
        self.packed()

    def overflow_rate(self) -> float:
        return self.planner.overflow_rate()

    def open(self, plan: Plan | None = None) -> Runner:
        return loading.load(self.planner, plan)
