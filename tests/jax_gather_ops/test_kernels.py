"""The choice between the two paths, and the kernels as built, packaged and sanitised."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import jax_gather_ops as jgo
import numpy as np
import optax
import pytest
from jax_gather_ops._backends import library

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "packages/jax-gather-ops"
WORKOUT = Path(__file__).with_name("workout.py")
SITE = sysconfig.get_path("platlib")
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


def training_step(table, ids):
    def loss(t):
        ragged = jgo.bag(t, ids, offsets=ids[:2])
        return jgo.lookup(t, ids).sum() * jgo.bag(t, ids).sum() * ragged.sum()

    grad = jgo.sparse_grad(loss)(table)
    chain = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1))
    optimisers = jgo.optim.adam(0.1), jgo.optim.from_optax(chain)
    return jax.grad(loss)(table), [opt.step(table, grad, opt.init(table)) for opt in optimisers]


def custom_calls(platform):
    traced = jax.jit(training_step).trace(np.ones((9, 4), np.float32), np.arange(3))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    return set(re.findall(r"custom_call @(\w+)", text))


@needs_compiler
def test_kernels_are_chosen_on_cpu():
    assert jgo.kernel_info().active, jgo.kernel_info()
    names = "gather", "bag", "merge", "update"
    assert custom_calls("cpu") >= {f"jgo_{name}" for name in names}
    with jgo.use_kernels(False):
        assert not any(name.startswith("jgo") for name in custom_calls("cpu"))
        assert "switched off" in jgo.kernel_info().reason


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_get_no_custom_call(platform):
    assert custom_calls(platform) == set()


def test_export_is_portable_and_takes_any_batch_size(normal, same):
    ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 2"), np.int32)
    both = jax.jit(lambda t, i: jgo.bag(t, i, combiner="mean") + jgo.lookup(t, i[:, 0]))
    table, values = normal(5, 3), np.array([[4, 0], [1, 1], [2, 3]], np.int32)
    exported = jax.export.export(both)(table, ids)
    assert "custom_call @jgo" not in exported.mlir_module()
    same(exported.call(table, values), table[values].mean(1) + table[values[:, 0]])


def test_kernels_newer_than_jaxlib_are_not_registered(kernels, monkeypatch):
    monkeypatch.setattr(library, "_jaxlib_ffi_version", lambda: (0, 1))
    monkeypatch.delattr(jax.ffi, "register_ffi_target")
    assert "this jaxlib has 0.1" in library.load.__wrapped__().reason


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_every_16_bit_float_is_widened_and_rounded_as_in_numpy(dtype, kernels):
    table = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 32)
    ids, opt = np.arange(len(table)), jgo.optim.sgd(1.0, stochastic_rounding=False)

    @jax.jit
    def run(table, values):
        zeros = jnp.zeros_like(table)
        rounded = opt.step(zeros, jgo.RowGrad(ids, -values, len(ids), dtype=dtype), opt.init(zeros))
        return jgo.bag(table, ids[:, None], dtype=np.float32), rounded[0].astype(np.float32)

    with np.errstate(all="ignore"):
        wide = table.astype(np.float32)
        wide[np.abs(wide) < 2.0**-126] = 0  # XLA flushes these
        ties = (wide + np.roll(wide, -1)) / 2
        ties[np.abs(ties) < 2.0**-125] = 0
        for values in (ties, np.nextafter(ties, np.float32(0)), wide * 3):
            np.testing.assert_array_equal(
                run(table, values), (wide, values.astype(dtype).astype(np.float32))
            )


@pytest.fixture(scope="module")
def agrees_with_portable():
    with jgo.use_kernels(False):
        wanted = runpy.run_path(WORKOUT)["results"]()

    def check(results):
        for got, want in zip(results, wanted, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)

    return check


def test_the_paths_agree(kernels, agrees_with_portable):
    agrees_with_portable(runpy.run_path(WORKOUT)["results"]())


def build(folder, **env):
    """Build the sdist, then the wheel from it, and unpack that."""
    if not shutil.which("uv"):
        pytest.skip("needs uv")
    command = ["uv", "build", "--no-sources", "--python", sys.executable, "-o", folder, PACKAGE]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (wheel,) = folder.glob("*.whl")
    assert "-py3-none-" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "unpacked")
    return folder / "unpacked"


def run_from(unpacked, python, site, *args, **env):
    # Without the site module, the editable install cannot take the wheel's place.
    env |= {"PYTHONPATH": f"{unpacked}{os.pathsep}{site}", "JAX_PLATFORMS": "cpu"}
    env["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    done = subprocess.run(
        [python, "-S", *args], env=os.environ | env, cwd=unpacked, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def sanitised(tmp_path_factory):
    """One wheel built with AddressSanitizer, and the libraries that must be loaded before it."""
    preload = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    if not all(map(os.path.isabs, preload)):
        pytest.skip("needs AddressSanitizer")
    flags = {"CXX": "g++", "CXXFLAGS": "-fsanitize=address", "SKBUILD_CMAKE_BUILD_TYPE": "Debug"}
    unpacked = build(tmp_path_factory.mktemp("wheel"), **flags)
    assert b"__asan_report" in (unpacked / "jax_gather_ops/libjgo_kernels.so").read_bytes()
    return unpacked, " ".join(preload)


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize(
    ("environment", "instructions"), [(None, "baseline"), (".venv", "avx2"), (".venv-3.12", "")]
)
def test_one_wheel_on_each_jax_under_address_sanitizer(
    environment, instructions, sanitised, agrees_with_portable, tmp_path
):
    python, site = sys.executable, SITE
    if environment and (found := [*ROOT.glob(f"{environment}/lib/*/site-packages/jaxlib")]):
        python, site = ROOT / environment / "bin/python", found[0].parent
    unpacked, preload = sanitised
    printed = run_from(
        unpacked,
        python,
        site,
        WORKOUT,
        tmp_path / "out.npz",
        LD_PRELOAD=preload,
        ASAN_OPTIONS="detect_leaks=0:malloc_context_size=0",
        JAX_GATHER_OPS_INSTRUCTIONS=instructions,
    )
    assert "C++ kernels" in printed
    assert str(unpacked) in printed
    assert instructions != "baseline" or "(baseline)" in printed
    with np.load(tmp_path / "out.npz") as saved:
        agrees_with_portable([*saved.values()])


@pytest.mark.slow
def test_installs_without_a_compiler_and_imports_lightly(tmp_path):
    script = """
import sys, jax, jax_gather_ops as jgo
jax.config.update("jax_num_cpu_devices", 2)  # raises once a backend has started
assert not {"optax", "equinox", "flax", "haliax"} & set(sys.modules)
print(jgo.kernel_info(), jgo.lookup([3, 4], 1))
"""
    printed = run_from(build(tmp_path, CXX="no-such-compiler"), sys.executable, SITE, "-c", script)
    assert re.fullmatch(r"portable JAX: .*without its kernels.* 4\n", printed)


def test_the_example_learns(capsys, standard_promotion):
    main = runpy.run_path(PACKAGE / "examples/recommender.py")["main"]
    main(["--users=300", "--items=200", "--width=16", "--batch=256", "--steps=60"])
    found = re.findall(r"(\w+) \w+: loss (\S+) -> (\S+), \S+ ms a step", capsys.readouterr().out)
    assert [name for name, *_ in found] == ["sparse", "dense"]
    assert all(float(last) < float(first) / 2 for _, first, last in found)


@pytest.mark.gpu
def test_a_training_step_on_a_gpu_matches_the_cpu(normal, same):
    args = normal(9, 4), np.arange(3)
    on = lambda kind: jax.jit(training_step)(*jax.device_put(args, jax.devices(kind)[0]))
    same(on("gpu"), on("cpu"), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["", "0"])
def test_a_large_table_asks_for_huge_pages_unless_that_is_turned_off(setting, kernels):
    system = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if not system.exists() or "[never]" in system.read_text():
        pytest.skip("This system has no transparent huge pages.")
    script = """
import jax.numpy as jnp, jax_gather_ops as jgo
table = jnp.arange(2.0**22).reshape(-1, 64)
for _ in range(3):
    assert (jgo.lookup(table, jnp.arange(2**13)) == table[: 2**13]).all()
middle = table.unsafe_buffer_pointer() + table.nbytes // 2
for name, *rest in map(str.split, open("/proc/self/smaps")):
    if not name.endswith(":"):
        start, end = (int(address, 16) for address in name.split("-"))
    elif name == "VmFlags:" and start <= middle < end:
        print("hg" in rest)
"""
    env = {**os.environ, "JAX_GATHER_OPS_HUGE_PAGES": setting}
    out = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert out.strip() == str(setting != "0")
