"""Run in two processes: LoRA under DDP and FSDP2 learns what one process learns from both halves of each batch."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from hf_w8a8.compat.parallel import whole
from tests.support import lora, models
from tests.support.oracle import relative_error


def replicated(model):
    return torch.nn.parallel.DistributedDataParallel(model)


def sharded(model):
    options = {"mesh": init_device_mesh("cpu", (2,))}
    if torch.__version__ < "2.14":  # 2.11 cannot shard integers
        options["ignored_params"] = {each for each in model.parameters() if each.dtype is torch.int8}
    for layer in model.get_base_model().model.layers:
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def learned(wrap, rows):
    """What three steps add to the adapter, and the logits after them."""
    model = wrap(lora.adapt(lora.twins()[0]).train())
    trained, ids = [each for each in model.parameters() if each.requires_grad], models.ids(4, 9)
    start, optimizer = [whole(each).detach().clone() for each in trained], torch.optim.SGD(trained, 0.1)
    for _ in range(3):
        model(input_ids=ids[rows], labels=ids[rows]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        added = torch.cat([(whole(now) - then).flatten() for now, then in zip(trained, start, strict=True)])
        return added, model.eval()(input_ids=ids).logits


if __name__ == "__main__":
    dist.init_process_group("gloo")
    expected = learned(lambda model: model, slice(None))
    for wrap in (replicated, sharded):
        errors = list(map(relative_error, learned(wrap, slice(dist.get_rank(), None, 2)), expected))
        assert max(errors) < 0.03, (wrap.__name__, errors)
        print(f"{wrap.__name__} passed\n", end="", flush=True)
    dist.destroy_process_group()
