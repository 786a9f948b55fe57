"""The old entry point, until its callers have moved."""  # TRANSITION

from outsize.checkpoint.source import Source
from outsize.planning.plan import Plan
from outsize.runtime.accelerator import find_accelerator
from outsize.runtime.loader import Loader
from outsize.runtime.options import Options


class GpuLoader(Loader):
    def __init__(self, model: str | Source, options: Options) -> None:
        super().__init__(model, options)
        models = [each.model for each in (self, self.draft) if each]
        self.accelerator = find_accelerator(models, options, bool(self.adapter_folders))
        self.planner.accelerator = self.accelerator

    def placements(self) -> dict[str, Plan]:
        return self.planner.placements()
