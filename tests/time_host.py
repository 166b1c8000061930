"""Times the host's share of a public operator call on the Triton route, with no GPU: python tests/time_host.py

The tensors are on the CPU and a launch does nothing, so this leaves out the driver and PyTorch's CUDA allocator.
"""

import torch
from compile_kernels import CARDS, install_stand_in_driver, warm_microseconds

from fastrbm import ops
from fastrbm_kernels import select
from fastrbm_kernels.routes import TritonRoute

CARD = CARDS[90]

if __name__ == "__main__":
    install_stand_in_driver(CARD, binaries=[])
    select.choose = lambda job, gather: select.Choice("", TritonRoute().prepare(job._replace(card=CARD), "small"))
    parameters = (torch.randn(784, 500), torch.zeros(784), torch.zeros(500))
    data, order, one = torch.rand(128, 784), torch.arange(128), torch.ones(1)
    calls = {
        ops.adaptive_passes: (data, ops.adaptive_state(parameters)),
        ops.adaptive_steps: (data, order, one, ops.adaptive_state(parameters)),
        ops.gibbs_sweeps: (data, torch.empty(128, 500), parameters, ops.random_state(0)),
        ops.weighted_updates: (data, order, one, one, ops.weighted_state(parameters, data.mean(0), 128)),
    }
    for operator, arguments in calls.items():
        operator(*arguments)
        print(f"{operator.__name__}: {warm_microseconds(operator, arguments):.1f} µs")
