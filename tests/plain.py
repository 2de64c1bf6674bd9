"""The papers' equations, written out slowly with hooks on the full model. The tests' oracle."""

import itertools

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
import torch


def logits_of(output):
    return getattr(output, "logits", output)


def run(model, layer, x, change=lambda output: output):
    """The layer's own output, and the logits when `change` is applied to it."""
    seen = []

    def hook(module, args, output):
        tensor = output[0] if isinstance(output, tuple) else output
        seen.append(tensor.detach().clone())
        changed = change(tensor).clone()
        return (changed, *output[1:]) if isinstance(output, tuple) else changed

    with model.get_submodule(layer).register_forward_hook(hook):
        logits = logits_of(model(x))
    return seen[0], logits


def features(model, layer, x):
    with torch.no_grad():
        return run(model, layer, x)[0]


def raw_map(maps, direction):
    return sum(weight * channel for weight, channel in zip(direction, maps, strict=True)).relu()


def cav(model, layer, examples, negatives, statistic="chmean"):
    own, other = features(model, layer, examples), features(model, layer, negatives)
    direction = (own.mean(0) - other.mean(0)).flatten(1).mean(1)

    def level(maps):
        raw = raw_map(maps, direction)
        if statistic == "chmean":
            return float((raw**2).sum() / raw.sum()) if raw.any() else 0.0
        return float(getattr(raw, statistic)())

    return direction, *(np.median([level(maps) for maps in group]) for group in (other, own))


def concept_map(maps, cav):
    if cav.upper <= cav.lower:
        return torch.zeros_like(maps[0])
    clipped = raw_map(maps, cav.direction.to(maps)).clamp(cav.lower, cav.upper)
    return (clipped - cav.lower) / (cav.upper - cav.lower)


def integrated_gradients(logits_at, maps, target, steps, baseline=None):
    baseline = torch.zeros_like(maps) if baseline is None else baseline
    total = torch.zeros_like(maps)
    for step in range(steps + 1):
        point = (baseline + step / steps * (maps - baseline)).requires_grad_()
        (gradient,) = torch.autograd.grad(logits_at(point)[target], point)
        total += gradient / steps / (2 if step in (0, steps) else 1)
    return total * (maps - baseline), (logits_at(maps) - logits_at(baseline)).detach()


def attribution(maps, cavs, integrated, change, target):
    """(K, *grid) for one image. For one logit, `integrated` is that of the positive class."""
    if change.numel() == 1:
        largest = max(integrated.relu().sum(), (-integrated).relu().sum())
        normalised = (integrated if target == 1 else -integrated).relu() / largest
    elif change[target] <= 0:
        normalised = torch.zeros_like(integrated)
    else:
        normalised = integrated.relu() / integrated.relu().sum() * change[target] / change.max()
    rows = []
    for one in cavs:
        mask = concept_map(maps, one)
        signs = torch.tensor([-1 if (channel * mask).sum() < 0 else 1 for channel in maps])
        weights = (one.direction * signs).relu()
        weights = weights / weights.max() if weights.any() else weights
        rows.append(mask * sum(w * part for w, part in zip(weights, normalised, strict=True)))
    return torch.stack(rows)


def concept_attribution(model, layer, cavs, image, target, steps, baseline=None):
    def logits_at(point):
        return run(model, layer, image[None], lambda _: point[None])[1].flatten()

    maps = features(model, layer, image[None])[0]
    output = 0 if logits_at(maps).numel() == 1 else target
    integrated, change = integrated_gradients(logits_at, maps, output, steps, baseline)
    return attribution(maps, cavs.at(layer), integrated, change, target)


def impute(image, removed):
    """A direct sparse solve. In 2-D the weights are 1/6 beside and 1/12 diagonal."""
    shape, flat = removed.shape, removed.flatten().numpy()
    if flat.all():
        return torch.zeros_like(image)
    cells = np.indices(shape).reshape(len(shape), -1)
    weights = scipy.sparse.csr_array((flat.size, flat.size))
    for offset in filter(any, itertools.product((-1, 0, 1), repeat=len(shape))):
        moved = cells + np.array(offset)[:, None]
        inside = ((moved >= 0) & (moved < np.array(shape)[:, None])).all(0)
        ends = np.flatnonzero(inside), np.ravel_multi_index(moved[:, inside], shape)
        values = np.full(inside.sum(), 1 / 3 / 2 ** np.count_nonzero(offset))
        weights += scipy.sparse.csr_array((values, ends), shape=weights.shape)
    pixels = image.flatten(1).T.double().numpy().copy()
    system = (scipy.sparse.diags_array(weights.sum(1)) - weights).tocsr()[flat][:, flat]
    solved = scipy.sparse.linalg.spsolve(system.tocsc(), weights[flat][:, ~flat] @ pixels[~flat])
    pixels[flat] = solved.reshape(-1, len(image))
    return torch.tensor(pixels.T).reshape(image.shape).to(image.dtype)


def road(model, image, relevance, target, probability=lambda logits: logits.softmax(-1)):
    """Without noise, and with ties removed together."""
    values, differences = relevance.double(), []
    for share in (20, 40, 60, 80):
        least = values <= np.percentile(values, share)
        most = values >= np.percentile(values, 100 - share)
        with torch.no_grad():
            found = probability(model(torch.stack([impute(image, m) for m in (least, most)])))
        differences.append(found[0, target] - found[1, target])
    return sum(differences) / 8
