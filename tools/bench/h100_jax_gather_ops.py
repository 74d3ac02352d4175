"""Compile jax-gather-ops' steps for H100s on a machine that has none, and print their costs as JSON.

XLA gives its real memory figures, kernels and collectives for that GPU, but no times. The
benchmarks and the tests run this in a process of its own. It needs JAX's CUDA plugin, which is kept
out of the default environment. In the repository's root, this installs it:

    uv pip install --target .venv-h100 --no-deps \
        jax-cuda12-pjrt==0.10.2 jax-cuda12-plugin==0.10.2 nvidia-cuda-nvcc-cu12
"""

import json
import math
import os
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import jax_gather_ops as jgo
import optax
from exchange_jax_gather_ops import collectives, training_step
from jax.experimental import topologies

PLUGIN = Path(__file__).parents[2] / ".venv-h100"
H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 } device_description_str: "NVIDIA H100 80GB HBM3"
"""
ROWS, WIDTH, BAGS, LENGTH = 10**6, 128, 8192, 32
GUARDED = optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1)), 3)
OPTIMISERS = {
    "SGD": jgo.optim.sgd(0.1),
    "row-wise Adagrad": jgo.optim.rowwise_adagrad(0.1),
    "Adam": jgo.optim.adam(0.1),
    "FTRL, skip_nonfinite": jgo.optim.ftrl(0.1, skip_nonfinite=True),
    "optax's AdamW, clipped and guarded": jgo.optim.from_optax(GUARDED),
}


def compiled(fn, *args, devices=1, donate=()):
    """With several devices, every array with rows is split by them."""
    found = topologies.get_topology_desc(
        "h100", "cuda", target_config=H100, topology=f"1x1x{devices}"
    )
    mesh = jax.sharding.Mesh(found.devices, "x", axis_types=(jax.sharding.AxisType.Explicit,))

    def placed(x):
        sharding = jax.sharding.SingleDeviceSharding(found.devices[0])
        if devices > 1:
            sharding = jax.NamedSharding(
                mesh, jax.P("x") if x.ndim and x.shape[0] > 99 else jax.P()
            )
        return x.update(sharding=sharding)

    return jax.jit(fn, donate_argnums=donate).lower(*jax.tree.map(placed, args)).compile()


def size(types):
    shapes = re.findall(r"\b[a-z]+(\d*)\[([\d,]*)\]", types)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", s))) for bits, s in shapes
    )


def kernels(text):
    """The launches of a compiled program and the bytes that they move, with loops multiplied out.

    A kernel reads its operands and writes its results. Of an operand that it only gathers from or
    slices, it reads what it takes. A scatter reads and writes only as much as it is given.
    """
    bodies = {}
    for entry, name, body in re.findall(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.S | re.M):
        pattern = r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*?)\)(.*)$"
        bodies["" if entry else name] = {
            name: (size(types), op, re.findall(r"%([^\s,]+)", operands), rest)
            for name, types, op, operands, rest in re.findall(pattern, body, re.M)
        }

    def taken(body, name):
        """The bytes that a fusion reads of one value, and the most that it writes back to it."""
        total = 0
        for user, (own, op, operands, _) in body.items():
            if name not in operands:
                continue
            if op == "bitcast":
                total += taken(body, user)
            elif op in ("gather", "slice", "dynamic-slice") and operands[0] == name:
                total += own
            elif op == "scatter" and operands[0] == name:
                total += body[operands[2]][0]
            else:
                return body[name][0]
        return min(total, body[name][0])

    def count(body):
        launches = moved = 0
        for own, op, operands, rest in body.values():
            called = re.findall(r"%([^\s,}]+)", rest)
            if op in ("while", "conditional"):
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
                inner = max(count(bodies[name]) for name in called if name in bodies)
                launches += inner[0] * int(trips[1] if trips else 1)
                moved += inner[1] * int(trips[1] if trips else 1)
            elif op == "fusion":
                inner = bodies[called[0]]
                scattered = [inner[x[2][2]][0] for x in inner.values() if x[1] == "scatter"]
                read = sum(taken(inner, name) for name, x in inner.items() if x[1] == "parameter")
                launches, moved = launches + 1, moved + read + (sum(scattered) or own)
            elif op in ("copy", "sort", "custom-call"):
                launches, moved = launches + 1, moved + own + sum(body[x][0] for x in operands)
        return launches, moved

    return dict(zip(("launches", "moved"), count(bodies[""]), strict=True))


def costs(program):
    return {
        "temporaries": program.memory_analysis().temp_size_in_bytes,
        **kernels(program.as_text()),
    }


def types(bags=BAGS, length=LENGTH):
    shapes = ((ROWS, WIDTH), "float32"), ((bags, length), "int32"), ((bags, WIDTH), "float32")
    return [jax.ShapeDtypeStruct(*shape) for shape in shapes]


def loss(table, ids, targets):
    return ((jgo.bag(table, ids) - targets) ** 2).mean()


def step_of(opt, table, *batch, loss=loss, devices=1):
    state = jax.eval_shape(opt.init, table)
    return compiled(training_step(loss, opt), table, state, *batch, devices=devices, donate=(0, 1))


def dense_step(table, state, ids, targets):
    grad = jax.grad(lambda t: ((t[ids].sum(1) - targets) ** 2).mean())(table)
    updates, state = optax.adam(0.1).update(grad, state)
    return table + updates, state


def steps():
    """`needed` is the bytes of the rows that the lookup reads, and the update reads and writes."""
    table, *batch = types()
    figures = {}
    for name, opt in OPTIMISERS.items():
        slots = sum(
            x.shape == table.shape for x in jax.tree.leaves(jax.eval_shape(opt.init, table))
        )
        needed = BAGS * LENGTH * WIDTH * 4 * (3 + 2 * slots)
        figures[name] = costs(step_of(opt, table, *batch)) | {"needed": needed}
    return figures


def variants():
    def ragged(table, ids, targets):
        lengths = jnp.minimum(ids[:, 0], LENGTH)
        pooled = jgo.bag(table, ids.ravel(), lengths=lengths, weights=jnp.cos(ids.ravel() / 1.0))
        return ((pooled - targets) ** 2).mean()

    adam, (table, *batch) = OPTIMISERS["Adam"], types()
    dense = compiled(
        dense_step, table, jax.eval_shape(optax.adam(0.1).init, table), *batch, donate=(0, 1)
    )
    return {
        "Adam, ten times the ids": costs(step_of(adam, *types(length=10 * LENGTH))),
        "Adam, ragged and weighted": costs(step_of(adam, table, *batch, loss=ragged)),
        "Adam, bfloat16": costs(step_of(adam, table.update(dtype=jnp.bfloat16), *batch)),
        "dense Adam": costs(dense),
    }


def forward():
    reads = {"bag": jgo.bag, "table[ids].sum(1)": lambda table, ids: table[ids].sum(1)}
    return {name: costs(compiled(read, *types()[:2])) for name, read in reads.items()}


def sent(program):
    # A GPU's collective is a pair of operations, and only the second has just the result's type.
    text = program.as_text().replace("-start(", "-begun(").replace("-done(", "(")
    return sum(collectives(text, 8))


def exchange():
    """The bytes that each of 8 devices sends for its 8192 bags of 64, in one round."""
    table, *batch = types(8 * BAGS, 64)
    read = compiled(jgo.bag, table, batch[0], devices=8)
    step = step_of(OPTIMISERS["Adam"], table, *batch, devices=8)
    forward, both = sent(read), sent(step)
    return {"forward": forward, "backward": both - forward}


if __name__ == "__main__":
    # JAX looks for plugins, and XLA reads its flags, when the first backend starts.
    sys.path.append(str(PLUGIN))
    jax.config.update("jax_platforms", "cpu")
    os.environ["XLA_FLAGS"] = (
        f"--xla_gpu_cuda_data_dir={PLUGIN}/nvidia/cuda_nvcc --xla_gpu_autotune_level=0"
    )
    groups = steps, variants, forward, exchange
    print(
        json.dumps(
            {g.__name__: g() for g in groups if g.__name__ in sys.argv[1:] or not sys.argv[1:]}
        )
    )
