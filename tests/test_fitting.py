import pytest
import torch
from captum.concept import Concept
from sklearn.metrics import roc_auc_score
from torch.utils.data import DataLoader, TensorDataset

from captum_vtcav import ConceptMap, ConceptWarning, fit_cavs
from captum_vtcav.concepts import activations
from captum_vtcav.concepts.separation import separation
from tests import plain, toys
from tests.toys import close


def same(first, second):
    close(first.direction, second.direction)
    close([first.lower, first.upper], [second.lower, second.upper], 1e-4)


@pytest.mark.parametrize("statistic", ["chmean", "max", "mean"])
@pytest.mark.parametrize("layer", ["first", "second.bn1"])
def test_cavs_follow_the_equations(model, statistic, layer):
    cav = toys.fit(model, [layer], normalisation=statistic)[layer, "striped"]
    direction, lower, upper = plain.cav(model, layer, toys.striped(12), toys.noise(14), statistic)
    close(cav.direction, direction)
    close([cav.lower, cav.upper], [lower, upper], 1e-4)


def test_minmax_scales_each_map_by_its_own_range(model, x):
    cavs = toys.fit(model, normalisation="minmax")
    raw = plain.raw_map(plain.features(model, "first", x)[1], cavs["first", "bright"].direction)
    found = ConceptMap(model, "first", cavs).attribute(x)[1, 0]
    close(found, (raw - raw.min()) / (raw.max() - raw.min()))


@pytest.mark.parametrize(
    "wrap",
    [
        list,
        iter,
        lambda images: images.numpy(),
        lambda images: list(images.split(5)),
        lambda images: iter(images.split(5)),
        lambda images: TensorDataset(images, torch.zeros(len(images))),
        lambda images: DataLoader(TensorDataset(images, images[:, 0, 0, 0]), 5, shuffle=True),
        lambda images: DataLoader([{"label": 1, "photo": image} for image in images], 5),
        lambda images: Concept(0, "c", DataLoader(images, 4)),
    ],
)
def test_every_kind_of_source_gives_the_same_cav(model, cavs, wrap):
    state = torch.get_rng_state()
    found = fit_cavs(model, "first", {"striped": wrap(toys.striped(12))}, wrap(toys.noise(14)))
    same(found["first", "striped"], cavs["first", "striped"])
    assert found["first", "striped"].p_value == cavs["first", "striped"].p_value
    assert torch.equal(state, torch.get_rng_state())


def test_captum_concepts_keep_their_order_and_own_negatives(model):
    listed = [Concept(0, "z", DataLoader(toys.striped(12), 4)), Concept(1, "a", [toys.bright(12)])]
    found = fit_cavs(
        model, [model.second, "first"], listed, {"a": toys.noise(14), "z": toys.noise(10, seed=9)}
    )
    assert (found.layers, found.concepts) == (["second", "first"], ["z", "a"])
    close(
        found["first", "z"].direction,
        plain.cav(model, "first", toys.striped(12), toys.noise(10, seed=9))[0],
    )
    close(
        found["first", "a"].direction, plain.cav(model, "first", toys.bright(12), toys.noise(14))[0]
    )


def test_crops_may_be_smaller_than_the_negatives(model):
    crops = [*toys.bright(6, (3, 8, 8)), *toys.bright(6, (3, 2, 2))]
    pooled = torch.stack([plain.features(model, "first", c[None])[0].mean((1, 2)) for c in crops])
    expected = pooled.mean(0) - plain.features(model, "first", toys.noise(14)).mean((0, 2, 3))
    close(fit_cavs(model, "first", {"c": crops}, toys.noise(14))["first", "c"].direction, expected)


@pytest.mark.parametrize(("memory", "disk", "reads"), [(2**30, 0, 1), (0, 2**30, 1), (0, 9000, 2)])
def test_images_are_read_again_only_beyond_the_budget(
    model, cavs, monkeypatch, memory, disk, reads
):
    monkeypatch.setattr(activations, "MEMORY_BYTES", memory)
    monkeypatch.setattr(activations, "DISK_BYTES", disk)

    class Counted:
        reads = 0

        def __iter__(self):
            self.reads += 1
            return iter(toys.noise(14))

    negatives, one_shot = Counted(), iter(toys.striped(12))
    found = fit_cavs(model, ["first", "second"], {"striped": one_shot}, negatives)
    same(found["second", "striped"], cavs["second", "striped"])
    assert negatives.reads == reads


def test_few_and_shared_examples_warn(model):
    with pytest.warns(ConceptWarning, match="only 5 example"):
        fit_cavs(model, "first", {"c": toys.bright(5)}, toys.noise(14))
    with pytest.warns(ConceptWarning, match="need 5 distinct"):
        cav = fit_cavs(model, "first", {"c": toys.bright(3)}, toys.noise(14))["first", "c"]
    assert (cav.auc, cav.p_value, cav.weakness) == (None, None, "too few images to test")
    with pytest.warns(ConceptWarning, match="1 image.* also among its negatives"):
        fit_cavs(model, "first", {"c": [*toys.bright(12), toys.noise(14)[3]]}, toys.noise(14))


def test_a_concept_that_is_not_separated_has_a_zero_map(x):
    model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Flatten())
    with pytest.warns(ConceptWarning, match="not separated"):
        cavs = fit_cavs(model, "0", {"dark": toys.noise(12)}, toys.bright(12))
    assert cavs["0", "dark"].upper == 0
    assert not ConceptMap(model, "0", cavs).attribute(x).any()


def test_random_images_are_not_significant(model):
    with pytest.warns(ConceptWarning, match="not s"):
        cavs = fit_cavs(model, "first", {"c": toys.noise(20, seed=5)}, toys.noise(30))
    assert cavs["first", "c"].p_value > 0.05
    assert "not s" in cavs._repr_html_()


def test_real_concepts_are_significant_and_duplicates_are_flagged(model):
    concepts = {"a": toys.bright(12), "b": toys.bright(12, seed=7)}
    cavs = fit_cavs(model, "first", concepts, toys.noise(14))
    assert (cavs["first", "a"].auc, cavs["first", "a"].p_value) == (1, 0.001)
    assert cavs.flags("first") == {"a": "near-duplicate of b", "b": "near-duplicate of a"}


def test_auc_is_that_of_held_out_folds():
    pooled, labels = toys.noise(50, (6,)), torch.arange(50) < 20
    pooled[labels] += 0.2
    folds = []
    for held in (torch.arange(50) % 5 == fold for fold in range(5)):
        direction = pooled[labels & ~held].mean(0) - pooled[~labels & ~held].mean(0)
        folds.append(roc_auc_score(labels[held], pooled[held] @ direction))
    assert separation(pooled[:20], pooled[20:])[0] == pytest.approx(sum(folds) / 5)


def test_p_values_of_random_concepts_are_uniform():
    draws = toys.noise(300, (40, 6))
    values = torch.tensor([separation(draw[:15], draw[15:])[1] for draw in draws])
    assert (values <= 0.05).float().mean() <= 0.07
    assert 0.45 < values.mean() < 0.55


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"concepts": {}}, "at least one concept"),
        ({"concepts": {"c": []}}, "no images in concept 'c'"),
        ({"concepts": {"c": iter([])}}, "no images in concept 'c'"),
        ({"concepts": {"c": toys.bright(3).byte()}}, "float tensor"),
        ({"concepts": {"c": [*toys.bright(2), toys.bright(1)[0] / 0]}}, "Row 2 of concept 'c'"),
        ({"negatives": None}, "Give `negatives`"),
        ({"negatives": {"other": toys.noise(3)}}, "negatives has sources for"),
        ({"layers": []}, "at least one layer"),
        ({"layers": ["first", "first"]}, "given twice"),
        ({"normalisation": "median"}, "Unknown normalisation"),
    ],
)
def test_bad_arguments_are_named(model, arguments, message):
    defaults = {
        "layers": ["first"],
        "concepts": {"c": toys.bright(12)},
        "negatives": toys.noise(12),
    }
    with pytest.raises((ValueError, TypeError), match=message):
        fit_cavs(model, **defaults | arguments)
