import io
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms
from torchvision.transforms import ToTensor

from captum_vtcav import VisualTCAV, fit_cavs
from captum_vtcav.images.files import read_image
from captum_vtcav.images.sources import Images, Reader
from tests import toys
from tests.toys import close

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 3, 3), np.uint8).repeat(16, 0).repeat(16, 1)
PICTURE = Image.fromarray(PIXELS)


def reread(image, kind, channels=3, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return np.asarray(read_image(file, "test", channels)).astype(int)


def load(source, **options):
    return torch.cat([b.images for b in Images(source, Reader(ToTensor(), **options)).batches()])


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        ("RGB", "BMP", {}),
        ("RGB", "TIFF", {}),
        ("RGB", "WEBP", {"lossless": True}),
        ("RGBA", "PNG", {}),
        ("CMYK", "JPEG", {"quality": 100}),
        ("CMYK", "TIFF", {}),
        ("P", "PNG", {}),
        ("P", "GIF", {}),
    ],
)
def test_formats_and_modes(mode, kind, options):
    image = PICTURE.quantize() if mode == "P" else PICTURE.convert(mode)
    assert np.abs(reread(image, kind, **options) - PIXELS).max() <= 2


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation(kind, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = Image.fromarray(np.rot90(PIXELS, turns))
    assert np.abs(reread(stored, kind, exif=exif) - PIXELS).mean() < 12


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_sixteen_bit_grey_is_scaled(kind):
    deep = Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257)
    assert np.array_equal(reread(deep, kind), PIXELS[..., [0, 0, 0]])
    assert np.array_equal(reread(deep, kind, channels=1), PIXELS[..., 0])


def test_transparency_shows_white_unless_the_model_takes_alpha():
    image = Image.new("RGBA", (2, 2), (0, 100, 200, 51))
    assert reread(image, "PNG")[0, 0].tolist() == [204, 224, 244]
    assert reread(image, "PNG", channels=4)[0, 0].tolist() == [0, 100, 200, 51]
    assert reread(Image.new("P", (2, 2)), "PNG", transparency=0).min() == 255


def test_colour_profiles_are_applied():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"####").replace(b"bXYZ", b"rXYZ").replace(b"####", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "BGR ".encode("utf-16-be"))
    assert np.abs(reread(PICTURE, "PNG", icc_profile=swapped) - PIXELS[..., ::-1]).max() <= 2


def test_a_messy_folder_equals_a_clean_one(tmp_path):
    pictures = [PICTURE.rotate(10 * index) for index in range(4)]
    for name, picture in zip(["a b.PNG", "B/é.png", "c", "d.JPG"], pictures, strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        picture.save(tmp_path / name, "PNG")
    for name in [".DS_Store", "._x.jpg", "Thumbs.db", "notes.txt", ".ipynb_checkpoints/a.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("not an image")
    assert torch.equal(load(tmp_path), load(pictures))
    assert torch.equal(load(str(tmp_path), threads=2), load(pictures))
    assert Images(tmp_path, Reader(None)).name(1) == "B/é.png"


def test_folders_feed_fitting_and_explaining(model, tmp_path):
    for index, image in enumerate(toys.scenes(10).sigmoid()):
        Image.fromarray((255 * image).byte().permute(1, 2, 0).numpy()).save(
            tmp_path / f"{index}.png"
        )
    cavs = fit_cavs(model, "first", {"c": tmp_path}, toys.noise(12) / 9, ToTensor())
    vtcav = VisualTCAV(model, cavs)
    result = vtcav.explain_global(tmp_path, 0, ToTensor())
    close(result.scores, vtcav.explain(load(tmp_path), [0]).scores[..., 0])
    close(
        vtcav.explain(tmp_path / "3.png", [0], transform=ToTensor()).scores[0, ..., 0],
        result.scores[3],
    )
    assert result.names[3] == "3.png"
    with pytest.raises(ValueError, match="needs a `transform`"):
        vtcav.explain_global(tmp_path, 0)


def test_unreadable_sources_name_their_path(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        load(tmp_path / "nowhere")
    with pytest.raises(ValueError, match=f"{tmp_path.name} contains no images"):
        load(tmp_path)
    file = tmp_path / "cut.jpg"
    PICTURE.save(file, quality=100)
    file.write_bytes(file.read_bytes()[:-60])
    with pytest.raises(ValueError, match=r"cut\.jpg.*truncated"):
        load(tmp_path)
    file.rename(tmp_path / "phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(ValueError, match=r"phone\.HEIC.*not one of"):
        load(tmp_path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_000, 60_000])
def test_images_past_the_limit_are_refused_from_their_header(tmp_path, side):
    PICTURE.save(tmp_path / "huge.png")
    data = bytearray((tmp_path / "huge.png").read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "huge.png").write_bytes(data)
    with pytest.raises(ValueError, match=r"huge\.png has more than the limit"):
        load(tmp_path)
