"""A Llama whose embedding is a table on the drive. It must give the plain Llama's very bits."""

from dataclasses import replace

from outsize.memory.weight import Role
from outsize.models import families, llama
from outsize.models.model import Weights
from outsize.ops.lookup import Table


class _Looking:
    """The first block, which takes its input from a table."""

    def __init__(self, block, table):
        self.block, self.table = block, table

    def __getattr__(self, name):
        return getattr(self.block, name)

    def __call__(self, ops, hidden, batch):
        return self.block(ops, ops.add(ops.scale(hidden, 0), ops.look_up(self.table, batch)), batch)


def embed_by_table(monkeypatch):
    def build(config, weights):
        def make(name, shape, role):
            return weights.declare(name, Role.TABLE if role is Role.EMBEDDING else role, *shape)

        model = llama.build(config, Weights(make))
        (weight,) = (each for each in model.weights if each.role is Role.TABLE)
        table = Table([weight], model.hidden_size)
        blocks = [_Looking(model.blocks[0], table), *model.blocks[1:]]
        return replace(model, embed=lambda ops, batch: ops.look_up(table, batch), blocks=blocks)

    monkeypatch.setitem(families.FAMILIES, "llama", build)
