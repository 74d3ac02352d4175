"""The Ray backend, on a real cluster of one node, and in one test on several."""

import contextlib
import importlib.util
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import types
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from parallel_dispatch import Executor, MapError, parallel_map, shutdown

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed"),
    # Ray leaves its own files and processes to the garbage collector.
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
    pytest.mark.filterwarnings("ignore::FutureWarning:ray"),
    # It starts its daemons by fork and exec, which JAX takes for a plain fork.
    pytest.mark.filterwarnings("ignore:os.fork\\(\\) was called:RuntimeWarning"),
]


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    """The only place that starts Ray. Started any other way, it probes outside addresses."""
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        # Under `uv run`, Ray would build a new environment for each worker, from the network.
        patch.setenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
        patch.setenv("HOME", str(home))
        import ray

        if not ray.__version__.startswith("2.61."):
            pytest.skip("only Ray 2.61 is known to stay on loopback")
        ray.init(
            address="local",
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            num_cpus=2,
            num_gpus=0,
            resources={"TPU": 0},
        )
        yield ray
        shutdown()
        ray.shutdown()


def on_ray(f, **options):
    return parallel_map(f, backend="ray", **options)


def test_it_joins_and_never_starts(monkeypatch):
    class Joined(Exception):
        pass

    def init(address):
        raise Joined(address)

    stand_in = types.SimpleNamespace(
        __spec__=importlib.util.find_spec("ray"), is_initialized=lambda: False, init=init
    )
    monkeypatch.setitem(sys.modules, "ray", stand_in)
    for address in ("", "local"):
        monkeypatch.setenv("RAY_ADDRESS", address)
        with pytest.raises(RuntimeError, match=r"Call ray\.init\(\) first, or set RAY_ADDRESS"):
            on_ray(abs)([1])
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:6379")
    with pytest.raises(Joined, match=r"127\.0\.0\.1:6379"):
        on_ray(abs)([1])


@pytest.mark.slow
def test_an_executor_and_a_modules_settings(ray, tmp_path, monkeypatch):
    (tmp_path / "ray_settings.py").write_text("class C: lr = 1\ndef f(x): return x * C.lr")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("ray_settings")
    module.C.lr = 10
    assert on_ray(module.f)([1, 2]) == [10, 20]
    with Executor(backend="ray") as executor:
        for module.C.lr in (2, 3):
            assert list(executor.map(module.f, range(50))) == list(map(module.f, range(50)))
    del sys.modules["ray_settings"]


@pytest.mark.slow
def test_results_keys_and_configuration(ray):
    f = jax.jit(lambda x, w, key: x * w[0] + jax.random.normal(key))
    with jax.enable_x64(True):
        key, xs, w = jax.random.key(1), jnp.arange(9.0), jnp.ones(10**6)
        expected = [f(x, w, jax.random.fold_in(key, i)) for i, x in enumerate(xs)]
        np.testing.assert_allclose(on_ray(f, key=key)(xs, w), expected, rtol=1e-12)


@pytest.mark.slow
def test_shared_arguments_are_put_once_and_cannot_be_spoiled(ray, monkeypatch):
    def spoil(i, big):
        if i == 0:
            big[:] = 1
        return big.sum()

    puts = []
    monkeypatch.setattr(ray, "put", lambda x, put=ray.put: puts.append(1) or put(x))
    error, *sums = on_ray(spoil, on_error="return")(range(20), np.zeros(10**6))
    assert "read-only" in str(error)
    assert (sums, len(puts)) == ([0] * 19, 1)


@pytest.mark.slow
@pytest.mark.one_version
def test_an_actor_killed_mid_sweep(ray, tmp_path):
    def f(i):
        if i == 300 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return i

    assert on_ray(f)(range(1000)) == list(range(1000))
    assert (tmp_path / "killed").exists()


@pytest.mark.slow
@pytest.mark.one_version
def test_a_fatal_item_and_a_timeout(ray):
    with pytest.raises(MapError, match="Item 1 lost its worker"):
        on_ray(lambda i: i and os._exit(1), retries=0)(range(2))
    with pytest.raises(MapError, match="Item 0 timed out"):
        on_ray(time.sleep, timeout=0.5)([600])


@pytest.mark.slow
@pytest.mark.one_version
def test_resources_nesting_and_more_workers_than_fit(ray):
    def f(n):
        import ray

        return ray.get_runtime_context().get_assigned_resources()["CPU"], on_ray(abs)([-n])

    assert on_ray(f, resources={"CPU": 2}, workers=2)([1, 2]) == [(2, [1]), (2, [2])]
    with pytest.raises(ValueError, match=r"No node .* has resources=.*'GPU': 1"):
        on_ray(abs, gpu_per_worker=True)([1])


@pytest.mark.slow
def test_agrees_with_the_plain_loop(ray, check_against_the_loop):
    check_against_the_loop(examples=15, backend="ray")


@pytest.mark.slow
def test_logging_warnings_and_a_memmap(ray, caplog, tmp_path):
    def work(i, out):
        logging.getLogger("sweep").info("item %d", i)
        warnings.warn("careful", stacklevel=1)
        out[i] = 1

    out = np.memmap(tmp_path / "file", "u1", "w+", shape=4)
    with caplog.at_level(logging.INFO, "sweep"), pytest.warns(UserWarning, match="careful"):
        (error,) = on_ray(work, on_error="return")([2], out)
    assert "item 2" in caplog.messages
    assert "read-only" in str(error)  # other nodes have other files, so a write cannot be kept


@pytest.mark.slow
@pytest.mark.one_version
def test_a_dead_actors_subprocesses_are_ended(ray, tmp_path, until, gone):
    def crash(_):
        subprocess.run(f"sleep 600 & echo $! > {tmp_path}/pid", shell=True, check=True)
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(MapError, match="lost its worker"):
        on_ray(crash, retries=0)([0])
    until(lambda: gone(int((tmp_path / "pid").read_text())))


@pytest.mark.slow
@pytest.mark.one_version
def test_an_actor_that_cannot_start_is_an_error(ray):
    shutdown()
    taken = ray.util.placement_group([{"CPU": 2}])
    try:
        assert taken.wait(60)
        with pytest.raises(RuntimeError, match=r"No Ray actor has started in 1 s.*'CPU': 1"):
            on_ray(abs, start_timeout=1)([1])
    finally:
        ray.util.remove_placement_group(taken)


@pytest.mark.slow
@pytest.mark.one_version
def test_a_cluster_that_grows_and_loses_a_node():
    """Ray's test cluster probes outside addresses, so it runs where there is only loopback."""
    isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*isolated, "true"], capture_output=True).returncode
    ):
        pytest.skip("needs unshare, ip and the right to make a network namespace")
    with tempfile.TemporaryDirectory() as home:  # short enough for Ray's sockets
        environ = os.environ | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "JAX_PLATFORMS": "cpu",
        }
        command = [*isolated, sys.executable, Path(__file__).with_name("ray_cluster.py")]
        log = Path(home, "log")
        with log.open("w") as file:
            process = psutil.Popen(command, cwd=home, env=environ, stdout=file, stderr=file)
        try:
            process.wait(240)
        except psutil.TimeoutExpired:
            for member in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()
        assert "All checks passed." in log.read_text(), log.read_text()
