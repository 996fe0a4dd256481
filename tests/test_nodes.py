"""Two machines, as two network namespaces joined by a cable of their own."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from benchmarks.ranks import ROOT, flags

from . import oracle

ADDRESSES = ("10.77.0.1", "10.77.0.2")


def ip(*words):
    subprocess.run(["ip", *words], check=True)


@pytest.fixture(scope="module")
def nodes():
    names = [f"stagetune-{os.getpid()}-{node}" for node in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    with ExitStack() as undo:
        undo.callback(ip, "netns", "delete", names[0])
        ip("netns", "add", names[1])
        undo.callback(ip, "netns", "delete", names[1])
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", name, "link", "set", link, "up")
        yield names


@pytest.mark.parametrize("launcher", ["deepspeed", "torchrun"])
def test_two_nodes_give_the_result_of_one(nodes, options, tmp_path, launcher):
    """Each node has a folder of its own, so nothing passes through a shared disk."""
    hosts = tmp_path / "hosts"
    hosts.write_text("".join(f"{address} slots=1\n" for address in ADDRESSES))
    own = {
        "deepspeed": ["--no_ssh", f"--hostfile={hosts}"],
        "torchrun": ["--nnodes=2", "--nproc_per_node=1"],
    }[launcher]
    given = options | {"partition": "3,2", "output_dir": "run"}
    with ExitStack() as undo:
        started = []
        for node, name in enumerate(nodes):
            (tmp_path / name).mkdir()
            command = [Path(sys.executable).with_name(launcher), *own, f"--node_rank={node}"]
            command += [f"--master_addr={ADDRESSES[0]}", ROOT / "launch/train.py", *flags(given)]
            environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
            started.append(
                subprocess.Popen(
                    ["ip", "netns", "exec", name, *command], cwd=tmp_path / name, env=environment
                )
            )
            undo.callback(started[-1].terminate)
        assert [node.wait(240) for node in started] == [0, 0]
    oracle.assert_matches(given | {"output_dir": tmp_path / nodes[0] / "run"})
    assert not list((tmp_path / nodes[1]).iterdir())
