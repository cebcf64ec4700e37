"""Which op and line made the tensors that outlive a counted step."""

import linecache

import pytest
import torch
from torch import nn

from trainer_plugins import LayerProfiler


class Keeping(torch.optim.Optimizer):
    def __init__(self, model, keep):
        super().__init__(model.parameters(), {})
        self.keep, self.kept = keep, []

    def step(self):
        self.kept.append(self.keep(self.param_groups[0]["params"][0].grad))


def second_of_two_alike(gradient):
    gradient.clone()
    return gradient.clone()  # This is kept.


def resized(gradient):
    kept = torch.empty(0)  # This is kept.
    return torch.add(gradient, 1, out=kept)


@pytest.mark.parametrize(("keep", "op"), [(second_of_two_alike, "aten.clone."), (resized, "aten.empty.")])
def test_a_kept_tensor_has_its_own_op_and_line(keep, op):
    model = nn.Linear(4, 4)
    optimizer = Keeping(model, keep)
    with LayerProfiler(model, steps=[0], window=0, strict=True) as profiler, profiler.step():
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    [(reference, _, owner, name, source)] = profiler._capturer.survivors.storages
    assert reference() is optimizer.kept[0].untyped_storage()
    assert (owner, name.startswith(op)) == (("(outside)", "optimizer"), True)
    assert linecache.getline(*source).endswith("# This is kept.\n")
