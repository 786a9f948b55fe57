"""How tensors get from one rank's GPU to another's."""

from collections.abc import Callable, Mapping

from torch import Tensor

from outsize.gpu.bus import Bus
from outsize.gpu.device import Device
from outsize.ranks.group import Ranks, Route


def direct_route(ranks: Ranks, device: Device | None) -> Route | None:
    """By NCCL, if each rank has a GPU of its own. Every rank must call this."""
    names = ranks.gather(device.direct_name if device else None)
    if not device or None in names or len(set(names)) < ranks.size:
        return None
    route = device.connect(ranks.keys("devices"), ranks.rank, ranks.size)
    ranks.on_fault(lambda _: route.close())  # Or a kernel would wait for the lost rank for ever.
    return route


def find_route(ranks: Ranks, device: Device, link: Bus) -> Route:
    """The direct one, or else through RAM. Every rank must call this."""
    return direct_route(ranks, device) or _ThroughRam(ranks, link)


class _ThroughRam:
    def __init__(self, ranks: Ranks, link: Bus) -> None:
        self._ranks, self._link = ranks, link

    def exchange(
        self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]
    ) -> Callable[[], None]:
        fetched = {x: self._link.fetch(x) for x in set(sends.values())}
        arrivals = {peer: x.new_empty(x.shape, device="cpu") for peer, x in receives.items()}
        arrive = self._ranks.exchange_in_ram({p: fetched[x] for p, x in sends.items()}, arrivals)

        def complete() -> None:
            arrive()
            for peer, x in arrivals.items():
                self._link.send(receives[peer], x)

        return complete

    def close(self) -> None:
        pass
