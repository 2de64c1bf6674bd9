"""The first principal component of a layer's output, for the Eigen methods."""

from __future__ import annotations

import torch
from torch import Tensor

from captum_vtcav.model.maps import ratio

_DIRECT_SIZE = 256
_KRYLOV_SIZE, _RESTARTS, _TOLERANCE = 24, 4, 1e-9


def principal_component(features: Tensor) -> Tensor:
    """(N, *grid). Its sign is arbitrary, so take the one that agrees with the sum over channels."""
    flat = features.flatten(2).double()
    finite = flat.isfinite().all(2, keepdim=True).all(1)
    centred = (flat - flat.mean(2, keepdim=True)).nan_to_num_(0, 0, 0)
    if centred.shape[1] < centred.shape[2]:
        component = (_leading_vector(centred @ centred.mT)[:, None] @ centred)[:, 0]
    else:
        vector = _leading_vector(centred.mT @ centred)
        component = vector * (centred @ vector[..., None]).norm(dim=1)
    agrees = (component * centred.sum(1)).sum(1, keepdim=True) >= 0
    signed = torch.where(agrees, component, -component).where(finite, torch.nan)
    return torch.unflatten(signed.to(features.dtype), 1, features.shape[2:])


def _leading_vector(gram: Tensor) -> Tensor:
    """Of each symmetric matrix. Finding all eigenvectors of a large one costs more than a model."""
    if gram.shape[1] > _DIRECT_SIZE:
        start = torch.randn(gram.shape[1], generator=torch.Generator().manual_seed(0))
        vector = start.to(gram).expand(len(gram), 1, -1)
        for _ in range(_RESTARTS):
            value, vector = _lanczos(gram, vector)
            if ((vector @ gram - value * vector).norm(dim=2) <= _TOLERANCE * value[:, 0]).all():
                return vector[:, 0]
    found: Tensor = torch.linalg.eigh(gram).eigenvectors[..., -1]
    return found


def _lanczos(gram: Tensor, vector: Tensor) -> tuple[Tensor, Tensor]:
    """The best eigenvalue, (N, 1, 1), and vector, (N, 1, size), among the powers of `vector`."""
    basis, images = gram[:, :0], []
    for _ in range(_KRYLOV_SIZE):
        for _ in range(2):  # once leaves rounding errors along the basis
            vector = vector - vector @ basis.mT @ basis
            vector = ratio(vector, vector.norm(dim=2, keepdim=True))
        basis, vector = torch.cat([basis, vector], 1), vector @ gram
        images.append(vector)
    values, mixtures = torch.linalg.eigh(torch.cat(images, 1) @ basis.mT)
    return values[:, -1:, None], mixtures[..., -1:].mT @ basis
