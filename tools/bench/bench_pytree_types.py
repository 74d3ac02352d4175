"""pytree-types against `lax.scan`, equinox's checkpointed scan and plain `jax.tree` code."""

import functools
import time

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from harness import Row, main, race
from pytree_types import multilevel_scan, tree_diff, tree_size, tree_stack

SCANS = {
    "ours": multilevel_scan,
    "lax.scan": jax.lax.scan,
    "equinox": functools.partial(eqxi.scan, kind="checkpointed"),
}


def compile_gradient(scan, args):
    def loss(w, h, xs):
        return scan(lambda h, x: (jnp.tanh(h @ w + x), None), h, xs)[0].sum()

    return jax.jit(jax.grad(loss)).lower(*args).compile()


def rnn(steps):
    w, xs = jax.random.split(jax.random.key(0))
    # Orthogonal weights and small inputs keep the gradient clear of slow subnormal numbers.
    args = jax.random.orthogonal(w, 64), jnp.zeros((16, 64))
    args += (jax.random.normal(xs, (steps, 16, 64)) * 1e-3,)
    compiled = {name: compile_gradient(scan, args) for name, scan in SCANS.items()}
    memory = {name: f.memory_analysis().temp_size_in_bytes for name, f in compiled.items()}
    pair = ("ours", "lax.scan")
    build = race({n: functools.partial(compile_gradient, SCANS[n], args) for n in pair})
    run = race({n: lambda n=n: compiled[n](*args).block_until_ready() for n in pair})
    work, targets = f"RNN gradient, {steps:,} steps", steps == 10_000
    under, limit = (1e6, 2) if targets else (None, None)
    for peer in ("lax.scan", "equinox"):
        yield Row(f"{work}: temporary memory", memory["ours"], peer, memory[peer], "B", under=under)
    yield Row(f"{work}: compile", build["ours"], "lax.scan", build["lax.scan"], at_most=limit)
    yield Row(f"{work}: run", run["ours"], "lax.scan", run["lax.scan"], at_most=limit)


def scan():
    yield from rnn(10_000)
    yield from rnn(10_007)  # a prime, which needs a second loop for the last steps


def stack():
    def first_call(f, count):
        trees = [{"w": jnp.ones((4, 4)), "b": jnp.ones(4)} for _ in range(count)]
        jax.clear_caches()
        start = time.perf_counter()
        jax.block_until_ready(f(trees))
        return time.perf_counter() - start

    plain = lambda trees: jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)
    ours, peer = first_call(tree_stack, 1000), first_call(plain, 1000)
    yield Row("stack 1,000 trees, first call", ours, "tree.map(jnp.stack)", peer)
    for count in (10_000, 100_000):
        yield Row(f"stack {count:,} trees, first call", first_call(tree_stack, count))


def diff_large():
    """The arrays are close everywhere, or else 1% of their elements are not."""

    def row(work, a, b, differs=False):
        def ours():
            assert bool(tree_diff(a, b, rtol=1e-4, atol=1e-6)) == differs

        def peer():
            assert bool(jnp.allclose(a, b, rtol=1e-4, atol=1e-6, equal_nan=True)) != differs

        seconds = race({"ours": ours, "peer": peer})
        return Row(
            f"`tree_diff`, {work}", seconds["ours"], "jnp.allclose", seconds["peer"], at_most=2
        )

    rng = np.random.default_rng(0)
    for work, shape in {
        "2 MB": (500, 1001),
        "64 MB": (4096, 4096),
        "300 MB": (75_000_001,),
    }.items():
        x = rng.random(shape, np.float32)
        yield row(work, jnp.asarray(x), jnp.asarray(x * 1.00001))
    x = rng.random((4096, 4096), np.float32)
    near, far = x * 1.00001, x + (rng.random(x.shape) < 0.01)
    halves = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
    yield row("64 MB on 2 devices", *jax.device_put([x, near], halves))
    yield row("64 MB of NumPy", x, near)
    yield row("32 MB of bfloat16", jnp.asarray(x, jnp.bfloat16), jnp.asarray(x, jnp.bfloat16))
    yield row("64 MB that differ", jnp.asarray(x), jnp.asarray(far), differs=True)


def small_leaves():
    def plain_size(tree):
        leaves = jax.tree.leaves(tree)
        return sum(x.size for x in leaves), sum(x.nbytes for x in leaves)

    def plain_diff(xp, a, b):
        return jax.tree.all(jax.tree.map(lambda x, y: xp.allclose(x, y, rtol=1e-4), a, b))

    def row(work, ours, peer_name, peer):
        twenty = lambda call: lambda: [call() for _ in range(20)]
        seconds = race({"ours": twenty(ours), "peer": twenty(peer)})
        return Row(work, seconds["ours"] / 20, peer_name, seconds["peer"] / 20, at_most=3)

    for name, xp in {"JAX": jnp, "NumPy": np}.items():
        flat = {f"leaf{i}": xp.full((4, 1 + i % 8), i + 1, "float32") for i in range(500)}
        leaves = list(flat.values())
        nested = [{"w": w, "b": b} for w, b in zip(leaves[::2], leaves[1::2], strict=True)]
        for layout, a in {"one dict": flat, "250 dicts": nested}.items():
            b = jax.tree.map(lambda x: x * 1.00001, a)
            assert tree_diff(a, b, rtol=1e-4) == [] and plain_diff(xp, a, b)
            work = f"500 {name} leaves in {layout}"
            ours, peer = (
                functools.partial(tree_diff, a, b, rtol=1e-4),
                functools.partial(plain_diff, xp, a, b),
            )
            yield row(f"`tree_diff`, {work}", ours, "tree.map(allclose)", peer)
            ours, peer = functools.partial(tree_size, a), functools.partial(plain_size, a)
            yield row(f"`tree_size`, {work}", ours, "sums over tree.leaves", peer)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    main(scan, stack, diff_large, small_leaves)
