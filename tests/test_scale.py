"""Several processes, checkpoints, and running out of memory."""

import os
import signal
import warnings

import pytest
import torch
import torch.distributed
import torch.multiprocessing

import captum_vtcav as vt
from captum_vtcav.concepts.journal import Journal
from captum_vtcav.concepts.scoring import Scorer
from captum_vtcav.model.batching import in_chunks
from tests import toys
from tests.toys import close


def workload(distributed):
    model, images = toys.net(), toys.scenes(5)
    concepts = {"bright": toys.bright(11), "lone": toys.striped(1)}
    with warnings.catch_warnings(action="ignore"):
        cavs = vt.fit_cavs(model, None, concepts, iter(toys.noise(13)), distributed=distributed)
    vtcav, methods = vt.VisualTCAV(model, cavs), {"cam": vt.ClassActivationMap(model, "first")}
    cav = cavs["first", "bright"]
    return [
        cav.direction,
        torch.tensor([cav.lower, cav.upper, cav.auc, cav.p_value]),
        cavs.examples["bright"],
        vtcav.explain_global(images, 1, layer_baselines="random", distributed=distributed).scores,
        vtcav.explain_global(images[:1], 1, distributed=distributed).scores,
        vt.ROADMetric(model)
        .compare(methods, images, [0, 1, 2, 3, 0], distributed=distributed)
        .scores,
    ]


def worker(rank, folder):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    torch.save(workload(True), folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


def test_two_processes_with_uneven_shares_match_one(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path,), nprocs=2)
    for rank in range(2):
        for found, expected in zip(
            torch.load(tmp_path / f"{rank}.pt"), workload(False), strict=True
        ):
            close(found, expected, 2e-5)
    with pytest.raises(ValueError, match="init_process_group"):
        workload(True)


def doomed_run(_, folder):
    append = Journal.append

    def append_then_die(self, entries):
        append(self, entries)
        if entries[-1].position >= 4:
            os.kill(os.getpid(), signal.SIGKILL)

    Journal.append = append_then_die
    vtcav = vt.VisualTCAV(toys.net(), vt.CAVSet.load(folder / "cavs"))
    vtcav.explain_global(toys.scenes(9), 1, checkpoint=folder / "run", internal_batch_size=2)


def test_a_killed_run_resumes(model, cavs, tmp_path, monkeypatch):
    cavs.save(tmp_path / "cavs")
    with pytest.raises(torch.multiprocessing.ProcessExitedException):
        torch.multiprocessing.spawn(doomed_run, (tmp_path,))
    (file,) = (tmp_path / "run").iterdir()
    file.write_bytes(file.read_bytes()[:-9])  # the last line was cut short, too
    vtcav, images, scored = vt.VisualTCAV(model, cavs), toys.scenes(9), []
    expected, passes = vtcav.explain_global(images, 1), Scorer.passes
    monkeypatch.setattr(
        Scorer, "passes", lambda self, rows: scored.append(len(rows)) or passes(self, rows)
    )
    for _ in range(2):
        resumed = vtcav.explain_global(images, 1, checkpoint=tmp_path / "run")
        close(resumed.scores, expected.scores)
    assert scored == [5]


def test_a_checkpoint_refuses_another_run(model, cavs, x, tmp_path):
    vt.VisualTCAV(model, cavs).explain_global(x, 1, checkpoint=tmp_path)
    retrained = toys.net()
    retrained.head.weight.data *= 1.1
    for changes, message in [
        ({"model": retrained}, "another model"),
        ({"cavs": toys.fit(model, count=11)}, "other CAVs"),
        ({"images": x.flip(0)}, "other images"),
        ({"target": 2}, "other target"),
    ]:
        call = {"model": model, "cavs": cavs, "images": x, "target": 1} | changes
        vtcav = vt.VisualTCAV(call.pop("model"), call.pop("cavs"))
        with pytest.raises(ValueError, match=message):
            vtcav.explain_global(**call, checkpoint=tmp_path)


def test_chunks_shrink_when_memory_runs_out():
    def work(rows):
        if rows.stop - rows.start > 3:
            raise torch.OutOfMemoryError
        return list(range(rows.start, rows.stop))

    assert [row for _, part in in_chunks(20, 16, work) for row in part] == list(range(20))
