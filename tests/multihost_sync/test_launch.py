"""`run_hosts` and `multihost-run`."""

import dataclasses
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import jax
import multihost_sync as ms
import psutil
import pytest
from multihost_sync.testing import run_hosts

COMMAND = Path(sys.executable).with_name("multihost-run")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Result:
    value: int


class TwoArguments(Exception):
    def __init__(self, what, code):
        super().__init__(f"{what} gave {code}")


def assert_gone(pids):
    def running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    end = time.monotonic() + 20
    while any(map(running, pids)) and time.monotonic() < end:
        time.sleep(0.05)
    assert pids and not any(map(running, pids))


def test_closures_results_devices_and_output(capsys, tmp_path, monkeypatch):
    (tmp_path / "on_the_path.py").write_text("ANSWER = 40")
    monkeypatch.syspath_prepend(tmp_path)
    offset = 2

    def on_host():
        import on_the_path

        me = jax.process_index()
        print(f"out {me}\nno newline", end="")
        child = subprocess.Popen(["sleep", "100"])
        addresses = {c.laddr.ip for c in psutil.Process().net_connections()}
        result = jax.tree.map(lambda x: x + offset + me, Result(on_the_path.ANSWER))
        facts = jax.local_device_count(), jax.device_count(), jax.config.jax_enable_x64
        return result, facts, addresses, [os.getpid(), child.pid]

    with jax.enable_x64(True):
        results, facts, addresses, pids = zip(
            *run_hosts(on_host, devices_per_host=[1, 3], timeout=120), strict=True
        )
    assert results == (Result(42), Result(43))
    assert facts == ((1, 4, True), (3, 4, True))
    assert addresses[0] | addresses[1] <= {"127.0.0.1", "::ffff:127.0.0.1"}
    assert {"[host 1] out 1", "[host 0] no newline"} <= set(capsys.readouterr().out.splitlines())
    assert_gone(pids[0] + pids[1])


@pytest.mark.slow
def test_a_scripts_own_pytrees_and_functions_work_on_its_hosts():
    source = """
import dataclasses, equinox as eqx, jax, multihost_sync as ms

class Model(eqx.Module):
    w: float
    depth: int = eqx.field(static=True, default=2)

@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Count:
    n: int

    def scaled(self):
        return self.n * SCALE

def activation(x):
    return -x

def main():
    model, f = ms.broadcast((Model(3.0), activation))
    return model, jax.tree.leaves(model), f(1), ms.all_reduce(Count(1))

SCALE = 1
model, leaves, value, count = ms.testing.run_hosts(main, timeout=120)[1]
SCALE = 10
print(type(model) is Model, leaves, value, count.scaled())
"""
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == ["True [3.0] -1 20"], done.stderr


@pytest.mark.slow
@pytest.mark.one_version
def test_the_first_cause_is_raised_and_stuck_hosts_are_ended():
    def on_host():
        if ms.process_index() == 2:
            raise TwoArguments("disk", 28)
        ms.barrier() if ms.process_index() == 0 else time.sleep(1000)

    before = psutil.Process().children()
    with pytest.raises(TwoArguments, match="disk gave 28") as caught:
        run_hosts(on_host, 3, timeout=200)
    assert "Raised on host 2" in caught.value.__notes__[0]
    assert 'raise TwoArguments("disk", 28)' in caught.value.__notes__[0]
    assert set(psutil.Process().children()) <= set(before)


@pytest.mark.slow
@pytest.mark.one_version
def test_exit_statuses_and_results_that_cannot_be_pickled():
    def on_host():
        ms.barrier()
        return os._exit(7) if ms.process_index() else threading.Lock()

    unpicklable, exited = run_hosts(on_host, check=False, timeout=120)
    assert isinstance(unpicklable, TypeError) and "cannot be pickled" in str(unpicklable)
    assert (exited.hosts, exited.reason) == ((1,), "dead") and "status 7" in str(exited)


@pytest.mark.slow
@pytest.mark.one_version
def test_running_out_of_time():
    with pytest.raises(ms.HostFailure, match="hosts 0, 1 did not finish in time") as caught:
        run_hosts(lambda: time.sleep(1000), timeout=0.5)
    assert (caught.value.hosts, caught.value.reason) == ((0, 1), "late")


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"fn": 1}, TypeError, "fn must be a function"),
        ({"fn": threading.Lock().acquire}, TypeError, "cannot be pickled"),
        ({"hosts": 0}, ValueError, "at least 1"),
        ({"hosts": 1.5}, TypeError, "must be integers"),
        ({"devices_per_host": [1]}, ValueError, "or 2 of them"),
        ({"timeout": -1}, ValueError, "timeout must be"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        run_hosts(**{"fn": print, **arguments})


def command(tmp_path, source, *options, arguments=()):
    (tmp_path / "main.py").write_text("import sys, jax, multihost_sync as ms\n" + source)
    line = [COMMAND, *options, tmp_path / "main.py", *arguments]
    return subprocess.run(line, capture_output=True, text=True, timeout=200)


@pytest.mark.slow
def test_the_command_runs_a_script_written_for_a_cluster(tmp_path):
    (tmp_path / "beside.py").write_text("")
    source = """
import atexit, beside
jax.distributed.initialize("127.0.0.1:1", 9, 9, cluster_detection_method="deactivate")
atexit.register(print, "bye")
print(__name__, sys.argv[1:], ms.all_gather(jax.local_device_count()))
"""
    done = command(tmp_path, source, "-n", "2", "-d", "3", arguments=["-n", "$a b"])
    assert done.returncode == 0, done.stderr
    for host in (0, 1):
        assert f"[host {host}] __main__ ['-n', '$a b'] [3, 3]\n" in done.stdout
        assert f"[host {host}] bye\n" in done.stdout


@pytest.mark.slow
def test_the_command_passes_on_the_status_and_the_tracebacks(tmp_path):
    done = command(tmp_path, "if ms.process_index(): sys.exit(3)\nms.barrier()")
    assert done.returncode == 3 and "multihost-run: host 1 exited with status 3" in done.stderr
    assert "[host 0] Traceback" in done.stderr and "[host 0]     ms.barrier()" in done.stderr


@pytest.mark.slow
@pytest.mark.one_version
def test_the_command_names_the_host_that_held_the_job_up(tmp_path):
    source = """
import time
def load_batch():
    time.sleep(1000)
load_batch() if ms.process_index() == 1 else ms.tick()
ms.barrier()
"""
    for seconds in (6, 20, 60):  # start-up counts, and may be slow
        done = command(tmp_path, source, "--timeout", str(seconds))
        summary = done.stderr.partition("multihost-run: ")[2]
        if "in load_batch" in summary and "ms.barrier()" in summary:
            break
    assert done.returncode == 124 and "host 0" not in summary, done.stderr
    assert "host 1 is behind" in summary and "in load_batch" in summary, done.stderr


def test_the_command_refuses_a_missing_script(tmp_path):
    done = subprocess.run([COMMAND, tmp_path / "absent.py"], capture_output=True, text=True)
    assert done.returncode == 2 and "there is no script" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
@pytest.mark.one_version
def test_no_process_outlives_the_launcher(tmp_path, number):
    script = tmp_path / "main.py"
    script.write_text("import os\nos.system('echo up; sleep 1000')")
    with subprocess.Popen(
        [COMMAND, "-n", "1", "--grace", "0.5", script], stdout=subprocess.PIPE
    ) as launcher:
        try:
            assert launcher.stdout.readline() == b"[host 0] up\n"
            pids = [child.pid for child in psutil.Process(launcher.pid).children(recursive=True)]
        finally:
            launcher.send_signal(number)
    assert_gone(pids)
    assert launcher.returncode in (128 + number, -signal.SIGKILL)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
@pytest.mark.slow
@pytest.mark.one_version
def test_the_hosts_get_the_launchers_signal_and_time_to_save(tmp_path, number, status):
    script = tmp_path / "main.py"
    script.write_text("""
import signal, sys, time, multihost_sync as ms
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
try:
    print("up")
    time.sleep(1000)
finally:
    time.sleep(3 * ms.process_index())  # longer than the survivors of a failure get
    print("saved")
""")
    with subprocess.Popen([COMMAND, script], stdout=subprocess.PIPE, text=True) as launcher:
        assert all(launcher.stdout.readline().endswith("up\n") for _ in range(2))
        launcher.send_signal(number)
        assert launcher.stdout.read().count("saved") == 2
    assert launcher.returncode == status
