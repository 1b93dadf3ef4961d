"""Training under torchrun, with CPU processes on this machine."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import command, metrics_of, read, refusal, run
from ignite.engine import Events

from capsule_nets.training.processes import name_of_attempt

# A handler that reports from inside each process, and that can kill one.
SPY = """
import atexit, gc, os, pathlib, signal, sys, torch
from ignite.engine import Events
from capsule_nets.training import fold as scoring

notes, rank = pathlib.Path(os.environ["NOTES"]), os.environ["RANK"]

def note(name, text):
    with open(notes / f"{name}_{rank}", "a") as file:
        print(text, file=file)

def on_open(event, arguments):
    if event == "open" and os.environ["RUN"] in str(arguments[0]) and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        note("wrote", arguments[0])

def score(case, segmenter, original=scoring.score_against_truth, **options):
    note("scored", case.case.name)
    torch.save(segmenter.models[0].network.state_dict(), notes / f"weights_{rank}")
    return original(case, segmenter, **options)

def threads():
    return [path.read_text().strip() for path in pathlib.Path("/proc/self/task").glob("*/comm")]

gc.disable()  # A collection that happens to come late would hide a group that is still held.
atexit.register(lambda: note("threads", threads()))
sys.addaudithook(on_open)
scoring.score_against_truth = score

class Spy:
    def attach(self, engine):
        engine.add_event_handler(Events.ITERATION_COMPLETED, self.after_step)

    def after_step(self, engine):
        note("batches", float(engine.state.output["image"].sum()))
        if engine.state.batch == 3 + int(rank) and (notes / f"kill_{rank}").exists():
            (notes / f"kill_{rank}").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
"""


def launch(data, root, name, *options):
    (root / "spy.py").write_text(SPY)
    (root / "spy.yaml").write_text("train::handlers: [{_target_: spy.Spy}]")
    (notes := root / f"{name}_notes").mkdir(exist_ok=True)
    settings = {"dataset_dir": data, "output_dir": root / f"{name}_run", "max_steps": 6, "pretrain_steps": 2}
    training = command("ss_3dcapsnet", "train", root / "spy.yaml", folds=3, device="cpu", **settings)[1:]
    environment = {"PYTHONPATH": str(root), "NOTES": str(notes), "RUN": f"{name}_run", "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", *options, *training], env=os.environ | environment
    )


def on_loopback():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return "--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"


def lines(path):
    return path.read_text().splitlines()


def test_two_nodes_and_a_death_on_either(data, tmp_path):
    address = on_loopback()
    nodes = [launch(data, tmp_path, "nodes", "--nnodes=2", f"--node-rank={rank}", *address) for rank in range(2)]
    assert [node.wait(300) for node in nodes] == [0, 0]
    notes, folder = tmp_path / "nodes_notes", tmp_path / "nodes_run"
    assert not any("gloo" in (notes / f"threads_{rank}").read_text() for rank in range(2))
    stored = torch.load(folder / "models/model.pt")
    for rank in range(2):
        assert all(torch.equal(value, stored[key]) for key, value in torch.load(notes / f"weights_{rank}").items())
    assert not set(lines(notes / "batches_0")) & set(lines(notes / "batches_1"))
    scored = lines(notes / "scored_0") + lines(notes / "scored_1")
    assert sorted(scored) == sorted(json.loads((folder / "folds.json").read_text())[0])
    assert metrics_of(folder)["cases"] == 3
    assert [path.name for path in notes.glob("wrote_*")] == ["wrote_0"]

    (notes := tmp_path / "killed_notes").mkdir()
    for rank in range(2):
        (notes / f"kill_{rank}").touch()
    port = on_loopback()[1].split("=")[1]
    options = ["--nnodes=2", "--max-restarts=4", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
    nodes = [launch(data, tmp_path, "killed", *options, "--rdzv-id=test", "--local-addr=127.0.0.1") for _ in range(2)]
    try:
        assert [node.wait(300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert not list(notes.glob("kill_*"))
    resumed = torch.load(tmp_path / "killed_run/models/model.pt")
    assert all(torch.equal(value, stored[key]) for key, value in resumed.items())


def test_a_run_resumes_only_on_as_many_processes(data, tmp_path):
    settings = {"dataset_dir": data, "output_dir": tmp_path, "max_steps": 30, "patch_size": [8, 8, 8]}
    stop = {"train::handlers": [{"_target_": Stop}]}
    with pytest.raises(SystemExit, match="130"):
        run("ucaps_3d", "train", **settings, **stop)
    (tmp_path / "run.json").write_text(json.dumps(read(tmp_path / "run.json") | {"processes": 2}))
    assert "started on 2 process(es)" in refusal("ucaps_3d", "train", **settings)


class Stop:
    def attach(self, engine):
        engine.add_event_handler(Events.ITERATION_STARTED(once=5), self.stop)

    def stop(self):
        raise KeyboardInterrupt


def test_all_processes_agree_on_a_new_name_despite_a_dead_attempt():
    store, names = torch.distributed.HashStore(), []
    store.set("token of 2", "of a process that died before its answer")
    for _ in range(2):
        with ThreadPoolExecutor(3) as pool:
            (name,) = set(pool.map(lambda own: name_of_attempt(store, own, 3), range(3)))
        names.append(name)
    assert names[0] != names[1]
