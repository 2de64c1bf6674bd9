"""A stand-in for the user's model that shares its weights and nothing else.

Hooks and eval mode go on the stand-in. The user's model is only ever read, so there is nothing to
restore after an error, and another thread may train it meanwhile.
"""

from __future__ import annotations

import copy
import difflib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from captum_vtcav.model.tape import ATOMS

Model = Callable[..., Any]
Layer = nn.Module | str
Observer = Callable[..., Any]
"""Takes the module, the function that runs it, and the arguments for that."""

_WRAPPER_NAMES = ("module", "_orig_mod")
_PLAIN = (bool, int, float, str, type(None), Tensor, type, ModuleType)
_CONTAINERS = (list, tuple, dict)
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_HOOK_STORES = tuple(
    name
    for name, value in vars(nn.Module()).items()
    if "_hooks" in name and isinstance(value, dict)
)
_TORCH_STATE = frozenset(vars(nn.Module()))


class Twin:
    """`call` runs like the model in eval mode; `modules` are its own copies, by dotted name.

    Only a `hookable` twin takes every kind of hook. The others skip the cost of making room.
    """

    def __init__(self, model: Model, *, hookable: bool = False) -> None:
        if not callable(model):
            raise TypeError(f"model must be a module or a callable, not {type(model).__name__}.")
        self._own_hooks = _HOOK_STORES if hookable else ("_forward_hooks",)
        self._copies: dict[int, Any] = {}
        self._originals: dict[nn.Module, nn.Module] = {}
        self.weights: dict[int, Tensor] = {}
        self.call: Model = self._rebind(model)
        self.modules: dict[str, nn.Module] = {}
        roots = self._roots()
        for index, root in enumerate(roots):
            self._name_modules(root, str(index) if len(roots) > 1 else "")
        self.names = {module: name for name, module in reversed(self.modules.items())}
        weights = self.weights.values()
        self.device = next((weight.device for weight in weights), None)
        self.dtype = max(weights, key=Tensor.numel).dtype if weights else None

    def find(self, layer: Layer) -> nn.Module:
        """The copy of a layer that is given by name or as a module of the user's model."""
        if isinstance(layer, nn.Module):
            found: nn.Module | None = self._copies.get(id(layer))
            if found is None or found not in self.names:
                raise ValueError(
                    f"The {type(layer).__name__} given as layer is not part of this model. "
                    f"Its last layers are {', '.join(self._blocks()[-5:]) or 'out of reach'}; "
                    "list_layers(model, x) shows the usable ones."
                )
            return found
        if not isinstance(layer, str):
            raise TypeError(f"A layer is a module or its dotted name, not {type(layer).__name__}.")
        bare = ".".join(part for part in layer.split(".") if part not in _WRAPPER_NAMES)
        for name in (layer, bare):
            if name in self.modules:
                return self.modules[name]
        close = difflib.get_close_matches(layer, self.modules, n=5) or self._blocks()[-5:]
        raise ValueError(
            f"The model has no layer named {layer!r}. Nearby layers: {', '.join(close)}. "
            "list_layers(model, x) shows the usable ones."
        )

    @contextmanager
    def observed(self, modules: Iterable[nn.Module], observer: Observer) -> Iterator[None]:
        """Pass each call of these modules, with the user's own hooks, through `observer`."""
        watched = [module for module in modules if not isinstance(module, torch.jit.ScriptModule)]
        for module in watched:  # torch's slot for a replacement call, far cheaper than two hooks
            vars(module)["_compiled_call_impl"] = partial(observer, module, module._call_impl)
        try:
            yield
        finally:
            for module in watched:
                vars(module)["_compiled_call_impl"] = None

    def original(self, layer: Layer) -> nn.Module:
        return self._originals[self.find(layer)]

    @property
    def stem(self) -> nn.Conv1d | nn.Conv2d | nn.Conv3d | None:
        """The first convolution, which tells what kind of image the model takes."""
        kinds = nn.Conv1d, nn.Conv2d, nn.Conv3d
        return next((module for module in self.modules.values() if isinstance(module, kinds)), None)

    def _blocks(self) -> list[str]:
        return [name for name in self.modules if name and name.count(".") < 2]

    def _roots(self) -> list[nn.Module]:
        if isinstance(self.call, nn.Module):
            return [self.call]
        inner = {child for module in self._originals for child in module._modules.values()}
        return [module for module in self._originals if module not in inner]

    def _name_modules(self, module: nn.Module, name: str) -> None:
        self.modules[name] = module
        for key, child in module._modules.items():
            if child is not None:
                self._name_modules(child, f"{name}.{key}" if name else key)

    def _rebind(self, value: Any) -> Any:
        """`value` with each module that it refers to swapped for a copy; itself if none."""
        if isinstance(value, _CONTAINERS):
            return self._rebind_items(value)
        if isinstance(value, _PLAIN):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value  # ends reference cycles
            self._copies[id(value)] = self._rebind_object(value)
        return self._copies[id(value)]

    def _rebind_items(self, items: Any) -> Any:
        old = items.values() if isinstance(items, dict) else items
        if ATOMS.issuperset(map(type, old)):
            return items
        new = [self._rebind(item) for item in old]
        if all(a is b for a, b in zip(old, new, strict=True)):
            return items
        if isinstance(items, dict):
            rebound = copy.copy(items)
            rebound.update(zip(items, new, strict=True))
            return rebound
        return items._make(new) if hasattr(items, "_make") else type(items)(new)

    def _rebind_object(self, value: Any) -> Any:
        if isinstance(value, nn.Module):
            return self._copy_module(value)
        if isinstance(value, MethodType):
            return MethodType(self._rebind(value.__func__), self._rebind(value.__self__))
        if isinstance(value, partial):
            function, args, keywords = self._rebind((value.func, value.args, value.keywords))
            return partial(function, *args, **keywords)
        if isinstance(value, FunctionType):
            return self._rebind_function(value)
        attributes = getattr(value, "__dict__", {})
        if "forward_func" in attributes or any(
            isinstance(a, nn.Module) for a in attributes.values()
        ):
            holder = self._copies[id(value)] = copy.copy(value)
            vars(holder).update(self._rebind(attributes))
            return holder
        return value

    def _rebind_function(self, function: FunctionType) -> FunctionType:
        scope = function.__globals__
        used = {
            name: scope[name]
            for name in function.__code__.co_names
            if isinstance(scope.get(name), nn.Module)
            or getattr(scope.get(name), "__globals__", None) is scope
        }
        cells = function.__closure__ or ()
        held = [cell.cell_contents if cell != CellType() else None for cell in cells]
        before = (used, held, function.__defaults__, function.__kwdefaults__)
        after = self._rebind(before)
        if after is before:
            return function
        closure = tuple(
            cell if old is new else CellType(new)
            for cell, old, new in zip(cells, held, after[1], strict=True)
        )
        rebound = FunctionType(function.__code__, scope | after[0], None, after[2], closure)
        rebound.__kwdefaults__ = after[3]
        return rebound

    def _copy_module(self, module: nn.Module) -> Any:
        if isinstance(module, _PARALLEL):
            return self._rebind(module.module)
        if "_orig_mod" in module._modules:  # torch.compile
            return self._rebind(module._modules["_orig_mod"])
        twin: nn.Module
        if isinstance(module, torch.jit.ScriptModule):
            twin = copy.deepcopy(module).eval()
            self._originals.update(zip(twin.modules(), module.modules(), strict=True))
            self.weights.update((id(weight), weight) for weight in twin.parameters())
            return twin
        twin = self._copies[id(module)] = object.__new__(type(module))
        self._originals[twin] = module
        state = vars(twin)
        state.update(vars(module), training=False, _compiled_call_impl=None)
        transient = module._non_persistent_buffers_set
        for store in ("_parameters", "_buffers"):
            shared = state[store] = state[store].copy()
            for name, tensor in shared.items():
                if tensor is not None:
                    shared[name] = self._share(tensor, name not in transient)
        for name in filter(state.get, _HOOK_STORES):
            state[name] = self._rebind(state[name])
        for name in self._own_hooks:
            state[name] = state[name].copy()
        state["_modules"] = {k: self._rebind(child) for k, child in module._modules.items()}
        for name, value in state.items():
            if name not in _TORCH_STATE and type(value) not in ATOMS:
                state[name] = self._rebind(value)
        return twin

    def _share(self, tensor: Tensor, is_weight: bool) -> Tensor:
        shared = tensor.clone().detach() if tensor.is_inference() else tensor.detach()
        if is_weight and shared.is_floating_point():
            self.weights[id(shared)] = shared
        return shared
