"""The old home of these."""  # TRANSITION

from outsize.planning.probe import BusRate, probe_bus

__all__ = ["BusRate", "probe_bus"]
