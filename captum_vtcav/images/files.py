"""Find image files and decode them to the picture that a viewer shows."""

from __future__ import annotations

import io
import os
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import IO, TypeVar

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

T = TypeVar("T")

MAX_PIXELS = 150_000_000

_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM", "JPEG2000")
# Photos that cannot be decoded are listed too, so that they raise instead of going missing.
_SUFFIXES = frozenset(
    """.jpg .jpeg .jpe .jfif .png .webp .tif .tiff .bmp .gif .avif .ppm .pgm .pbm .jp2
    .heic .heif .jxl .dcm""".split()  # noqa: SIM905
)


def list_images(path: Path) -> list[Path]:
    """The images under a folder, in the same order on every system; or a single file."""
    if not path.exists():
        raise FileNotFoundError(f"No such image folder or file: {path}")
    if not path.is_dir():
        return [path]
    found: list[Path] = []
    for folder, subfolders, names in os.walk(path, onerror=_reraise, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__MACOSX"))]
        files = (Path(folder, name) for name in names if not name.startswith("."))
        found += filter(_is_image, files)
    if not found:
        raise ValueError(f"The folder {path} contains no images.")
    return sorted(found, key=lambda file: [(portable(part), part) for part in file.parts])


def portable(name: str) -> str:
    """A file name without what differs between file systems."""
    return unicodedata.normalize("NFC", name).casefold()


def read_image(file: Path | IO[bytes], name: str, channels: int = 3) -> Image.Image:
    return read_with(lambda image: as_displayed(image, channels), file, name)


def read_with(convert: Callable[[Image.Image], T], file: Path | IO[bytes], name: str) -> T:
    too_large = ValueError(f"The image {name} has more than the limit of {MAX_PIXELS:,} pixels.")
    try:
        with Image.open(file, formats=_readable_formats()) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            image.load()
            return convert(image)
    except Image.DecompressionBombError:
        raise too_large from None
    except FileNotFoundError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError, ImageCms.PyCMSError) as error:
        if error is too_large:
            raise
        unknown = isinstance(error, UnidentifiedImageError)
        cause = f"it is not one of {', '.join(_FORMATS)}" if unknown else error
        raise ValueError(f"Cannot read the image {name}: {cause}.") from error


def as_displayed(image: Image.Image, channels: int = 3) -> Image.Image:
    """Upright 8-bit sRGB on white. Grey stays grey for 1 channel, and alpha stays for 4."""
    profile = image.info.get("icc_profile")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image)
    grey = image.mode in ("1", "L", "LA")
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if alpha is not None:
        image = image.convert("RGBA")
    image = _srgb(image, profile) if profile and not grey else image.convert("RGB")
    if alpha is not None and channels == 4:
        image.putalpha(alpha)
    elif alpha is not None:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    return image.convert("L") if grey and channels == 1 else image


def _eight_bit(image: Image.Image) -> Image.Image:
    pixels = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not ((pixels >= 0) & (pixels <= white)).all():
        raise ValueError(f"its values lie outside 0 to {white}; pass it as a tensor")
    return Image.fromarray(np.rint(pixels * np.float32(255 / white)).astype(np.uint8))


def _srgb(image: Image.Image, profile: bytes) -> Image.Image:
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    mode = "CMYK" if image.mode == "CMYK" else "RGB"
    described = source.profile.profile_description or ""
    if "srgb" in described.lower() or source.profile.xcolor_space.strip() != mode:
        return image.convert("RGB")
    target = ImageCms.createProfile("sRGB")
    converted = ImageCms.profileToProfile(image.convert(mode), source, target, outputMode="RGB")
    return converted or image


def _readable_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _is_image(file: Path) -> bool:
    if file.suffix.lower() in _SUFFIXES:
        return True
    try:  # downloads often lose their suffix
        with Image.open(file, formats=[name for name in _readable_formats() if name != "PPM"]):
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False


def _reraise(error: OSError) -> None:
    raise error


class FileIndex:
    """Finds a folder's images by name, whatever the letter case, slashes or suffix."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, list[Path]] = {}
        for file in list_images(folder):
            relative = portable(file.relative_to(folder).as_posix())
            for key in {
                *_spellings(relative),
                *("/" + name for name in _spellings(relative.rpartition("/")[2])),
            }:
                self._files.setdefault(key, []).append(file)

    def matches(self, name: str) -> list[Path]:
        """By the whole path under the folder if possible, and else by the file's name alone."""
        wanted = portable(name.strip().replace("\\", "/").removeprefix("./"))
        keys = *_spellings(wanted), *("/" + base for base in _spellings(wanted.rpartition("/")[2]))
        found = next((self._files[key] for key in keys if key in self._files), [])
        return [file for file in found if file.name == Path(name).name] or found

    def find(self, name: str, kind: str = "image") -> Path:
        found = self.matches(name)
        if not found:
            raise FileNotFoundError(f"There is no {kind} for {name!r} in {self._folder}.")
        if len(found) > 1:
            raise ValueError(f"The {kind} for {name!r} could be {found[0]} or {found[1]}.")
        return found[0]


def _spellings(name: str) -> tuple[str, str]:
    stem, suffix = os.path.splitext(name)
    return name, stem if suffix in _SUFFIXES else name
