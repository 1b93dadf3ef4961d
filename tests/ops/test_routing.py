import math
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from helpers import relative_error

from capsule_nets.ops import routing
from capsule_nets.ops.routing import em, em_cpu, reference, route
from capsule_nets.ops.routing.em import FINAL_SHARPNESS, VARIANCE_FLOOR, em_route

agreements = pytest.mark.parametrize("agreement", ["dot", "cosine"])
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 6e-3, torch.float16: 1e-3}


@pytest.fixture(params=["numba", pytest.param("triton", marks=needs_triton)])
def device(request, monkeypatch):
    """Where the kernel under test runs. With no card, Triton's interpreter takes the CPU's tensors."""
    monkeypatch.setattr(reference, "route", None)  # So that no test passes by falling back on the definition.
    if request.param == "numba":
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    from capsule_nets.ops.routing import cuda

    monkeypatch.setattr(routing, "kernel_for", lambda _: cuda)
    monkeypatch.setitem(routing.KERNEL_DTYPES, "cpu", routing.KERNEL_DTYPES["cuda"])
    return "cpu"


definition = reference.route


def with_gradients(function, votes, bias, grad, *options):
    votes, bias = votes.detach().requires_grad_(), bias.detach().requires_grad_()
    capsules = function(votes, bias, *options)
    return capsules, *torch.autograd.grad(capsules, (votes, bias), grad.to(capsules))


def assert_parity(votes, *options, bias=None, tolerance=None):
    bias = 0.3 * torch.randn(votes.shape[2:4], device=votes.device) if bias is None else bias
    grad = torch.randn(votes.shape[:1] + votes.shape[2:]).to(votes)
    found = with_gradients(route, votes, bias, grad, *options)
    expected = with_gradients(definition, votes.double(), bias.double(), grad, *options)
    assert found[0].dtype == found[1].dtype == votes.dtype
    for ours, theirs in zip(found, expected):
        assert ours.shape == theirs.shape
        assert relative_error(ours, theirs) < (tolerance or TOLERANCE[votes.dtype])


def algorithm_1(votes, bias, iterations, agreement):
    """The chapter's pseudo-code, on lists, for one position."""

    def dot(a, b):
        return sum(x * y for x, y in zip(a, b))

    children, parents = range(len(votes)), range(len(bias))
    b = [[0.0 for _ in parents] for _ in children]
    for _ in range(iterations):
        c = [[math.exp(b[i][j]) / sum(map(math.exp, b[i])) for j in parents] for i in children]
        s = [[sum(c[i][j] * votes[i][j][a] for i in children) + x for a, x in enumerate(bias[j])] for j in parents]
        v = [[dot(sj, sj) / (1 + dot(sj, sj)) * x / math.hypot(*sj) for x in sj] for sj in s]
        for i in children:
            for j in parents:
                cosine = dot(votes[i][j], s[j]) / math.hypot(*votes[i][j]) / math.hypot(*s[j])
                b[i][j] += dot(votes[i][j], v[j]) if agreement == "dot" else cosine
    return torch.tensor(v, dtype=torch.float64)


@agreements
@pytest.mark.parametrize("iterations", [1, 2, 3, 5])
def test_definition_is_algorithm_1(agreement, iterations):
    votes, bias = torch.randn(2, 4, 3, 5, 2).double(), torch.randn(3, 5).double()
    capsules = definition(votes, bias, iterations, agreement)
    for item, place in ((0, 0), (1, 1)):
        expected = algorithm_1(votes[item, ..., place].tolist(), bias.tolist(), iterations, agreement)
        assert relative_error(capsules[item, ..., place], expected) < 1e-10


@agreements
def test_definition_passes_gradcheck(agreement):
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 3, 2, 3, 2), (2, 3))]
    assert torch.autograd.gradcheck(lambda votes, bias: route(votes, bias, 3, agreement), inputs)


@agreements
@pytest.mark.parametrize(
    ("shape", "iterations"),
    [
        ((2, 3, 5, 7, 19), 3),
        ((1, 1, 16, 4, 3, 4, 3), 1),
        ((3, 16, 16, 8, 2, 1), 3),
        ((2, 5, 1, 6, 17), 2),
        ((2, 2, 3, 1, 1, 5), 4),
        ((1, 2, 2, 300, 3), 3),
        ((2, 300, 10, 16), 3),
    ],
)
def test_kernel_matches_on_odd_shapes(device, shape, iterations, agreement):
    assert_parity(0.3 * torch.randn(shape, device=device), iterations, agreement)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x.permute(0, 4, 5, 1, 2, 3).contiguous().permute(0, 3, 4, 5, 1, 2),
        lambda x: x.permute(0, 1, 4, 5, 2, 3).contiguous().permute(0, 1, 4, 5, 2, 3),
        lambda x: x.permute(0, 1, 4, 5, 2, 3).contiguous().permute(0, 1, 4, 5, 2, 3)[1:],
        lambda x: x[:, ::2, 1:, :, :, ::3],
        lambda x: x[:1, :1].expand_as(x),
    ],
    ids=["separate kernels", "shared kernels", "offset", "sliced", "expanded"],
)
def test_kernel_matches_on_strided_votes(device, arrange):
    bias = torch.randn(6, 4, device=device).T
    votes = arrange(torch.randn(2, 3, 4, 6, 5, 7, device=device))
    assert_parity(votes, 3, "cosine", bias=bias[: votes.shape[2]])


@agreements
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_kernel_matches_in_half_precision(device, dtype, agreement):
    if dtype not in routing.KERNEL_DTYPES[device]:
        pytest.skip("this kernel leaves the dtype to the definition")
    assert_parity(torch.randn(2, 4, 3, 7, 21, device=device).to(dtype), 3, agreement)
    long = torch.full((1, 4, 3, 7, 2), 3e4, device=device, dtype=dtype)  # Its squares overflow fp16.
    assert torch.allclose(
        routing.length(route(long, torch.zeros(3, 7, device=device), 3, agreement)),
        torch.ones(()).to(device),
        atol=1e-2,
    )


@agreements
def test_zero_length_gives_zeros_not_nan(device, agreement):
    votes, bias = torch.zeros(1, 3, 4, 5, 18, device=device), torch.zeros(4, 5, device=device)
    for function in (route, definition):
        capsules, *grads = with_gradients(function, votes, bias, torch.ones(1, 4, 5, 18), 3, agreement)
        assert not capsules.any()
        assert all(grad.abs().max() < 1e-4 for grad in grads)
    votes[:, 0, :, :, ::2] = torch.randn(4, 5, 9)
    assert_parity(votes, 3, agreement, bias=bias)


@pytest.mark.parametrize(("agreement", "scale"), [("cosine", 1e-4), ("cosine", 1e4), ("cosine", 1e15), ("dot", 40)])
def test_kernel_matches_on_very_short_and_long_capsules(device, agreement, scale):
    bias = scale * torch.randn(4, 5, device=device)  # Dot products in the hundreds cost float32 that many digits.
    assert_parity(
        scale * torch.randn(2, 3, 4, 5, 9, device=device),
        3,
        agreement,
        bias=bias,
        tolerance=1e-3 if agreement == "dot" else 1e-4,
    )


def test_huge_dot_products_stay_finite(device):
    votes, bias = 1e15 * torch.randn(2, 3, 4, 5, 9, device=device), torch.zeros(4, 5, device=device)
    assert all(x.isfinite().all() for x in with_gradients(route, votes, bias, torch.ones(2, 4, 5, 9), 3, "dot"))


def test_nan_spreads_to_its_own_position_only(device):
    votes = torch.randn(1, 2, 3, 4, 20, device=device)
    votes[0, 0, 0, 0, 7] = torch.nan
    assert route(votes, torch.zeros(3, 4, device=device)).isnan().any(1).any(1)[0].nonzero().tolist() == [[7]]


def test_only_the_inputs_are_kept_for_backward(device):
    votes, kept = torch.randn(2, 4, 3, 8, 10, device=device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        route(votes, torch.zeros(3, 8, device=device), 7)
    assert sorted(kept) == [24, votes.numel()]


def test_custom_op_is_registered_correctly(device):
    votes = torch.randn(2, 3, 5, 4, 6, device=device).transpose(1, 2).requires_grad_()
    results = torch.library.opcheck(
        routing.fused_route, (votes, torch.randn(4, 6, device=device, requires_grad=True), 3, True)
    )
    assert set(results.values()) == {"SUCCESS"}


def test_result_does_not_depend_on_threads():
    import numba

    inputs, before, results = (
        (torch.randn(2, 3, 4, 5, 99), torch.randn(4, 5), torch.randn(2, 4, 5, 99)),
        torch.get_num_threads(),
        [],
    )
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            results.append(with_gradients(route, *inputs))
            assert torch.get_num_threads() == threads
        assert numba.get_num_threads() == min(2, numba.config.NUMBA_NUM_THREADS)
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(*pair) for pair in zip(*results))


def test_import_is_light_and_the_compilation_is_cached():
    route(torch.randn(1, 2, 3, 4, 5), torch.zeros(3, 4))
    script = """
import sys, torch, monai
before = set(sys.modules)
import capsule_nets
assert not {"numba", "triton", "torchio", "matplotlib"} & (set(sys.modules) - before)
capsule_nets.route(torch.randn(1, 2, 3, 4, 5), torch.zeros(3, 4))
from capsule_nets.ops.routing.cpu import work
assert work.stats.cache_hits and not work.stats.cache_misses
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("options", [(0, "dot"), (3, "cos")])
def test_wrong_options_are_refused(options):
    with pytest.raises(ValueError, match="iterations >= 1 and agreement"):
        route(torch.zeros(1, 2, 3, 4), torch.zeros(3, 4), *options)


@needs_triton
def test_triton_kernel_compiles_for_ampere_and_hopper(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    script = """
import triton
from triton.backends.compiler import GPUTarget
from capsule_nets.ops.routing import cuda
for capability, dtype, backward in ((80, "fp16", False), (80, "fp32", True), (90, "bf16", True), (90, "fp32", False)):
    sizes = cuda.blocks(16, 16, 8, 4, 64, 1)
    constants = dict(sizes, CHILD_MAJOR=backward, ITERATIONS=3, COSINE=True, BACKWARD=backward)
    warps = constants.pop("num_warps")
    kinds = ["*" + dtype, "*fp32", "*" + dtype, "*" + dtype, "*fp32", "i64", "i64"] + ["constexpr"] * len(constants)
    source = triton.compiler.ASTSource(cuda.kernel, dict(zip(cuda.kernel.arg_names, kinds, strict=True)), constants)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": warps})
    assert compiled.asm["cubin"] and f"sm_{capability}" in compiled.asm["ptx"]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("child_major", [False, True])
def test_more_than_two_billion_vote_elements(child_major):
    positions = 2**20 + 2**17
    shape, order = (
        ((1, 16, positions, 16, 8), (0, 1, 3, 4, 2)) if child_major else ((1, positions, 16, 16, 8), (0, 2, 3, 4, 1))
    )
    votes = torch.randn(shape, device="cuda", dtype=torch.bfloat16).permute(order)
    bias, grad = torch.randn(16, 8, device="cuda"), torch.randn(1, 16, 8, positions, device="cuda")
    assert votes.numel() > 2**31
    found = with_gradients(route, votes, bias, grad, 3, "cosine")
    expected = with_gradients(definition, votes[..., -99:].double(), bias.double(), grad[..., -99:], 3, "cosine")
    assert all(relative_error(ours[..., -99:], theirs) < 1e-2 for ours, theirs in zip(found[:2], expected))


def test_em_routing_follows_its_equations():
    votes, active = torch.randn(5, 3, 4).double(), torch.rand(5).double()
    beta_a, beta_u = torch.randn(2, 3).double()
    assignments = torch.full((5, 3), 1 / 3).double()
    for step in (1, 2, 3):
        means, logits, evidence = [], [], []
        for j in range(3):
            r = assignments[:, j] * active
            mean = r @ votes[:, j] / r.sum()
            variance = r @ (votes[:, j] - mean) ** 2 / r.sum() + VARIANCE_FLOOR
            logit = (
                FINAL_SHARPNESS * step / 3 * (beta_a[j] - r.sum() / (5 / 3) * (beta_u[j] + variance.log() / 2).sum())
            )
            density = torch.distributions.Normal(mean, variance.sqrt()).log_prob(votes[:, j]).sum(1).exp()
            means, logits, evidence = [*means, mean], [*logits, logit], [*evidence, logit.sigmoid() * density]
        assignments = torch.stack(evidence, 1) / sum(evidence)[:, None]
    poses, found, _ = em_route(votes[None], active[None], beta_a, beta_u)
    assert relative_error(poses[0], torch.stack(means)) < 1e-4
    assert relative_error(found[0], torch.stack(logits)) < 1e-4


def test_em_routing_ignores_inactive_children_and_survives_having_none():
    votes, betas = torch.randn(1, 4, 2, 16, requires_grad=True), (torch.zeros(2), torch.zeros(2))
    poses, *_ = em_route(votes, torch.tensor([[1.0, 0, 0, 0]]), *betas, 1)
    assert relative_error(poses, votes[:, 0]) < 1e-5
    sum(part.sum() for part in em_route(votes, torch.zeros(1, 4), *betas)[:2]).backward()
    assert votes.grad.isfinite().all()


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_op_compiles_without_graph_breaks(where):
    inputs = [torch.randn(shape, device=where) for shape in ((2, 3, 4, 8, 5, 6), (4, 8), (2, 4, 8, 5, 6))]
    compiled = torch.compile(route, fullgraph=True, backend="inductor" if where == "cuda" else "aot_eager")
    for found, expected in zip(with_gradients(compiled, *inputs), with_gradients(definition, *inputs)):
        assert relative_error(found, expected) < 1e-5


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("children", "parents", "iterations"), [(9, 3, 3), (1, 2, 1), (27, 1, 2), (5, 8, 4)])
def test_the_em_kernel_is_the_definition(children, parents, iterations, threads):
    capsules = torch.cat([torch.randn(2, children, 16, 5, 7), torch.rand(2, children, 1, 5, 7)], 2)
    capsules[:, :, 16, 0] = 0
    weight = torch.eye(4) + 0.3 * torch.randn(children, parents, 4, 4)
    given, grad, results = (capsules, weight, *torch.randn(2, parents)), torch.randn(2, parents, 17, 5, 7), []
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    for module, dtype in ((em_cpu, torch.float32), (em, torch.float64)):
        inputs = [each.to(dtype, copy=True).requires_grad_() for each in given]
        output = module.vote_and_route(*inputs, iterations)
        capsule_grad, *others = torch.autograd.grad(output, inputs, grad.to(dtype))
        # With no active child the activations' gradient is huge, and would hide errors elsewhere.
        results.append(
            (output, capsule_grad[:, :, :16], capsule_grad[:, :, 16, 0], capsule_grad[:, :, 16, 1:], *others)
        )
    torch.set_num_threads(before)
    assert max(relative_error(*pair) for pair in zip(*results)) < 1e-4


@pytest.mark.parametrize(("capability", "cause"), [((7, 5), "from Ampere on"), ((9, 0), "Failed to find C compiler")])
def test_a_card_that_triton_cannot_serve_gets_the_definition_and_one_line(monkeypatch, caplog, capability, cause):
    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler.\nSet CC.")

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(routing, "kernel_for", no_compiler)
    monkeypatch.setitem(routing.KERNEL_DTYPES, "meta", routing.KERNEL_DTYPES["cuda"])
    monkeypatch.setattr(routing, "fused_route", None)
    routing.has_triton_kernel.cache_clear()
    for _ in range(2):
        assert route(torch.empty(1, 2, 3, 4, 5, device="meta"), torch.empty(3, 4, device="meta")).shape == (1, 3, 4, 5)
    assert [cause in message for message in caplog.messages] == [True]
