"""A model on another device gives the CPU's results, and does not wait for it more than it must."""

import pytest
import torch
import torch.multiprocessing

import captum_vtcav as vt
from tests import toys
from tests.everywhere import results


def agree_with_cpu(device, folder, atol):
    found = []
    for index, devices in enumerate([("cpu", "cpu"), (device, "cpu"), (device, device)]):
        (folder / str(index)).mkdir()
        found.append(results(*devices, folder / str(index)))
    for expected, *others in zip(*found, strict=True):
        for other in others:
            torch.testing.assert_close(other, expected, atol=atol, rtol=0, equal_nan=True)


def waits_do_not_grow(device, waits):
    model = toys.net().to(device)
    vtcav = vt.VisualTCAV(model, toys.fit(model))

    def count(work, size):
        work(size)
        waits.clear()
        work(size)
        return waits.total()

    x = toys.scenes(1).to(device)
    for work in (
        lambda n: vtcav.explain(x.expand(n, -1, -1, -1)),
        lambda n: vtcav.explain(x, n_steps=10 * n),
        lambda n: vt.ClassActivationMap(model, "first", "scorecam").attribute(x[[0] * n], 1),
        lambda n: vt.MetaCAMEnsemble(model, "first").attribute(x[[0] * n], 1),
        lambda n: vt.ROADMetric(model, percentiles=range(1, 3 * n)).score(x, x, 1),
        lambda n: vt.fit_cavs(model, None, {"c": toys.bright(15 * n).to(device)}, toys.noise(30)),
    ):
        assert count(work, 10) <= count(work, 2) + 3, waits.most_common(5)


def simulate(_, folder):
    from tests.device import DEVICE, waits

    agree_with_cpu(DEVICE, folder, 1e-3)
    waits_do_not_grow(DEVICE, waits)


def test_on_a_simulated_device(tmp_path):
    torch.multiprocessing.spawn(simulate, (tmp_path,))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    agree_with_cpu("cuda", tmp_path, 1e-3)
