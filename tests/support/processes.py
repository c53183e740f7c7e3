"""Runs Python in a process of its own, for what depends on imports or on the environment."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python(*arguments, input=None, **environment):
    """What the process printed. It must succeed."""
    paths = [str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | environment
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, cwd=ROOT, input=input, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def torchrun(count, module, *arguments):
    """`python` for `count` processes, which meet on a free port of the loopback interface."""
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    launcher = "-m", "torch.distributed.run", f"--nproc-per-node={count}", *meeting
    return python(*launcher, "-m", module, *arguments, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")


def without(package):
    """Code after which `package` counts as not installed."""
    return f"import sys; sys.modules[{package!r}] = None\n"
