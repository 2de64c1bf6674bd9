"""Real architectures with random weights, with default arguments and no per-model code."""

import pytest
import timm
import torch
import torchvision
import transformers

import captum_vtcav as vt
from tests import plain, toys
from tests.toys import close

SMALL_VIT = {"img_size": 64, "depth": 3, "embed_dim": 48, "num_heads": 2}
SMALL_BERT = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 64}
SMALL_SWIN = {"embed_dim": 24, "depths": [2, 2], "num_heads": [2, 2]}


def from_timm(name, size=64, **options):
    return lambda: timm.create_model(name, num_classes=4, **options), (size, size)


def from_torchvision(name, size=(64, 64), **options):
    return lambda: torchvision.models.get_model(name, num_classes=4, **options), size


def from_transformers(name, **options):
    config = getattr(transformers, f"{name}Config")(num_labels=4, **options)
    return lambda: getattr(transformers, f"{name}ForImageClassification")(config), (64, 64)


ARCHITECTURES = {
    "torchvision resnet18": from_torchvision("resnet18", (64, 96)),
    "torchvision googlenet": from_torchvision("googlenet", init_weights=False),
    "torchvision densenet": (
        lambda: torchvision.models.DenseNet(8, (2, 2, 2), 16, num_classes=4),
        (64, 64),
    ),
    "torchvision mobilenet_v2": from_torchvision("mobilenet_v2", width_mult=0.25),
    "torchvision shufflenet": from_torchvision("shufflenet_v2_x0_5"),
    "torchvision squeezenet": from_torchvision("squeezenet1_1"),
    "torchvision vit": (
        lambda: torchvision.models.VisionTransformer(64, 16, 3, 2, 32, 64, num_classes=4),
        (64, 64),
    ),
    "torchvision swin": (
        lambda: torchvision.models.SwinTransformer(
            [4, 4], **SMALL_SWIN, window_size=[4, 4], num_classes=4
        ),
        (64, 64),
    ),
    "timm resnet": from_timm("resnet26d"),
    "timm vgg": (
        lambda: timm.models.VGG([16, "M", 32, 32, "M", 32, "M"], 4, mlp_ratio=0.01),
        (64, 64),
    ),
    "timm inception_v3": from_timm("inception_v3", 107),
    "timm efficientnet": from_timm("efficientnet_b0"),
    "timm mobilenetv3": from_timm("mobilenetv3_small_050"),
    "timm regnet": from_timm("regnety_002"),
    "timm convnext": from_timm("convnext_atto", ls_init_value=0.5),
    "timm vit": from_timm("vit_tiny_patch16_224", **SMALL_VIT),
    "timm vit, not square": (
        from_timm("vit_tiny_patch16_224", **SMALL_VIT | {"img_size": (32, 128)})[0],
        (32, 128),
    ),
    "timm deit": from_timm("deit_tiny_distilled_patch16_224", **SMALL_VIT),
    "timm dinov2 with registers": from_timm(
        "vit_small_patch14_reg4_dinov2", 56, **SMALL_VIT | {"img_size": 56, "init_values": 0.5}
    ),
    "timm swin": from_timm(
        "swin_tiny_patch4_window7_224", img_size=64, window_size=4, **SMALL_SWIN
    ),
    "transformers resnet": from_transformers("ResNet", hidden_sizes=[16, 32], depths=[2, 2]),
    "transformers convnext": from_transformers(
        "ConvNext", num_stages=2, hidden_sizes=[16, 32], depths=[1, 2], layer_scale_init_value=0.5
    ),
    "transformers vit": from_transformers("ViT", intermediate_size=64, **SMALL_BERT),
    "transformers dinov2 with registers": from_transformers("Dinov2WithRegisters", **SMALL_BERT),
    "transformers swin": from_transformers("Swin", image_size=64, window_size=4, **SMALL_SWIN),
}


def build(name):
    make, size = ARCHITECTURES[name]
    model, shape = toys.seeded(make), (3, *size)
    generator = torch.Generator().manual_seed(0)
    for tensor in model.parameters():  # some heads and biases start at zero
        if not tensor.any():
            tensor.data.normal_(0, 0.1, generator=generator)
    for module in model.modules():  # or signals would fade away on their way up
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train().momentum = 1.0
    with torch.no_grad():
        model(torch.cat([toys.scenes(3, shape), toys.noise(3, shape)]))
    return model.eval(), shape


def as_grid(output, shape):
    """A view of one image's output as (C, h, w), found from the shape that list_layers reports."""
    _, height, width = shape
    if output.ndim == 3:
        return output[0, -height * width :].T.unflatten(1, (height, width))
    return output[0] if output.shape[1:] == shape else output[0].permute(2, 0, 1)


@pytest.mark.usefixtures("quick_bfloat16")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_defaults_work_and_equal_replacing_the_output(name):
    model, shape = build(name)
    x, cavs = toys.scenes(2, shape), toys.fit(model, None, shape, count=4)
    grids = vt.list_layers(model, x)
    assert 2 <= len(cavs.layers) <= 7
    for layer in cavs.layers[0], cavs.layers[-1]:
        output = plain.features(model, layer, x[1:])
        maps = as_grid(output, grids[layer])

        def logits_at(point, layer=layer, output=output):
            replaced = output.clone()
            as_grid(replaced, grids[layer]).copy_(point)
            return plain.run(model, layer, x[1:], lambda _: replaced)[1][0]

        target = int((logits_at(maps) - logits_at(0 * maps)).argmax())
        integrated, change = plain.integrated_gradients(logits_at, maps, target, 2)
        expected = plain.attribution(maps, cavs.at(layer), integrated, change, target)
        method = vt.ConceptAttribution(model, layer, cavs)
        found, delta = method.attribute(x, target, n_steps=2, return_convergence_delta=True)
        close(found[1], expected, 2e-4)
        close(delta[1], integrated.sum() - change[target], 0.01 * float(integrated.abs().sum()))
        concept_maps = torch.stack([plain.concept_map(maps, cav) for cav in cavs.at(layer)])
        close(vt.ConceptMap(model, layer, cavs).attribute(x)[1], concept_maps, 2e-3)
    scores = vt.VisualTCAV(model, cavs).explain(x[:1]).scores
    assert 0 <= scores.min() <= scores.max() <= 1
    close(vt.VisualTCAV(model, cavs, reduced_precision=True).explain(x[:1]).scores, scores, 5e-3)
    relevance = vt.MetaCAMEnsemble(model).attribute(x[:1], target)
    found = vt.ROADMetric(model, ties="together", noise=0).score(x[:1], relevance, target)
    expected = plain.road(lambda i: plain.logits_of(model(i)), x[0], relevance[0, 0], target)
    close(found[0], expected, 1e-3)


def test_default_layers_are_the_last_blocks():
    model = torchvision.models.resnet50()
    blocks = [f"layer3.{index}" for index in range(2, 6)] + [
        f"layer4.{index}" for index in range(3)
    ]
    assert toys.fit(model, None, (3, 64, 64), count=1).layers == blocks


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("torchvision densenet", "features.denseblock2.denselayer1"),
        ("torchvision googlenet", "inception5a.branch2"),
    ],
)
def test_layers_inside_branches(name, layer):
    model, shape = build(name)
    x, cavs = toys.scenes(2, shape), toys.fit(model, [layer], shape, count=4)
    found = vt.VisualTCAV(model, cavs).explain(x, range(4), n_steps=2).attributions[layer]
    assert found.max() > 1e-3
    for target in range(4):
        close(
            found[1, :, target],
            plain.concept_attribution(model, layer, cavs, x[1], target, 2),
            1e-4,
        )


def test_token_grids_and_the_last_block_of_a_vit():
    model, shape = build("timm vit, not square")
    x = toys.scenes(1, shape)
    assert vt.list_layers(model, x)["blocks.1"] == (48, 2, 8)
    assert toys.fit(model, None, shape, count=2).layers[-1] == "blocks.1"
    cavs = toys.fit(model, ["blocks.2"], shape, count=2)
    assert vt.ConceptMap(model, "blocks.2", cavs).attribute(x).shape == (1, 2, 2, 8)
    for method in (
        vt.ConceptAttribution(model, "blocks.2", cavs),
        vt.MetaCAMEnsemble(model, "blocks.2"),
    ):
        with pytest.raises(ValueError, match="No gradient reaches the patches"):
            method.attribute(x, 0)


def test_tokens_without_an_evident_grid_take_a_layout():
    class Strips(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = torch.nn.Linear(96, 5), torch.nn.Linear(5, 4)

        def forward(self, x):
            patches = x.unfold(2, 4, 4).unfold(3, 8, 8).permute(0, 2, 3, 1, 4, 5)
            return self.head(self.embed(patches.reshape(len(x), 8, 96)).mean(1))

    model, x = toys.seeded(Strips), toys.scenes(1)
    with pytest.raises(ValueError, match=r"\(N, 8, 5\).*Layout\(grid="):
        toys.fit(model, ["embed"])
    cavs = toys.fit(model, ["embed"], layout=vt.Layout(grid=(4, 2)))
    left, right = vt.ConceptMap(model, "embed", cavs).attribute(x)[0, 0].T
    assert left.min() > 0.5 > right.max()


def test_cavs_serve_a_vit_at_another_image_size():
    model = toys.seeded(from_timm("vit_tiny_patch16_224", **SMALL_VIT, dynamic_img_size=True)[0])
    cavs, x = toys.fit(model, ["blocks.1"], (3, 64, 64)), toys.scenes(1, (3, 32, 96))
    maps = as_grid(plain.features(model, "blocks.1", x), (48, 2, 6))
    found = vt.ConceptMap(model, "blocks.1", cavs).attribute(x)
    close(found[0, 0], plain.concept_map(maps, cavs["blocks.1", "bright"]), 1e-4)
