import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

import captum_vtcav as vt
from captum_vtcav.images.regions import RegionImages
from captum_vtcav.images.sources import Reader
from tests import plain, toys
from tests.toys import close

CROP = transforms.Compose(
    [
        transforms.Resize(16),
        transforms.CenterCrop(16),
        transforms.ToTensor(),
        transforms.Normalize(0.5, 0.2),
    ]
)
CLEAN = "file,Hat,Beard,age\n0.png,1,0,31\n1.png,0,1,4\n2.png,1,,50\n3.png,0,0,22\n"


def patched(count, seed):
    images, masks = toys.noise(count, seed=seed), torch.zeros(count, 16, 16, dtype=torch.bool)
    for index, (top, left) in enumerate(np.random.default_rng(seed).integers(0, 6, (count, 2)) * 2):
        masks[index, top : top + 6, left : left + 6] = True
    return torch.where(masks[:, None], toys.striped(count, seed=seed), images), masks


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "images").mkdir()
    for index in range(4):
        Image.new("RGB", (64, 32), (60 * index, 9, 9)).save(tmp_path / "images" / f"{index}.png")
    return tmp_path / "images"


def masks_of(regions, transform=CROP):
    return torch.cat(
        [batch.masks for batch in RegionImages(regions, Reader(transform), "c").batches()]
    )


def test_regions_pool_only_inside(model):
    images, masks = patched(12, 0)
    cav = vt.fit_cavs(model, "first", {"c": vt.Regions(images, masks)}, toys.noise(14))[
        "first", "c"
    ]
    cells = [
        f[:, m[::2, ::2]]
        for f, m in zip(plain.features(model, "first", images), masks, strict=True)
    ]
    direction = torch.stack(cells).mean((0, 2)) - plain.features(
        model, "first", toys.noise(14)
    ).mean((0, 2, 3))
    close(cav.direction, direction)
    raw = (direction @ torch.stack(cells)).relu()
    close(cav.upper, np.median((raw**2).sum(1) / raw.sum(1)))


def test_masks_and_boxes_follow_the_transform(folder, tmp_path):
    mask = np.zeros((32, 64), np.uint8)
    mask[:16, 10:32] = 1
    expected = torch.zeros(4, 1, 16, 16)
    expected[..., :8, :8] = 1
    (tmp_path / "masks").mkdir()
    Image.fromarray(mask).save(tmp_path / "masks" / "0.PNG")
    Image.fromarray(mask * 255).save(tmp_path / "masks" / "1.jpg")
    Image.fromarray(np.stack([0 * mask] * 3 + [mask * 255], 2)).save(tmp_path / "masks" / "2.png")
    Image.fromarray(mask > 0).save(tmp_path / "masks" / "3.tif")
    for options in (
        {"masks": tmp_path / "masks"},
        {"masks": [mask] * 4},
        {"boxes": [(10, 0, 32, 16)] * 4},
    ):
        close(masks_of(vt.Regions(folder, **options)), expected, 0.25)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"masks": np.ones((4, 16, 16))}, r"mask of 0\.png.*\(16, 16\).*\(32, 64\)"),
        ({"masks": np.zeros((4, 32, 64))}, r"0\.png of c is empty"),
        ({"masks": np.ones((3, 32, 64))}, "3 regions for the 4 images"),
        ({"masks": ["gone.png"] * 4}, r"gone\.png"),
        ({"boxes": [(0, 0, 5, 5)] * 4}, "outside what the transform keeps"),
        ({"boxes": [(9, 9, 5, 5)] * 4}, "left, top, right, bottom"),
        ({"boxes": [(0.1, 0.1, 0.9, 0.9)] * 4}, "fractions"),
    ],
)
def test_bad_regions_are_named(folder, options, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        masks_of(vt.Regions(folder, **options))


def test_regions_refuse_a_random_transform(folder):
    jitter = transforms.Compose([transforms.RandomCrop(24), transforms.ToTensor()])
    with pytest.raises(ValueError, match="random transform"):
        masks_of(vt.Regions(folder, boxes=[(20, 8, 44, 20)] * 4), jitter)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n;;;\r\n"),
        CLEAN.replace(",", "\t").replace(".png", ".PNG"),
        CLEAN.replace(",1,", ",TRUE,").replace(",0,", ",False,").replace(",0,", ",no,"),
        CLEAN.replace(",0,", ",-1,").replace(",0,", ",-1.0,").replace(".png", ""),
        "sep=,\nMy labels,,,\n\n" + CLEAN.replace(",", " , ").replace("\n", ",,\n"),
        ',file,Hat,Beard\n3,"0.png",1,0\n2,images\\1.png,0,1\n1,2.png,1,\n0,3.png,0,0\n',
    ],
)
def test_labels_however_they_were_saved(folder, tmp_path, text):
    (tmp_path / "labels.csv").write_bytes(text.encode())
    found = vt.read_labels(tmp_path / "labels.csv", folder)
    stems = [{k: [file.stem for file in files] for k, files in side.items()} for side in found]
    assert stems == [{"Hat": ["0", "2"], "Beard": ["1"]}, {"Hat": ["1", "3"], "Beard": ["0", "3"]}]


def test_celebas_own_list_feeds_fit_cavs(model, folder, tmp_path):
    (tmp_path / "list.txt").write_text(
        "4\nHat Beard \n0.jpg  1 -1\n1.jpg -1  1\n2.jpg  1  1\n3.jpg -1 -1\n"
    )
    labels = vt.read_labels(tmp_path / "list.txt", folder, ["beard"], max_images=2)
    with pytest.warns(vt.ConceptWarning):
        cavs = vt.fit_cavs(model, "first", *labels, CROP)
    x = torch.stack([CROP(Image.open(folder / f"{index}.png")) for index in range(4)])
    close(cavs["first", "Beard"].direction, plain.cav(model, "first", x[[1, 2]], x[[0, 3]])[0])


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        (CLEAN, ["Tie"], "no column 'Tie'.*Hat, Beard"),
        (CLEAN.replace("3.png", "9.png"), None, r"no image for '9\.png'"),
        (CLEAN.replace("2.png,1", "2.png,maybe"), None, r"'Hat'.*'maybe' for 2\.png"),
        (CLEAN.replace("3.png,0", "3.png,-1"), None, "both 0 and -1"),
        (CLEAN + "0.png,0,0,3\n", None, "both with and without 'Hat'"),
        (CLEAN.replace("Hat", "Hüt"), None, "CSV UTF-8"),
        ("", None, "no header"),
        (CLEAN.replace("age\n", "age\nname,flag,flag too,years\n"), None, "two header rows"),
        (CLEAN.replace(",0,", ",(1),"), None, r"'\(1\)' for"),
    ],
)
def test_bad_labels_are_named(folder, tmp_path, text, columns, message):
    (tmp_path / "labels.csv").write_text(text, "cp1252")
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        vt.read_labels(tmp_path / "labels.csv", folder, columns)


def test_ready_made_sets(model, tmp_path):
    textures, objects = tmp_path / "dtd" / "dtd", tmp_path / "caltech256" / "256_ObjectCategories"
    for path in (
        textures / "labels",
        textures / "images/dotted",
        textures / "images/striped",
        objects / "001.a",
    ):
        path.mkdir(parents=True)
    for index, split in enumerate(["train", "val", "test"]):
        names = [f"{texture}/{index}.jpg" for texture in ("dotted", "striped")]
        (textures / "labels" / f"{split}1.txt").write_text("\n".join(names))
        for file in [
            *(textures / "images" / n for n in names),
            objects / f"001.a/001_{index + 1:04}.jpg",
        ]:
            Image.effect_noise((20, 20), 50).save(file)
    assert list(vt.dtd_textures(tmp_path)) == ["dotted", "striped"]
    with pytest.warns(vt.ConceptWarning):
        cavs = vt.fit_cavs(
            model,
            "first",
            vt.dtd_textures(tmp_path, ["striped"]),
            vt.random_negatives(tmp_path, 2),
            CROP,
        )
    assert (cavs["first", "striped"].n_examples, cavs["first", "striped"].n_negatives) == (3, 2)
    with pytest.raises(ValueError, match="no texture 'stripy'"):
        vt.dtd_textures(tmp_path, ["stripy"])


@pytest.mark.parametrize("sign", [1, -1])
def test_discovery_finds_planted_colours(sign):
    model, images = toys.colour_model(), toys.noise(24, seed=4).abs() / 20
    images[:, 0, :8, :8], images[:, 1, 8:, 8:] = 1, sign
    found = vt.discover_concepts(model, "0", images, toys.noise(20).abs() / 20, n_concepts=2)
    directions = torch.stack([cav.direction for cav in found.at("0")])
    close(directions, [[1, 0, 0], [0, sign, 0]], 0.05)
    assert [cav.auc for cav in found.at("0")] == [1, 1]
    assert found.coverage > 0.9
    assert (
        found.examples["concept 1"][..., 0].float().mean()
        > found.examples["concept 2"][..., 0].float().mean()
    )


@pytest.mark.parametrize("layer", ["first", "first.bn2"])
def test_discovered_concepts_are_a_ranked_and_seeded_cavset(model, layer, tmp_path):
    images, negatives = toys.scenes(24), toys.noise(20)
    found = vt.discover_concepts(model, layer, iter(images), negatives, n_concepts=3)
    scores = vt.VisualTCAV(model, found).explain_global(images, found.target).mean[0]
    close(found.attribution, scores, 0.02)
    assert found.attribution.tolist() == sorted(found.attribution.tolist(), reverse=True)
    assert found.target == model(images).argmax(1).mode().values
    assert found.attribution[0] <= found.coverage <= 1
    assert (
        vt.discover_concepts(model, layer, images, negatives, 3).to_frame().equals(found.to_frame())
    )
    found.rename({"concept 1": "left"}).save(tmp_path / "found")
    assert torch.equal(
        vt.CAVSet.load(tmp_path / "found").examples["left"], found.examples["concept 1"]
    )
    assert len(found.plot().axes) == 3


def test_concepts_discovered_in_noise_are_not_significant(model):
    values = [
        cav.p_value
        for seed in range(10)
        for cav in vt.discover_concepts(
            model, "first", toys.noise(20, seed=seed + 1), toys.noise(20, seed=seed + 50), 2
        ).at("first")
    ]
    assert np.mean(np.array(values) <= 0.05) <= 0.15
    assert np.mean(values) > 0.3
    with pytest.raises(ValueError, match="at least 4 distinct"):
        vt.discover_concepts(model, "first", toys.noise(1).expand(9, -1, -1, -1), toys.noise(9))
