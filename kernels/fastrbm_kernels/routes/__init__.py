"""The routes. Registering one here makes it a candidate, and puts it through the conformance tests."""

from fastrbm_kernels.route import Route
from fastrbm_kernels.routes.cpu import CpuRoute
from fastrbm_kernels.routes.cuda import CudaRoute
from fastrbm_kernels.routes.graph import GraphRoute
from fastrbm_kernels.routes.reference import ReferenceRoute
from fastrbm_kernels.routes.triton import TritonRoute

# The likeliest to be fastest come first, and so get their trials first.
ROUTES: list[Route] = [CpuRoute(), CudaRoute(), TritonRoute(), GraphRoute(), ReferenceRoute()]
