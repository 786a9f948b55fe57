"""The CPU's kernels as a simulated accelerator's, so that it gives the CPU's very bits.

This adds the kernels that only a GPU needs, and a GPU's wider room for softmax sums.
"""

import numpy as np
import torch

from outsize import SamplingParams, _native
from outsize.engine.sampler import make_rule
from outsize.formats.layouts import BF16, COMPRESSED
from outsize.kernels.cpu import CpuKernels
from outsize.kernels.reference.experts import group
from outsize.ops.elementwise import FUNCTIONS
from outsize.system.sizes import round_up


class NativeKernels(CpuKernels):
    def __init__(self):
        self._isa = _native.supported_isas()[0]
        super().__init__(_native.Cpu(self._isa, 1))

    def expand(self, source, size, out, rows, columns):
        """With the padding, which a GPU's kernel carries over like any other value."""
        rows, columns = round_up(rows, _native.PANEL_ROWS), round_up(columns, _native.GROUP_COLUMNS)
        cpu, values = _native.Cpu(self._isa, 1), np.empty((rows, columns), np.uint32)
        cpu.unpack(COMPRESSED.code, source, 0, rows, columns, values.ctypes.data)
        halves = (values >> 16).astype(np.uint16)
        cpu.pack(BF16.code, BF16.code, halves.ctypes.data, rows, columns, out)

    def route(self, logits, rule, offsets, choices):
        own = _native.Routing(*rule.rule)
        self._cpu.route(own, logits.data_ptr(), offsets, len(logits), choices.weights.data_ptr())
        choices.chosen.numpy().ravel()[:] = own.chosen
        group(choices, rule.experts)

    def add_combined(self, grouped, places, weights, factor, out):
        """With one expert for all choices, the CPU takes grouped rows in their order."""
        routing, total = _native.Routing(1, weights.shape[1], False, 0, 0, 1), out.clone()
        routing.assign((zeros := np.zeros(places.numel(), np.int32)).ctypes.data, len(zeros))
        rows = grouped.view(len(zeros), -1)[places.flatten()].view(len(out), -1)
        self.combine(rows, routing, weights, out if factor is None else total)
        if factor is not None:
            self.elementwise(FUNCTIONS["add"].with_constants(factor), out, total, out)

    def sample(self, logits, logprobs, draws, out):
        for row, draw in enumerate(draws):
            given = draw._asdict()
            place = given.pop("choice"), given.pop("position")
            rule = make_rule(SamplingParams(**given))
            token = self._cpu.sample(logits[row].data_ptr(), logits.shape[1], rule, *place, (), 0)
            out.numpy()[row] = token, logprobs.numpy()[row, token]

    def attention(self, buffers, pages, *others):
        own = (sums := _sums(buffers, pages.cache)).copy()
        super().attention([*buffers[:4], torch.from_numpy(own), *buffers[5:]], pages, *others)
        sums[:] = own

    def attention_gradient(self, buffers, cache, *others):
        own = torch.from_numpy(_sums(buffers, cache).copy())
        super().attention_gradient([*buffers[:4], own, *buffers[5:]], cache, *others)


def _sums(buffers, cache):
    """The CPU keeps one pair for each head."""
    tokens, columns = buffers[0].shape
    return buffers[4].numpy().reshape(tokens, columns // cache.head_dim, -1)[..., :2]
