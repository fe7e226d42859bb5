"""The plugin's modules and classes, and the attributes that vLLM's classes have."""

import ast
import functools
import importlib
import inspect
import pkgutil
import textwrap
from pathlib import Path

import vllm_loop_plugin

PACKAGE = vllm_loop_plugin.__name__


@functools.cache
def syntax_nodes():
    files = Path(vllm_loop_plugin.__file__).parent.rglob("*.py")
    return [node for file in files for node in ast.walk(ast.parse(file.read_text()))]


@functools.cache
def modules():
    found = pkgutil.walk_packages(vllm_loop_plugin.__path__, f"{PACKAGE}.", onerror=_fail)
    return [importlib.import_module(module.name) for module in found]


def _fail(name):
    raise ImportError(name)


def is_ours(cls):
    return cls.__module__.startswith(PACKAGE)


def vllm_bases(cls):
    return [base for base in cls.__mro__ if base.__module__.partition(".")[0] == "vllm"]


@functools.cache
def subclasses_of_vllm():
    """All of ours, also those that are made on demand."""
    from vllm.model_executor.models.transformers import TransformersForCausalLM

    from vllm_loop_plugin.loop.classes import with_loop
    from vllm_loop_plugin.loop.family import REGISTERED
    from vllm_loop_plugin.minicpm3.backends import backend_classes
    from vllm_loop_plugin.minicpm3.choice import Latent

    classes = [
        cls for module in modules() for cls in vars(module).values() if isinstance(cls, type)
    ]
    vllm_loop_plugin.register()
    own = ((name, each) for name, each in REGISTERED.items() if name in each.architectures)
    classes += [pkgutil.resolve_name(family.model_class(name)) for name, family in own]
    classes += [with_loop(TransformersForCausalLM)]
    for backend, prefill in (backend_classes(latent).values() for latent in Latent):
        classes += [backend, backend.get_impl_cls(), backend.get_builder_cls(), prefill]
    return [cls for cls in dict.fromkeys(classes) if is_ours(cls) and vllm_bases(cls)]


def attributes_of(owner):
    """Of a module or a class. A class also has its fields, and whatever its methods assign."""
    names = set(dir(owner))
    for base in owner.__mro__ if isinstance(owner, type) else ():
        if base.__module__ in ("builtins", "torch._C"):
            continue
        names |= inspect.get_annotations(base).keys()
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base)))):
            is_assigned = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_assigned and getattr(node.value, "id", None) == "self":
                names.add(node.attr)
    return names
