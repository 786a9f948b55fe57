"""Which Loader opens a model."""

from outsize.checkpoint.source import Source
from outsize.runtime.gpu_loader import GpuLoader
from outsize.runtime.loader import Loader
from outsize.runtime.options import Options


def find_loader(model: str | Source, options: Options) -> Loader:
    return (GpuLoader if options.placement else Loader)(model, options)
