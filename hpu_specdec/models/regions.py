"""Cutting a model's own `forward` into regions of several layers, each of which is one graph.

`torch.fx` records the forward pass with the embedding, the decoder layers and the final norm as
single calls. Each region is then written out as a function that takes its modules as an argument,
so that regions which differ only in their weights are one function, and are traced once.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from hpu_specdec.devices.signatures import kind_of

_functions: dict[str, Callable[..., tuple[Tensor, ...]]] = {}  # by their source code


class Region(NamedTuple):
    function: Callable[..., tuple[Tensor, ...]]  # of the modules, and then the inputs
    modules: nn.ModuleList
    inputs: tuple[str, ...]  # the names of values: the model's arguments, or earlier outputs
    outputs: tuple[str, ...]


def cut_into_regions(model: nn.Module, layers: nn.ModuleList, max_layers: int) -> list[Region]:
    """The last region has no layer. Its outputs are those of `model`, a flat tuple of tensors."""
    graph = _Tracer(layers).trace(model)
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output", "call_module"))
    *by_layer, rest = _by_layer(graph, model, layers)

    def cut(size: int) -> list[list[fx.Node]]:
        # The first layer has no residual, so its region is unique and may as well take the rest.
        edges = [0, *range(1 + (len(by_layer) - 1) % size, len(by_layer) + 1, size)]
        return [[node for own in by_layer[a:b] for node in own] for a, b in pairwise(edges)]

    def cost(size: int) -> int:
        """Each region is a launch in every step, and each layer of a kind is traced at start-up."""
        kinds = {_kind(nodes, model): nodes for nodes in cut(size)}
        called = [_module(node, model) for nodes in kinds.values() for node in nodes]
        return len(cut(size)) + sum(module in layers for module in called)

    parts = cut(min(range(min(max_layers, len(by_layer)), 0, -1), key=cost))
    # A region returns what any of its kind must, such as the inputs of an EAGLE-3 head.
    wanted: defaultdict[Hashable, set[int]] = defaultdict(set)
    for nodes in parts:
        wanted[_kind(nodes, model)] |= {i for i, n in enumerate(nodes) if n.users.keys() - nodes}
    regions = [
        _region(nodes, [nodes[i] for i in sorted(wanted[_kind(nodes, model)])], model)
        for nodes in parts
    ]
    return [*regions, _region(rest, graph.output_node().args[0], model)]


class _Tracer(fx.Tracer):
    def __init__(self, layers: nn.ModuleList) -> None:
        super().__init__()
        self._layers = layers

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return self._layers not in module.modules()

    def to_bool(self, proxy: fx.Proxy) -> bool:
        # Some models ask whether sequence parallelism has left them fewer tokens than positions.
        if proxy.node.target is operator.ne and all(map(_counts_tokens, proxy.node.args)):
            return False
        raise ValueError("hpu-specdec does not support a model that branches on a tensor.")


def _counts_tokens(node: Any) -> bool:
    """Whether it is the first size of a tensor, or the last size of the positions."""
    match node:
        case fx.Node(target=operator.getitem, args=(fx.Node(args=(tensor, "shape")), dimension)):
            return bool(dimension == 0 or getattr(tensor, "target", None) == "positions")
    return False


def _by_layer(graph: fx.Graph, model: nn.Module, layers: nn.ModuleList) -> list[list[fx.Node]]:
    """Group each layer with what it is the first to need. The last group has all that is left."""
    left = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    groups = []
    for call in [node for node in left if _module(node, model) in layers]:
        group = {call}
        for node in reversed(left):
            group |= set(node.all_input_nodes) if node in group else set()
        # Regions pass on only tensors, so a tuple is taken apart where it is made.
        calls = [node for node in group if node.op == "call_module"]
        group |= {user for node in calls for user in node.users if user.target is operator.getitem}
        groups.append([node for node in left if node in group])
        left = [node for node in left if node not in group]
    return [*groups, left]


def _module(node: fx.Node, model: nn.Module) -> Any:
    """The module that a node calls, or whose tensor it takes, or else None."""
    if node.op == "get_attr":
        return model.get_submodule(str(node.target).rpartition(".")[0])
    return model.get_submodule(str(node.target)) if node.op == "call_module" else None


def _kind(nodes: Sequence[fx.Node], model: nn.Module) -> Hashable:
    region = _region(nodes, [], model)
    return region.function, kind_of(region.modules)


def _region(nodes: Sequence[fx.Node], outputs: Any, model: nn.Module) -> Region:
    needed = [*(source for node in nodes for source in node.all_input_nodes), *outputs]
    inputs = [node for node in dict.fromkeys(needed) if node not in nodes]
    graph, modules = fx.Graph(), nn.ModuleList()
    all_modules = graph.placeholder("modules")
    copies = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
    for node in nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        if (module := _module(node, model)) is None:
            copies[node] = graph.create_node(node.op, node.target, args, kwargs)
            continue
        own = graph.call_function(operator.getitem, (all_modules, len(modules)))
        if node.op == "call_module":
            copies[node] = graph.call_method("forward", (own, *args), kwargs)
        else:
            copies[node] = graph.call_function(getattr, (own, str(node.target).split(".")[-1]))
        modules.append(module)
    graph.output(tuple(copies[node] for node in outputs))
    names = [tuple(node.name for node in each) for each in (inputs, outputs)]
    if (source := graph.python_code("self").src) not in _functions:
        _functions[source] = fx.GraphModule(nn.Module(), graph).forward
    return Region(_functions[source], modules, names[0], names[1])
