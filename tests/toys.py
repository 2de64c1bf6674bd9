"""Small seeded models and images."""

import warnings

import torch
from ipywidgets import HTML
from torch import nn

from captum_vtcav import ConceptWarning, fit_cavs


class Block(nn.Module):
    def __init__(self, width, inplace=True, conv=nn.Conv2d, norm=nn.BatchNorm2d):
        super().__init__()
        self.conv1, self.bn1 = conv(width, width, 3, padding=1, bias=False), norm(width)
        self.conv2, self.bn2 = conv(width, width, 3, padding=1), norm(width)
        self.relu = nn.ReLU(inplace)
        self.inplace = inplace

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        if self.inplace:
            out += x
        else:
            out = out + x
        return self.relu(out)


class Net(nn.Module):
    def __init__(self, classes=4, inplace=True, channels=3, rank=2, width=8):
        super().__init__()
        conv = [nn.Conv1d, nn.Conv2d, nn.Conv3d][rank - 1]
        norm = [nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d][rank - 1]
        self.stem = nn.Sequential(conv(channels, width, 3, 2, 1), norm(width), nn.ReLU(inplace))
        self.first = Block(width, inplace, conv, norm)
        self.second = Block(width, inplace, conv, norm)
        self.drop = nn.Dropout(0.5)
        self.head = nn.Linear(width, classes)
        self.unused = conv(width, width, 1)

    def forward(self, x):
        return self.head(self.drop(self.second(self.first(self.stem(x))).flatten(2).mean(2)))


def seeded(build, seed=0):
    """A model in eval mode whose batch norms are not the identity."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = build()
        for module in model.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.affine:
                nn.init.uniform_(module.weight, 0.7, 1.5)
                nn.init.normal_(module.bias, 0, 0.1)
                nn.init.normal_(module.running_mean, 0, 0.1)
                nn.init.uniform_(module.running_var, 0.5, 1.2)
    return model.eval()


def net(seed=0, **options):
    model = seeded(lambda: Net(**options), seed)
    with torch.no_grad():
        model.head.weight.mul_(6)
    return model


def colour_model():
    """Features are the colours themselves; class 0 counts red, and class 1 half of green."""
    model = nn.Sequential(
        nn.Conv2d(3, 3, 1, bias=False),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(3, 2, bias=False),
    )
    model[0].weight.data = torch.eye(3).view(3, 3, 1, 1)
    model[3].weight.data = torch.tensor([[1.0, 0, 0], [0, 0.5, 0]])
    return model


def noise(count, shape=(3, 16, 16), seed=0):
    return 0.5 * torch.randn(count, *shape, generator=torch.Generator().manual_seed(seed))


def bright(count, shape=(3, 16, 16), seed=1):
    return noise(count, shape, seed) + 2.5


def striped(count, shape=(3, 16, 16), seed=2):
    return noise(count, shape, seed) + 4 * (torch.arange(shape[-1]) // 2 % 2 - 0.5)


def scenes(count, shape=(3, 16, 16), seed=3):
    """Bright on the left, striped on the right."""
    left = torch.arange(shape[-1]) < shape[-1] // 2
    return torch.where(left, bright(count, shape, seed), striped(count, shape, seed + 1))


def fit(model, layers=("first", "second"), shape=(3, 16, 16), count=12, **options):
    concepts = {"bright": bright(count, shape), "striped": striped(count, shape)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConceptWarning)
        return fit_cavs(model, layers, concepts, noise(count + 2, shape), **options)


def close(found, expected, atol=1e-5):
    expected = torch.as_tensor(expected).detach().double()
    torch.testing.assert_close(
        torch.as_tensor(found).detach().double(), expected, atol=atol, rtol=0
    )


def text_of(widget):
    own = widget.value if isinstance(widget, HTML) else ""
    return own + "".join(map(text_of, getattr(widget, "children", ())))
