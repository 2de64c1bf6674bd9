"""Every kind of model and calling context, through every public class."""

import copy
import functools
import gc
import threading
import types
from contextlib import nullcontext

import pytest
import torch
from captum.attr import Saliency
from torch import nn

import captum_vtcav as vt
from tests import plain, toys
from tests.toys import close


def everything(model, x, layer="first", extra=None, target=1, **options):
    """One flat tensor per public class."""
    shared = extra if extra is None else extra[:1]
    cavs = toys.fit(model, [layer], x.shape[1:], additional_forward_args=shared)
    cam = vt.ClassActivationMap(model, layer, "fullgrad")
    methods = [
        vt.ConceptMap(model, layer, cavs),
        vt.ConceptAttribution(model, layer, cavs),
        cam,
        vt.ClassActivationMap(model, layer, "scorecam"),
        vt.MetaCAMEnsemble(model, layer, fusion="mean"),
        vt.ROADMetric(model, cam),
    ]
    results = [method.attribute(x, target, extra, **options) for method in methods]
    return [*results, vt.VisualTCAV(model, cavs).explain(x, [target], extra, **options).scores]


def agree(found, expected, atol=3e-4):
    for first, second in zip(found, expected, strict=True):
        close(first, second, atol)


@pytest.fixture(scope="module")
def expected():
    return everything(toys.net(), toys.scenes(3))


class Wrapped(toys.Net):
    def __init__(self, wrap):
        super().__init__()
        self.wrap = wrap
        self.load_state_dict(toys.net().state_dict())

    def forward(self, x):
        return self.wrap(super().forward(x))


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return torch.from_numpy(2 * tensor.numpy(force=True))

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def through_a_view(logits):
    doubled = 2 * logits
    doubled[:, :2].div_(2)
    doubled[:, 2:] /= 2
    return doubled


@pytest.mark.parametrize(
    "wrap",
    [
        lambda z: types.SimpleNamespace(logits=z),
        lambda z: {"loss": None, "logits": z},
        lambda z: (z, z.sum()),
        lambda z: z.softmax(1),
        lambda z: nn.functional.log_softmax(z, 1),
        lambda z: z if z.sum() < 1e9 else -z,
        lambda z: Doubling.apply(z) / 2,
        through_a_view,
        lambda z: torch.zeros(z.shape).add_(z).view(z.size(0), -1),
    ],
)
def test_outputs_and_code_that_cannot_be_replayed(wrap, x, expected):
    found = everything(Wrapped(wrap), x)
    agree(found, expected, 1e-3)


def test_captums_explainers_get_bare_logits(model, x):
    wrapped = Wrapped(lambda z: {"logits": z})
    found = vt.ROADMetric(wrapped, Saliency(wrapped)).attribute(x, 1)
    close(found, vt.ROADMetric(model, Saliency(model)).attribute(x, 1))


def test_a_branch_on_values_is_followed_for_each_image(x):
    model = Wrapped(lambda z: z if z[0, 0] > threshold else z.flip(1)).eval()
    threshold = toys.net()(x)[:, 0].mean().item()
    cavs = toys.fit(model)
    found = vt.VisualTCAV(model, cavs).explain(x, range(4)).probabilities
    close(found, torch.cat([model(image[None]) for image in x]).softmax(1))


def test_probabilities_are_never_taken_for_logits(x):
    for wrap in (
        lambda z: z.exp() / z.exp().sum(1, keepdim=True),
        lambda z: z.softmax(1) if z.sum() < 1e9 else z,
    ):
        with pytest.raises(ValueError, match="returns logits"):
            vt.ClassActivationMap(Wrapped(wrap), "first").attribute(x, 0)


class Holder:
    def __init__(self, model):
        self.model = model

    def __call__(self, images):
        return self.model(images)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: lambda images: model(images),
        lambda model: model.forward,
        lambda model: functools.partial(lambda m, images: m(images), model),
        Holder,
        nn.DataParallel,
        lambda model: torch.compile(model, backend="eager"),
    ],
)
def test_callables_and_wrappers_in_train_mode(wrap, model, x, expected):
    agree(everything(wrap(model.train()), x, model.first), expected)
    assert model.first.bn1.training


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_can_be_scored_but_has_no_layers(model, x):
    scripted, maps = torch.jit.trace(model, x), toys.noise(3, (16, 16))
    close(vt.ROADMetric(scripted).score(x, maps, 1), vt.ROADMetric(model).score(x, maps, 1))
    with pytest.raises(ValueError, match="TorchScript"):
        vt.ClassActivationMap(scripted, "first").attribute(x, 1)


def test_a_missing_batch_axis_is_pointed_out(model, x):
    with pytest.raises(RuntimeError, match="have a batch axis"):
        vt.ClassActivationMap(model, "first").attribute(x[0], 1)


def test_wrapper_prefixes_may_be_in_layer_names(model, cavs, x, expected):
    close(vt.ConceptMap(nn.DataParallel(model), "module.first", cavs).attribute(x), expected[0])


@pytest.mark.parametrize("size", [None, 2])
def test_further_inputs(x, size):
    class WithMeta(toys.Net):
        def forward(self, image, meta):
            return self.head(
                self.second(self.first(self.stem(image)) * meta[..., None, None]).mean((2, 3))
            )

    model, meta = toys.seeded(WithMeta), 1 + toys.noise(3, (8,)).abs()
    found = everything(model, x, extra=meta, internal_batch_size=size)
    for row in range(3):
        alone = everything(lambda images, m=meta[row, None]: model(images, m), x[row, None])
        agree([part[row, None] for part in found], alone)
    method = vt.ConceptAttribution(
        model, "first", toys.fit(model, additional_forward_args=meta[:1])
    )
    close(method.attribute((x, meta), 1)[0], found[1])


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), nullcontext]
)
def test_calling_contexts_and_frozen_weights(context, expected):
    with context():
        agree(everything(toys.net().requires_grad_(False), toys.scenes(3)), expected)


@pytest.mark.parametrize(
    ("dtype", "atol"), [(torch.float64, 3e-4), (torch.float16, 0.004), (torch.bfloat16, 0.03)]
)
def test_other_precisions(model, x, expected, dtype, atol):
    found = everything(model.to(dtype), x)
    assert all(part.dtype in (torch.float32, torch.float64) for part in found)
    # A rounding error can switch a ReLU, which changes a few positions by much.
    assert all((a - b).abs().mean() < atol for a, b in zip(found, expected, strict=True))


@pytest.mark.parametrize("shape", [(12, 100), (3, 4, 8, 8), (1, 12, 20), (4, 16, 16)])
def test_signals_volumes_and_other_channels(shape):
    model, x = toys.net(channels=shape[0], rank=len(shape) - 1), toys.scenes(2, shape)
    cavs, target = toys.fit(model, None, shape), int(model(x)[0].argmax())
    result = vt.VisualTCAV(model, cavs).explain(x, [target], n_steps=3)
    close(
        result.attributions["first"][1, :, 0],
        plain.concept_attribution(model, "first", cavs, x[1], target, 3),
    )
    explained = vt.MetaCAMEnsemble(model, top_k=[30, 100], noise=0).explain(x, target)
    close(explained.score_together[1], plain.road(model, x[1], explained.maps[1, 0], target), 1e-3)
    for figure in result.plot(), explained.plot():
        assert figure._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ("first.relu", r"called 2 times.*nearby: .*first\.bn2"),
        ("unused", "never called.*nearby: .*second"),
        ("frist", "no layer named 'frist'.*first"),
        ("head", r"\(N, 4\), with no grid.*nearby"),
        (nn.Conv2d(1, 1, 1), "not part of this model.*list_layers"),
    ],
)
def test_unusable_layers_are_explained(model, x, layer, message):
    with pytest.raises(ValueError, match=message):
        toys.fit(model, [layer])
    with pytest.raises(ValueError, match=message):
        vt.ClassActivationMap(model, layer).attribute(x, 0)


def test_list_layers(model, x):
    layers = vt.list_layers(model, x)
    assert layers["first.bn1"] == layers["second"] == (8, 8, 8)
    assert not {"first.relu", "unused", "head", ""} & set(layers)
    assert toys.fit(model, None).layers == ["stem", "first", "second"]


def test_an_identity_layer_is_replaced_only_in_its_own_branch(x):
    class Branched(toys.Net):
        def forward(self, x):
            x = self.stem(x)
            return self.head((self.first(self.drop(x)) + x).mean((2, 3)))

    model = toys.seeded(Branched)
    cavs = toys.fit(model, ["drop"])
    found = vt.VisualTCAV(model, cavs).explain(x, range(4), n_steps=3).attributions["drop"]
    for target in range(4):
        close(
            found[1, :, target],
            plain.concept_attribution(model, "drop", cavs, x[1], target, 3),
            1e-6,
        )


def test_an_ambiguous_layout_asks_for_the_argument_that_settles_it(x):
    class Scrambled(nn.Module):
        def forward(self, x):
            return torch.einsum("nchw->nhwc", x)[:, :, :, :4]

    def build():
        return nn.Sequential(nn.Conv2d(3, 8, 4, 4), Scrambled(), nn.Flatten(), nn.Linear(64, 4))

    model = toys.seeded(build)
    with pytest.raises(ValueError, match=r"\(N, 4, 4, 4\).*Layout\(channels_last"):
        toys.fit(model, ["1"])
    cavs = toys.fit(model, ["1"], layout=vt.Layout(channels_last=True))
    close(cavs["1", "bright"].direction, toys.fit(model, ["0"])["0", "bright"].direction[:4])
    assert vt.ConceptMap(model, "1", cavs).attribute(x).shape == (3, 2, 4, 4)


def state_of(model):
    modules = [
        (m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()
    ]
    tensors = [
        *model.state_dict().values(),
        *(p.grad for p in model.parameters() if p.grad is not None),
    ]
    return modules, [t.tolist() for t in tensors], torch.get_rng_state().tolist()


def test_the_model_is_left_as_found(model, x):
    model.train()(x).sum().backward()
    expected = everything(copy.deepcopy(model).eval(), x)
    before = state_of(model)
    agree(everything(model, x), expected)
    vt.ROADMetric(model, Saliency(model)).attribute(x, 1)
    assert state_of(model) == before

    def interrupt(*args):
        raise KeyboardInterrupt

    with model.second.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        everything(model, x)
    assert state_of(model) == before


def test_another_thread_may_use_the_model(model, x, expected):
    logits, stop, outputs = model(x), threading.Event(), []

    def predict():
        while not stop.wait(0.001):
            outputs.append(model(x))

    thread = threading.Thread(target=predict)
    thread.start()
    try:
        agree(everything(model, x), expected)
    finally:
        stop.set()
        thread.join()
    assert outputs
    assert all(torch.equal(output, logits) and output.requires_grad for output in outputs)


def test_explainers_leave_no_tensors_behind(model, cavs, x):
    def count_after(repeats):
        for _ in range(repeats):
            vt.ConceptAttribution(model, "second", cavs).attribute(x, 0)
        gc.collect()
        return sum(type(item) is torch.Tensor for item in gc.get_objects())

    assert count_after(1) == count_after(100)


def test_bad_images_name_their_row(model, cavs, x):
    x[2, 0, 0, 0] = torch.nan
    for method in vt.ConceptMap(model, "first", cavs), vt.MetaCAMEnsemble(model, "first"):
        with pytest.raises(ValueError, match="row 2 contains NaN"):
            method.attribute(x, 0)


@pytest.mark.parametrize("seed", range(3))
class TestProperties:
    def test_rows_do_not_depend_on_batch_or_chunk_size(self, seed):
        model, x = toys.net(seed), toys.scenes(4, seed=seed)
        whole = everything(model, x)
        agree(everything(model, x[3:]), [part[3:] for part in whole])
        agree(everything(model, x, internal_batch_size=seed + 1), whole)

    def test_in_place_and_out_of_place_twins_agree(self, seed):
        x = toys.scenes(2, seed=seed)
        first, second = (toys.net(seed, inplace=inplace) for inplace in (True, False))
        agree(everything(first, x, "first.bn1"), everything(second, x, "first.bn1"))

    def test_permuting_channels_changes_nothing(self, seed):
        model, permuted, x = toys.net(seed), toys.net(seed), toys.scenes(2, seed=seed)
        order = torch.randperm(8, generator=torch.Generator().manual_seed(seed))
        for tensor in permuted.state_dict().values():
            for axis in (axis for axis, size in enumerate(tensor.shape) if size == 8):
                tensor.copy_(tensor.index_select(axis, order))
        agree(everything(permuted, x), everything(model, x))
        for name in "eigencam", "eigengradcam":
            close(
                *(
                    vt.ClassActivationMap(m, "first", name).attribute(x, 1)
                    for m in (model, permuted)
                ),
                1e-4,
            )
