import os
import random

import pytest
import safetensors.torch
import torch

from captum_vtcav import CAVSet, ConceptAttribution, ConceptMap
from captum_vtcav.concepts import storage
from tests import toys
from tests.toys import close


@pytest.fixture
def file(cavs, tmp_path):
    cavs.save(tmp_path / "cavs.safetensors")
    return tmp_path / "cavs.safetensors"


@pytest.mark.parametrize("seed", range(3))
def test_save_and_load_change_nothing(seed, x, tmp_path):
    model = toys.net(seed)
    cavs = toys.fit(model, normalisation=["chmean", "max", "minmax"][seed])
    cavs = cavs.rename({"bright": "a/b é\n\"'"})
    cavs.save(tmp_path / "cavs")
    loaded = CAVSet.load(tmp_path / "cavs")
    assert loaded.to_frame().equals(cavs.to_frame())
    assert torch.equal(loaded.examples["striped"], cavs.examples["striped"])
    first, second = (
        ConceptAttribution(model, "first", c).attribute(x, 1, layer_baselines="random")
        for c in (cavs, loaded)
    )
    assert torch.equal(first, second)


def test_damage_is_an_error_or_harmless(cavs, file):
    whole, rng, refused = file.read_bytes(), random.Random(0), 0
    header = 8 + int.from_bytes(whole[:8], "little")
    for trial in range(300):
        data, place = bytearray(whole), rng.randrange(header if trial % 2 else len(whole))
        data[place] ^= 1 << rng.randrange(8)
        file.write_bytes(data[:place] if trial % 5 == 0 else data)
        try:
            loaded = CAVSet.load(file)
        except ValueError as error:
            refused += file.name in str(error)
        else:
            assert loaded.to_frame().equals(cavs.to_frame())
    assert refused > 290


def test_foreign_newer_missing_and_oversized_files(cavs, file, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "VERSION", 2)
        cavs.save(file)
    with pytest.raises(ValueError, match=r"version 2.*newer"):
        CAVSet.load(file)
    safetensors.torch.save_file({"weight": torch.zeros(1)}, file)
    with pytest.raises(ValueError, match="not a CAV file"):
        CAVSet.load(file)
    torch.save({"weight": torch.zeros(1)}, file)
    with pytest.raises(ValueError, match="not a CAV file"):
        CAVSet.load(file)
    os.truncate(file, storage.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="limit"):
        CAVSet.load(file)
    with pytest.raises(FileNotFoundError, match="gone"):
        CAVSet.load(file.with_name("gone"))


def test_an_interrupted_save_keeps_the_earlier_file(cavs, file, monkeypatch):
    before = file.read_bytes()

    def interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        cavs.select(["first"]).save(file)
    assert file.read_bytes() == before
    assert list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize("name", ["stem.0.weight", "first.bn1.running_mean", "first.bn2.bias"])
def test_other_weights_up_to_the_layer_are_refused(model, cavs, x, name):
    method = ConceptMap(model, "first", cavs)
    method.attribute(x)
    model.state_dict()[name].view(-1)[1] += 0.01
    with pytest.raises(ValueError, match="other weights up to layer 'first'"):
        method.attribute(x)


def test_later_weights_and_other_dtypes_are_accepted(model, cavs, x):
    expected = ConceptMap(model, "first", cavs).attribute(x)
    model.head, model.second = torch.nn.Linear(8, 2), toys.Block(8)
    for dtype in torch.float64, torch.float16, torch.bfloat16, torch.float32:
        close(ConceptMap(model.to(dtype), "first", cavs).attribute(x), expected, 0.1)


def test_merge_select_and_rename(model, cavs):
    merged = cavs.select(concepts=["striped"]).merge(cavs.rename({"striped": "bars"}))
    assert merged.concepts == ["striped", "bright", "bars"]
    assert merged["second", "bars"] is cavs["second", "striped"]
    for other, message in [
        (cavs, "used twice"),
        (cavs.select(["first"]), "same layers"),
        (toys.fit(toys.net(1)), "other weights"),
    ]:
        with pytest.raises(ValueError, match=message):
            cavs.merge(other)
