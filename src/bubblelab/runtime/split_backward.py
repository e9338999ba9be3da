"""Split a backward into I, the gradient of the inputs, and W, the gradient of the weights.

Call the nodes of the autograd graph that lead to an input the *path*. I walks the path, and notes the
gradient that reaches each node where a branch to weights leaves it. W starts again at those nodes and follows
only the branches. Autograd computes just the results that are asked for, so no product is computed twice.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge

Node = Any
WHOLE_ONLY = ("CheckpointFunctionBackward", "CompiledFunctionBackward")  # these refuse a partial backward


def input_half(outputs: list[Tensor], grads: list[Tensor], anchor: Tensor) -> Callable[[], None]:
    """Run I, for inputs that are `anchor` or descend from it, and return a function that runs W."""
    roots = [get_gradient_edge(output).node for output in outputs]
    children = children_first(roots)
    path = {get_gradient_edge(anchor).node} & set(children)
    if not path:  # the first stage has no input gradient, so all of its backward is W
        return partial(_whole_backward, outputs, grads)
    if any(node.name() in WHOLE_ONLY for node in children):
        torch.autograd.backward(outputs, grads)
        return lambda: None
    for node, below in children.items():
        if not path.isdisjoint(below):
            path.add(node)

    now, later = _share_out(roots, children, path)
    reached: dict[int, tuple] = dict.fromkeys(range(len(later)), ())
    for number, node in enumerate(later):
        # In W this hands back what it noted in I, so a hook on the tensor does not count twice.
        node.register_prehook(_first_seen(reached, number))
    torch.autograd.backward(outputs, grads, inputs=[anchor, *now], retain_graph=True)

    def weight_half() -> None:
        for number, (node, weights) in enumerate(later.items()):
            given = {
                GradientEdge(node, i): grad for i, grad in enumerate(reached[number]) if grad is not None
            }
            if given:
                torch.autograd.backward(list(given), list(given.values()), inputs=weights)
        reached.clear()
        outputs.clear()  # until now they kept the graph alive

    return weight_half


def _whole_backward(outputs: list[Tensor], grads: list[Tensor]) -> None:
    if outputs:
        torch.autograd.backward(outputs, grads)


def children_first(roots: list[Node]) -> dict[Node, list[Node]]:
    """Each node of the graph with its children, every node after all of its children."""
    done: dict[Node, list[Node]] = {}
    stack: list[tuple[Node, list[Node] | None]] = [(root, None) for root in roots]
    while stack:
        node, children = stack.pop()
        if children is not None:
            done[node] = children
        elif node not in done:
            children = [child for child, _ in node.next_functions if child is not None]
            stack.append((node, children))
            stack += [(child, None) for child in children]
    return done


def _share_out(
    roots: list[Node], children: dict[Node, list[Node]], path: set[Node]
) -> tuple[list[Tensor], dict[Node, list[Tensor]]]:
    """The weights whose gradient I must compute, and for each node of the path those that can wait for W.

    A weight that two nodes use cannot wait: starting from the upper one would walk the path again.
    Nor can those of a node that computes all its gradients whatever is asked of it.
    """
    below: dict[Node, set[Node]] = {}  # for a node off the path, the weights that it leads to
    branches: dict[Node | None, set[Node]] = {}
    for node, next_nodes in children.items():
        weights = set().union(*(below[child] for child in next_nodes if child not in path))
        if node not in path:
            below[node] = {node} if hasattr(node, "variable") else weights
        elif weights:
            branches[node] = weights
    eager = set().union(*(below[root] for root in roots if root not in path))
    seen: set[Node] = set()
    for node, weights in branches.items():
        indivisible = isinstance(node, BackwardCFunction) or "Rnn" in node.name()  # type: ignore[union-attr]
        eager |= weights if indivisible else weights & seen
        seen |= weights
    # Weights that meet before they reach the path go together, or their common nodes would run twice.
    while more := [w for w in branches.values() if not w.isdisjoint(eager) and not w <= eager]:
        eager = eager.union(*more)
    later = {node: [w.variable for w in weights] for node, weights in branches.items() if not weights & eager}
    return [weight.variable for weight in eager], later


def _first_seen(reached: dict[int, tuple], number: int) -> Callable[[tuple], tuple]:
    def hook(grads: tuple) -> tuple:
        reached[number] = reached[number] or grads
        return reached[number]

    return hook
