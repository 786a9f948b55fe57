"""What one GPU can show of NCCL: a group of one rank, which sends to itself. It is run as a process
of its own, since a fault in NCCL may hang or kill it."""

import threading

import pytest
import torch

from outsize.gpu import cuda
from outsize.ranks.rendezvous import dist

FLOATS = 1 << 21


def exchange_in_stream_order(device, route):
    """On a stream of its own, between views of one allocation, as gradients travel."""
    sent, received = device.allocate(8 * FLOATS).view(torch.float32).view(2, 1, FLOATS)
    with device.stream().present():
        for value in 1.0, 2.0:  # The first also loads the kernels, which may wait for the GPU.
            torch.cuda._sleep(1 << 29)
            sent.fill_(value)
            route.exchange({0: sent}, {0: received})()
            sent.zero_()
            arrived, is_idle = received.clone(), torch.cuda.current_stream().query()
            assert (arrived == value).all(), "the transfer was out of its stream's order"
    assert not is_idle, "the exchange held up its caller"
    return sent, received


def main():
    device, store = cuda.open_device(), dist.HashStore()
    for attempt in "first", "second":  # A process may run one job after another.
        assert cuda.open_device().direct_name
        route = device.connect(dist.PrefixStore(attempt, store), 0, 1)
        sent, received = exchange_in_stream_order(device, route)
        (watchdog := threading.Thread(target=route.close)).start()
        watchdog.join()
        assert not dist.is_initialized()
        route.close()
        with pytest.raises((RuntimeError, ValueError)):
            route.exchange({0: sent}, {0: received})()
        device.compute.mark().wait()


if __name__ == "__main__":
    main()
