"""What docs/develop/architecture.md lists as patched or private is still there, and the list is whole."""

import ast
import pkgutil
import re
import sys
from collections import defaultdict
from functools import cache

import pytest
import torch
import torch.distributed as dist
from helpers import ROOT
from torch import nn
from torch.utils.checkpoint import checkpoint

import bubblelab as bl
from bubblelab.course.checking.slips import SHORTCUTS
from bubblelab.locations import PACKAGE
from bubblelab.runtime.comm.network_threads import network_threads
from bubblelab.runtime.split_backward import WHOLE_ONLY

SECTION = (ROOT / "docs/develop/architecture.md").read_text().split("## What is patched")[1].split("\n## ")[0]
PATCH_TABLE = SECTION.split("| private |")[0]
PATCHES = [row.split(" | ") for row in PATCH_TABLE.splitlines() if row.startswith("| ")][2:]
LISTED = sorted(set(re.findall(r"`((?:torch|transformers|cloudpickle|bubblelab)\.[\w.]+)`", SECTION)))
ADVICE = f"in PyTorch {torch.__version__}; docs/develop/architecture.md says what depends on it"
PYTHONS_OWN = {"_replace", "_asdict", "_fields", "_make", "_current_frames", "_exit"}


@pytest.mark.parametrize(
    "package", ["torch", "cloudpickle", pytest.param("transformers", marks=pytest.mark.slow)]
)
def test_a_listed_name_exists(package):
    names = [*LISTED, *(f"torch.distributed.{name}" for name in SHORTCUTS)]
    for name in (name for name in names if name.startswith(package)):
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            pytest.fail(f"{name} is gone {ADVICE}.")


@cache
def sources():
    """Each file's nodes, each with the statement of the module that holds it."""
    trees = {path.as_posix(): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
    return {
        path: [(top, node) for top in tree.body for node in ast.walk(top)] for path, tree in trees.items()
    }


def replaced(node):
    """The object whose attributes this replaces, and their names, with None for one that is computed."""
    match node:
        case ast.Attribute(owner, name, ast.Store()):
            return owner, [name]
        case ast.Call(ast.Name("setattr") | ast.Attribute(ast.Name("patch"), "object"), [owner, name, *_]):
            return owner, [name.value if isinstance(name, ast.Constant) else None]
        case ast.Call(ast.Attribute(ast.Name("self")), [ast.Attribute(ast.Name("dist")) as owner, name, *_]):
            return owner, [name.value if isinstance(name, ast.Constant) else None]  # a method that patches
        case ast.Call(ast.Attribute(ast.Name("patch"), "multiple"), [owner], keywords):
            return owner, [keyword.arg for keyword in keywords if keyword.arg != "create"]
        case ast.Call(ast.Name("patch"), [ast.Constant(path), *_]):
            return ast.Name(path), [path.split(".")[-1]]
    return None, []


def patches_in(nodes):
    """For each patch of PyTorch, the words that its row must hold."""
    imports = [each for _, each in nodes if isinstance(each, ast.Import | ast.ImportFrom)]
    torchs = [each for each in imports if re.match(r"\w+ torch", ast.unparse(each))]
    foreign = {"torch", "stage", *(name.asname or name.name for each in torchs for name in each.names)}
    for top, node in nodes:
        owner, names = replaced(node)
        if owner is None:
            continue
        is_computed_mock = None in names and ast.unparse(node).startswith("patch")
        if ast.unparse(owner).split(".")[0] in foreign or is_computed_mock:
            yield set(names) - {None} | (possible_names(top) if None in names else set())


def possible_names(definition):
    """What a computed name may come from: the constants near it, and strings that name something to patch."""
    strings = re.findall(r"'(\w+)'", ast.unparse(definition))
    names = {each for each in strings if hasattr(dist, each) or hasattr(dist.ProcessGroup, each)}
    lists = r"(?:for \w+ in |\*|fromkeys\()(?:\w+\.)?([A-Z_]{4,})\b"
    return names | set(re.findall(lists, ast.unparse(definition)))


def test_every_patch_in_the_source_has_a_row_and_every_row_a_patch():
    listed = defaultdict(set)
    for patched, by, _ in PATCHES:
        (path,) = (each for each in sources() if each.endswith("/" + by.split("`")[1]))
        listed[path].update(re.findall(r"\w+", " ".join(patched.split("`")[1::2])))
    found = {
        path: set().union(*each) for path, nodes in sources().items() if (each := list(patches_in(nodes)))
    }
    assert set(found) == set(listed)
    assert {path: names - listed[path] for path, names in found.items() if names - listed[path]} == {}


def test_every_private_name_in_the_source_is_ours_or_listed():
    used, ours = set(), set()
    for nodes in sources().values():
        for _, node in nodes:
            match node:
                case ast.Attribute(attr=name, ctx=ast.Load()):
                    used.add(name)
                case ast.Import() | ast.ImportFrom():
                    used.update(re.findall(r"\w+", ast.unparse(node)))
                case ast.Attribute(attr=name) | ast.FunctionDef(name=name) | ast.Name(name, ast.Store()):
                    ours.add(name)
    private = {name for name in used - ours - PYTHONS_OWN if re.match("_[^_]", name)}
    listed = {part for name in LISTED for part in name.split(".") if re.match("_[^_]", part)}
    assert private <= listed <= used | {"_compute_loss"}  # which is overridden, and not called


@pytest.mark.slow
def test_autograds_nodes_are_as_the_split_backward_expects():
    layer, x = nn.Linear(2, 2), torch.ones(2, 2, requires_grad=True)
    weight_node = torch.autograd.graph.get_gradient_edge(layer.weight).node
    assert getattr(weight_node, "variable", None) is layer.weight, f".variable is gone {ADVICE}."
    for output in (checkpoint(layer, x, use_reentrant=True), torch.compile(layer, backend="aot_eager")(x)):
        assert output.grad_fn.name() in WHOLE_ONLY, f"A node has another name {ADVICE}."
    if torch.backends.mkldnn.is_available():  # the fused LSTM of the CPU
        _, (state, _) = nn.LSTM(2, 2)(torch.ones(1, 1, 2))
        assert "Rnn" in state.grad_fn.next_functions[0][0].name(), f"A node has another name {ADVICE}."


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists threads by name")
def test_gloos_threads_are_found_by_name():
    def count(rank, ranks):
        torch.distributed.barrier()
        return len(network_threads())

    assert bl.launch(count, 2) == [1, 1], f"gloo's thread has another name {ADVICE}."
