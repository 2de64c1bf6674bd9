"""The CAM methods. A is the layer's output, y the class's logit, G = dy/dA and k a channel.

Each formula gives L, of shape (N, *grid). The map is s(resize(s(ReLU(L)))), where s scales a map
to [0, 1]. The definitions follow pytorch-grad-cam 1.5.7; docs/metacam.md lists the differences.
"""

from __future__ import annotations

import difflib
from collections.abc import Callable, Container, Sequence

import torch
from torch import Tensor

from captum_vtcav.cams.evidence import Evidence
from captum_vtcav.cams.principal import principal_component
from captum_vtcav.model.inputs import Inputs
from captum_vtcav.model.maps import resize, unit_range
from captum_vtcav.model.network import Network, Reading
from captum_vtcav.model.recording import Graph


def gradcam(e: Evidence) -> Tensor:
    """sum_k mean(G_k) A_k (Selvaraju et al., 2017)."""
    return _weighted(e, e.gradient.flatten(2).mean(2))


def gradcam_plus_plus(e: Evidence) -> Tensor:
    """Weights sum(ReLU(G) a), a = G^2 / (2 G^2 + sum(A_k) G^3) (Chattopadhay et al., 2018)."""
    gradient, totals = e.gradient.flatten(2), e.features.flatten(2).sum(2, keepdim=True)
    alpha = gradient**2 / (2 * gradient**2 + totals * gradient**3 + 1e-6)
    return _weighted(e, torch.where(gradient > 0, gradient * alpha, 0).sum(2))


def xgradcam(e: Evidence) -> Tensor:
    """Weights sum(G_k A_k) / sum(A_k) (Fu et al., 2020)."""
    products = (e.gradient * e.features).flatten(2).sum(2)
    return _weighted(e, products / (e.features.flatten(2).sum(2) + 1e-7))


def hirescam(e: Evidence) -> Tensor:
    """sum_k G_k A_k (Draelos and Carin, 2020)."""
    return (e.gradient * e.features).sum(1)


def gradcam_elementwise(e: Evidence) -> Tensor:
    """sum_k ReLU(G_k A_k) (Gildenblat, 2021)."""
    return (e.gradient * e.features).relu().sum(1)


def layercam(e: Evidence) -> Tensor:
    """sum_k ReLU(G_k) A_k (Jiang et al., 2021)."""
    return (e.gradient.relu() * e.features).sum(1)


def eigencam(e: Evidence) -> Tensor:
    """The first principal component of A, whatever the class (Muhammad and Yeasin, 2020)."""
    return principal_component(e.features)


def eigengradcam(e: Evidence) -> Tensor:
    """The first principal component of G A (Gildenblat, 2021)."""
    return principal_component(e.gradient * e.features)


def scorecam(e: Evidence) -> Tensor:
    """Weights softmax_k y(x s(A_k)), at a forward pass per channel (Wang et al., 2020)."""
    return _weighted(e, e.masked_logits().softmax(1))


def ablationcam(e: Evidence) -> Tensor:
    """Weights y - y(A with channel k zeroed) (Desai and Ramaswamy, 2020).

    The usual division by |y| is undone by the final scaling.
    """
    return _weighted(e, e.ablation_drops())


def fullgrad(e: Evidence) -> Tensor:
    """s(|x dy/dx|) plus s(|b G|) of every bias b, per channel (Srinivas and Fleuret, 2019)."""
    return e.bias_terms


def randomcam(e: Evidence) -> Tensor:
    """Weights uniform on (-1, 1), the same for every image."""
    uniform = torch.rand(e.features.shape[1], generator=torch.Generator().manual_seed(e.seed))
    return _weighted(e, (2 * uniform - 1).to(e.features)[None])


FORMULAS: dict[str, Callable[[Evidence], Tensor]] = {
    "gradcam": gradcam,
    "gradcam++": gradcam_plus_plus,
    "xgradcam": xgradcam,
    "hirescam": hirescam,
    "gradcam_elementwise": gradcam_elementwise,
    "layercam": layercam,
    "eigencam": eigencam,
    "eigengradcam": eigengradcam,
    "scorecam": scorecam,
    "ablationcam": ablationcam,
    "fullgrad": fullgrad,
    "randomcam": randomcam,
}


def check_method(name: str) -> str:
    if not isinstance(name, str) or name not in FORMULAS:
        close = difflib.get_close_matches(str(name).lower(), FORMULAS, 1)
        raise ValueError(
            f"Unknown CAM method {name!r}.{f' Did you mean {close[0]!r}?' if close else ''} "
            f"The methods are: {', '.join(FORMULAS)}."
        )
    return name


def graph_for(methods: Container[object]) -> Graph:
    """What a network must be told for `class_activation_maps` with these methods."""
    return "image" if "fullgrad" in methods else "layers"


def class_activation_maps(
    network: Network, inputs: Inputs, classes: Tensor, methods: Sequence[str], seed: int
) -> dict[str, Tensor]:
    """Each method's maps, (N, *size), from the same passes. A map may be constant or not finite."""
    parts: dict[str, list[Tensor]] = {name: [] for name in methods}
    reading: Reading = "images" if list(parts) == ["fullgrad"] else "tails"
    for rows, result in network.passes(inputs, reading) if methods else ():
        evidence = Evidence(network, result, inputs[rows], classes[rows], seed)
        for name in sorted(parts, key=lambda name: name != "fullgrad"):
            coarse = unit_range(FORMULAS[name](evidence).relu(), 1)
            parts[name].append(unit_range(resize(coarse[:, None], evidence.size)[:, 0], 1))
    return {name: torch.cat(maps) for name, maps in parts.items()}


def _weighted(e: Evidence, weights: Tensor) -> Tensor:
    return torch.unflatten(
        (weights[:, None] @ e.features.flatten(2))[:, 0], 1, e.features.shape[2:]
    )
