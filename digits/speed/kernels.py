"""Rewriting a traced graph: fewer calls, and oneDNN's matrix products for MKL's."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

aten = torch.ops.aten
MATMUL_OPS = (aten.mm.default, aten.addmm.default)
VIEW_OPS = (aten.t.default, aten.permute.default, aten.select.int)
FOLDED_OPS = (aten.full.default, aten.mul.Tensor, aten.expand.default)
MIN_MULTIPLICATIONS = 1 << 20  # Below this, the overhead of a oneDNN call dominates.
# torch's own bindings parse their arguments faster than `torch.ops` does.
DIRECT_BINDINGS = {
    aten.t.default: torch.t,
    aten.relu.default: torch.relu,
    aten.mm.default: torch.mm,
    aten.addmm.default: torch.addmm,
    aten.sum.dim_IntList: torch.sum,
    aten._log_softmax.default: torch._log_softmax,
    aten._log_softmax_backward_data.default: torch._log_softmax_backward_data,
    aten.permute.default: torch.permute,
    aten.sum.default: torch.sum,
    aten.argmax.default: torch.argmax,
    aten.eq.Tensor: torch.eq,
    aten.view.default: torch.reshape,
    aten._fused_sgd_.tensor_lr: torch._fused_sgd_,
}


def optimize_graph(module: fx.GraphModule) -> fx.GraphModule:
    for node in list(module.graph.nodes):
        if (equivalent := _find_equivalent_node(node)) is not None:
            node.replace_all_uses_with(equivalent)
        elif node.target in MATMUL_OPS and has_avx512() and _is_large(node):
            *bias, left, right = node.args
            node.target, node.args = matmul_onednn, (left, right, *bias)
        else:
            _simplify_node(node)
    for node in reversed(list(module.graph.nodes)):  # The optimizer's annotations for a profiler.
        if getattr(node.target, "namespace", None) == "profiler":
            module.graph.erase_node(node)
    _hoist_constants(module)
    module.graph.eliminate_dead_code()
    for node in module.graph.nodes:
        node.target = (
            DIRECT_BINDINGS.get(node.target, node.target) if callable(node.target) else node.target
        )
    module.recompile()
    return module


def has_avx512() -> bool:
    """torch sends fp32 products to MKL, which leaves AMD's AVX-512 idle. With AVX2, MKL wins."""
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_wide and torch.backends.mkldnn.is_available()


def matmul_onednn(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(left, right.T, bias, "none", [], "")


def _simplify_node(node: Any) -> None:
    source = next(iter(node.all_input_nodes), None)
    if node.target is aten.ones_like.default:  # The gradient that starts the backward pass.
        value = node.meta["val"]
        node.target, node.args = aten.full.default, (list(value.shape), 1)
        node.kwargs = {"dtype": value.dtype}
    elif not source or len(source.users) > 1:
        return
    elif node.target is aten.select.int and source.target is aten.index_select.default:
        buffer, dim, index = source.args
        if (dim, *node.args[1:]) == (0, 0, 0):  # A batch is a view of its block, and not a copy.
            node.target, node.args = operator.getitem, (buffer, _convert_to_int(index))
    elif node.target is aten.view.default and source.target is aten.sum.dim_IntList:
        is_bias_gradient = source.args[1:] == ([0], True) and source.meta["val"].ndim == 2
        if is_bias_gradient and node.meta["val"].ndim == 1:
            source.args = source.args[:2]
            node.replace_all_uses_with(source)


def _convert_to_int(node: Any) -> fx.Node:
    """Compute a scalar tensor's value in Python, as on a CPU that needs no synchronization."""
    with node.graph.inserting_after(node):
        if node.target is aten.remainder.Scalar:
            dividend, divisor = node.args
            return node.graph.call_function(operator.mod, (_convert_to_int(dividend), divisor))
        return node.graph.call_method("item", (node,))


def _hoist_constants(module: fx.GraphModule) -> None:
    """Evaluate constants and views of the state once. Our optimizers update that state in place."""
    values: dict[fx.Node, Tensor] = {}
    constants = set[fx.Node]()
    for node in module.graph.nodes:
        inputs = set(node.all_input_nodes)
        if node.target in FOLDED_OPS and inputs <= constants:
            constants.add(node)
        if node.op == "get_attr":
            values[node] = getattr(module, node.target).detach()
        elif node in constants or (node.target in VIEW_OPS and inputs <= values.keys()):
            values[node] = node.target(*fx.map_arg(node.args, values.get), **node.kwargs)
    for node, value in values.items():
        node.op, node.target, node.args, node.kwargs = "get_attr", f"hoisted_{node.name}", (), {}
        setattr(module, f"hoisted_{node.name}", value)


def _find_equivalent_node(node: fx.Node) -> Any:
    """An earlier node with the same value, if there is one."""
    if node.target in (aten.alias.default, aten.detach.default):
        return node.args[0]
    if node.target is aten.div.Tensor and node.args[1] == 1:  # By Accelerate's accumulation steps.
        return node.args[0]
    if node.target is aten.t.default and (inner := node.all_input_nodes[0]).target is node.target:
        return inner.args[0]
    return None


def _is_large(node: Any) -> bool:
    *bias, left, right = (each.meta["val"] for each in node.args)
    is_plain = not node.kwargs and all(each.ndim == 1 for each in bias)
    is_dense = node.meta["val"].is_contiguous()
    return is_plain and is_dense and left.numel() * right.shape[1] >= MIN_MULTIPLICATIONS
