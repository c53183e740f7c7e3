"""transformers' tensor parallelism: two real processes, and the parts of one layer for more of them."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from hf_w8a8.layers.linear import convert
from hf_w8a8.layers.shard import Split, keep_own_part
from tests.support import processes
from tests.support.interpreter import INTERPRETED
from tests.support.oracle import relative_error


@pytest.mark.subprocess
def test_two_processes(device, tmp_path):
    printed = processes.torchrun(2, "tests.integrations.parallel_cases", tmp_path, device)
    assert printed.count("all cases passed") == 2


@pytest.mark.interpreter
@pytest.mark.skipif(not INTERPRETED, reason="on a GPU it is one of the cases above")
def test_two_processes_decode_from_graphs(tmp_path):
    printed = processes.torchrun(2, "tests.integrations.parallel_cases", tmp_path, "cpu", "graphs")
    assert printed.count("all cases passed") == 2


def part_of(layer, rank, count):
    """Cutting whole codes needs no other process, so torch's fake group stands in for them."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=count)
    try:
        placeholder = torch.empty(layer.weight.shape, device="meta")
        split = Split(distribute_tensor(placeholder, DeviceMesh("cpu", range(count)), [Shard(1)], src_data_rank=None))
        keep_own_part(part := copy.deepcopy(layer), "weight", split)
        return part
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(("width", "count"), [(11008, 8), (3420, 4), (4304, 8), (301, 3), (100, 8), (1024, 4)])
@pytest.mark.parametrize("rotate", [True, False])
def test_the_parts_of_a_row_split_add_up(width, count, rotate, device):
    layer, x = nn.Linear(width, 48, bias=False, device=device), torch.randn(40, width, device=device)
    expected = x.double() @ layer.weight.detach().double().T
    convert(layer, layer.weight, rotate)
    parts = [part_of(layer, rank, count) for rank in range(count)]
    total = sum(part(inputs) for part, inputs in zip(parts, x.chunk(count, 1), strict=True))
    assert relative_error(total, expected) < 1.05 * relative_error(layer(x), expected) < 0.015
    assert max(part.weight.shape[1] for part in parts) < width / count + (3 * 64 if rotate else 1)
