"""jax-gather-ops against dense JAX and PyTorch, on both paths, with uniform and Zipf ids."""

import functools
import itertools
import json
import math
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import exchange_jax_gather_ops as sharded
import h100_jax_gather_ops as h100
import jax
import jax.numpy as jnp
import jax_gather_ops as jgo
import numpy as np
import optax
from harness import Row, main, race

try:
    import torch
except ImportError:
    torch = None

NARROW, WIDE = (1_000_000, 64), (50257, 768)
PATHS = {"C++": True, "portable": False}
DRAWS = ("uniform", "Zipf")
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
rng = np.random.default_rng(0)


def make_table(shape):
    return rng.random(shape, np.float32)


def draw(kind, rows, shape):
    """Batches of ids to cycle through, so that a call does not find its rows cached by the last."""
    if kind == "uniform":
        return rng.integers(0, rows, (32, *shape), np.int32)
    odds = np.arange(1, rows + 1) ** -1.05
    return rng.choice(rng.permutation(rows).astype(np.int32), (32, *shape), p=odds / odds.sum())


def timed(calls, repeats=None, rounds=7):
    """Seconds a call. Each turn is a run of calls, after an untimed pause and warm-up.

    Otherwise the library that ran last leaves threads spinning, and its rows in the cache.
    """
    counts = {name: (repeats or {}).get(name, 20) for name in calls}

    def run(name, count, pause=0):
        time.sleep(pause)
        for _ in range(count):
            calls[name]()

    turns = {}
    for name, count in counts.items():
        turns[f"before {name}"] = functools.partial(run, name, count // 3, pause=0.02)
        turns[name] = functools.partial(run, name, count)
    seconds = race(turns, rounds=rounds)
    return {name: seconds[name] / counts[name] for name in calls}


def portably(call):
    def on_the_portable_path():
        with jgo.use_kernels(False):
            call()

    return on_the_portable_path


def jax_read(fn, table, batches, kernels=True):
    ids = itertools.cycle([jnp.asarray(batch) for batch in batches])
    jitted = jax.jit(fn)

    def call():
        jitted(table, next(ids)).block_until_ready()

    return call if kernels else portably(call)


def torch_read(fn, table, batches):
    weight, ids = (
        torch.from_numpy(table),
        itertools.cycle([torch.tensor(batch) for batch in batches]),
    )
    return lambda: fn(next(ids), weight)


def loss(rows):
    return (rows * rows).mean()


def our_step(read=jgo.lookup, indexing=False, opt=None):
    opt = opt or jgo.optim.adam(1e-3)

    def step(table, state, ids):
        value, grad = jgo.sparse_value_and_grad(lambda t: loss(read(t, ids)), indexing=indexing)(
            table
        )
        return *opt.step(table, grad, state), value

    return opt.init, jax.jit(step, donate_argnums=(0, 1))


def dense_step(read=lambda table, ids: table[ids]):
    opt = optax.adam(1e-3)

    def step(table, state, ids):
        value, grad = jax.value_and_grad(lambda t: loss(read(t, ids)))(table)
        updates, state = opt.update(grad, state)
        return optax.apply_updates(table, updates), state, value

    return opt.init, jax.jit(step, donate_argnums=(0, 1))


def jax_trainer(init, step, table, batches, kernels=True):
    carry = [jnp.array(table), init(table)]
    ids = itertools.cycle(jax.device_put([*batches]))

    def call():
        *carry[:], _ = jax.block_until_ready(step(*carry, next(ids)))

    return call if kernels else portably(call)


def to_huge_pages(*tensors):
    """Give a peer's tables and state the pages that ours get. NumPy asks for them, torch does not."""
    for tensor in tensors:
        tensor.data = torch.from_numpy(tensor.detach().numpy().copy())


def torch_trainer(table, batches):
    layer = torch.nn.Embedding.from_pretrained(
        torch.from_numpy(table.copy()), freeze=False, sparse=True
    )
    opt = torch.optim.SparseAdam(layer.parameters(), lr=1e-3)
    ids = itertools.cycle([torch.tensor(batch).long() for batch in batches])
    torch.sparse.check_sparse_tensor_invariants.disable()

    def call():
        opt.zero_grad()
        loss(layer(next(ids))).backward()
        opt.step()

    call()  # The first step makes the optimiser's state.
    to_huge_pages(*(opt.state[layer.weight][name] for name in ("exp_avg", "exp_avg_sq")))
    return call


def rows_for(work, seconds, targets):
    for (path, peer), target in targets.items():
        if peer in seconds:
            yield Row(f"{work}, {path}", seconds[path], peer, seconds[peer], at_least=target)


def adam_rows(shape, dense, sparse):
    table = make_table(shape)
    for kind in DRAWS:
        batches = draw(kind, shape[0], (8192,))
        calls = {path: jax_trainer(*our_step(), table, batches, on) for path, on in PATHS.items()}
        calls["dense optax"] = jax_trainer(*dense_step(), table, batches)
        calls["lazy"] = jax_trainer(*our_step(opt=jgo.optim.adam(1e-3, lazy=True)), table, batches)
        if torch:
            calls["torch"] = torch_trainer(table, batches)
        seconds = timed(calls, {"dense optax": 1, "torch": 4, "portable": 4, "C++": 10}, rounds=5)
        targets = dict(zip(itertools.product(PATHS, ["dense optax"]), dense, strict=True))
        targets |= dict(zip(itertools.product(PATHS, ["torch"]), sparse, strict=True))
        work = f"Adam step, {shape[0]}×{shape[1]}, {kind}"
        yield from rows_for(work, seconds, targets)
        yield Row(f"{work}, C++", seconds["C++"], "lazy=True", seconds["lazy"], at_most=1.5)


def adam():
    yield from adam_rows(NARROW, dense=(80, 15), sparse=(5, 1))


def adam_wide():
    yield from adam_rows(WIDE, dense=(10, 2), sparse=(3, None))


def hash_grid():
    """16 levels of up to 2**19 rows of two features. A point mixes its 8 corners in each level."""
    cells = np.floor(16 * 1.38 ** np.arange(16)).astype(np.int64)[:, None]
    sizes = np.minimum((cells + 1) ** 3, 2**19)
    corners = np.array([*itertools.product((0, 1), repeat=3)])

    def batch():
        points = (rng.random((16384, 1, 3)) * cells)[:, :, None]
        x, y, z = np.moveaxis(points.astype(np.int64) + corners, -1, 0)
        hashed = (x ^ y * 2654435761 ^ z * 805459861) % sizes
        ids = np.where(sizes < 2**19, x + (cells + 1) * (y + (cells + 1) * z), hashed)
        weights = np.where(corners, points % 1, 1 - points % 1).prod(-1)
        return jax.device_put(((ids + sizes.cumsum(0) - sizes).astype(np.int32), weights))

    table, batches = make_table((sizes.sum(), 2)), [batch() for _ in range(4)]
    mix = lambda rows, weights: (rows * weights[..., None]).sum(-2)
    steps = {
        "bag": our_step(lambda t, batch: jgo.bag(t, batch[0], weights=batch[1])),
        "lookup": our_step(lambda t, batch: mix(jgo.lookup(t, batch[0]), batch[1])),
        "dense optax": dense_step(lambda t, batch: mix(t[batch[0]], batch[1])),
    }
    calls = {name: jax_trainer(*step, table, batches) for name, step in steps.items()}
    seconds = timed(calls, dict.fromkeys(calls, 4), rounds=5)
    targets = {("bag", "dense optax"): 2, ("lookup", "dense optax"): None}
    yield from rows_for("hash grid, 16384 points, Adam", seconds, targets)


def memcpy(size):
    """A copy between two kept buffers, on all cores."""
    source, target = (np.array_split(np.ones(size, np.float32), CORES) for _ in range(2))
    pool = ThreadPoolExecutor(CORES)

    def ten_copies(part):
        for _ in range(10):
            np.copyto(target[part], source[part])

    return race({"": lambda: list(pool.map(ten_copies, range(CORES)))})[""] / 10


def read_rows(name, shape, ids_shape, targets, draws=DRAWS):
    table = make_table(shape)
    on_device = jnp.array(table)
    if name == "lookup":
        ours, peer, plain = jgo.lookup, "jnp.take", lambda t, i: jnp.take(t, i, axis=0)
        theirs = torch and torch.nn.functional.embedding
    else:
        ours, peer, plain = jgo.bag, "take-and-sum", lambda t, i: jnp.take(t, i, axis=0).sum(1)
        theirs = lambda ids, weight: torch.nn.functional.embedding_bag(ids, weight, mode="sum")
    gathered = math.prod(ids_shape) * shape[1]
    for kind in draws:
        batches = draw(kind, shape[0], ids_shape)
        calls = {path: jax_read(ours, on_device, batches, on) for path, on in PATHS.items()}
        calls[peer] = jax_read(plain, on_device, batches)
        if torch:
            calls["torch"] = torch_read(theirs, table, batches)
        repeats = max(3, min(100, 100_000_000 // gathered))
        slow = {peer: max(1, repeats // 6)} if name == "bag" else {}
        seconds = timed(calls, dict.fromkeys(calls, repeats) | slow)
        work = f"{name} {'×'.join(map(str, ids_shape))}, width {shape[1]}, {kind}"
        pairs = [("C++", peer), ("C++", "torch"), ("portable", peer)]
        yield from rows_for(work, seconds, dict(zip(pairs, targets, strict=True)))
        if name == "lookup" and any(targets):
            yield Row(f"{work}, C++", seconds["C++"], "memcpy", memcpy(gathered))


def lookup():
    yield from read_rows("lookup", NARROW, (8192,), (4, 2, 1))
    yield from read_rows("lookup", NARROW, (4096, 32), (4, 2, 1))
    yield from read_rows("lookup", WIDE, (8192,), (1, 1, None))


def bag():
    yield from read_rows("bag", NARROW, (4096, 32), (15, 1.1, 8))
    yield from read_rows("bag", WIDE, (4096, 32), (1, 1, None))


def other_shapes():
    for name, width, ids_shape in [
        ("lookup", 8, (65536,)),
        ("lookup", 100, (256,)),
        ("lookup", 300, (16384,)),
        ("bag", 16, (16384, 8)),
        ("bag", 100, (256, 200)),
        ("bag", 256, (2048, 20)),
    ]:
        yield from read_rows(name, (200_000, width), ids_shape, (None,) * 3, DRAWS[:1])


def scaling():
    small, large = make_table((NARROW[0] // 10, 64)), make_table(NARROW)
    for (path, on), kind in itertools.product(PATHS.items(), DRAWS):
        seconds = timed(
            {
                len(table): jax_trainer(*our_step(), table, draw(kind, len(table), (8192,)), on)
                for table in (small, large)
            }
        )
        work = f"Adam step, 1000000 rows, {kind}, {path}"
        yield Row(work, seconds[len(large)], "100000 rows", seconds[len(small)], at_most=2)


def temporaries(jitted, *args):
    return jitted.lower(*args).compile().memory_analysis().temp_size_in_bytes


def memory():
    def of_step(init, step):
        table = jax.ShapeDtypeStruct(NARROW, jnp.float32)
        return temporaries(step, table, jax.eval_shape(init, table), np.zeros(8192, np.int32))

    args = jax.ShapeDtypeStruct(WIDE, jnp.float32), np.zeros((4096, 32), np.int32)
    dense, gathered = of_step(*dense_step()), temporaries(jax.jit(lambda t, i: t[i].sum(1)), *args)
    for path, on in PATHS.items():
        with jgo.use_kernels(on):
            step, pooled = of_step(*our_step()), temporaries(jax.jit(jgo.bag), *args)
        work = f"temporaries of the Adam step, 1000000×64, {path}"
        yield Row(work, step, "dense optax", dense, "B", under=math.prod(NARROW) * 4 / 10)
        work = f"temporaries of the bag, width 768, {path}"
        yield Row(work, pooled, "take-and-sum", gathered, "B", under=gathered / 10)


def sent_bytes(step, init, mesh):
    """Bytes that one device sends in a step, under the ring algorithm."""
    placed = lambda x: jax.ShapeDtypeStruct(
        x.shape, x.dtype, sharding=jax.NamedSharding(mesh, jax.P())
    )
    table = placed(jax.ShapeDtypeStruct(NARROW, jnp.float32))
    ids = jax.device_put(np.zeros(8192, np.int32), jax.NamedSharding(mesh, jax.P("data")))
    text = (
        step.lower(table, jax.tree.map(placed, jax.eval_shape(init, table)), ids)
        .compile()
        .as_text()
    )
    return sum(sharded.collectives(text, mesh.size))


def traffic():
    if jax.device_count() < 8:
        # The device count is fixed when JAX starts, and eight would disturb the timings.
        env = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
        table = subprocess.check_output([sys.executable, __file__, "traffic"], env=env, text=True)
        print(*table.splitlines()[2:], sep="\n")
        return
    mesh = jax.make_mesh((8,), ("data",), (jax.sharding.AxisType.Auto,))
    ours, dense = (sent_bytes(step, init, mesh) for init, step in (our_step(), dense_step()))
    work = "bytes sent by each of 8 devices, data-parallel Adam step, 1000000×64"
    yield Row(work, ours, "dense optax", dense, "B", at_least=100)


def indexing():
    table, take = make_table(NARROW), lambda t, i: jnp.take(t, i, axis=0)
    chain = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3))
    steps = {
        "lookup": our_step(),
        "table[ids]": our_step(lambda t, i: t[i], True),
        "jnp.take": our_step(take, True),
        "optax": our_step(take, True, jgo.optim.from_optax(optax.adam(1e-3))),
        "clipped lookup": our_step(opt=jgo.optim.adam(1e-3, clip_norm=1.0)),
        "clipped optax": our_step(take, True, jgo.optim.from_optax(chain)),
    }
    for kind in DRAWS:
        batches = draw(kind, NARROW[0], (8192,))
        seconds = timed({name: jax_trainer(*step, table, batches) for name, step in steps.items()})
        for name in ("table[ids]", "jnp.take"):
            work = f"Adam step with indexing=True, {name}, {kind}"
            yield Row(work, seconds[name], "lookup", seconds["lookup"], at_most=1.2)
        work = f"the same with optax's Adam, {kind}"
        yield Row(work, seconds["optax"], "lookup", seconds["lookup"], at_most=1.2)
        work = f"the same with optax's clipping and Adam, {kind}"
        for peer, target in (("clipped lookup", 1.2), ("lookup", None)):
            yield Row(work, seconds["clipped optax"], peer, seconds[peer], at_most=target)


def bag_widths():
    """Cached ids are one batch again and again; the others cycle through 32."""
    if not torch:
        return
    theirs = lambda ids, weight: torch.nn.functional.embedding_bag(ids, weight, mode="sum")
    rows = 500_000
    uniform, zipf = (draw(kind, rows, (3000, 24)) for kind in DRAWS)
    # These stream through the table, and so show what the memory's bandwidth allows.
    in_order = np.arange(uniform.size, dtype=np.int32).reshape(uniform.shape) % rows
    for width in (16, 32, 40, 50, 64, 100, 128, 160, 200, 256):
        table = make_table((rows, width))
        on_device = jnp.array(table)
        for kind, batches in {"uniform": uniform, "Zipf": zipf, "Zipf, cached": zipf[:1]}.items():
            calls = {"C++": jax_read(jgo.bag, on_device, batches)}
            calls["torch"] = torch_read(theirs, table, batches)
            if kind == "uniform":
                calls["in order"] = jax_read(jgo.bag, on_device, in_order)
            seconds = timed(calls, dict.fromkeys(calls, 30), rounds=5)
            work = f"bag 3000×24, width {width}, {kind}"
            yield Row(work, seconds["C++"], "torch", seconds["torch"], at_least=1.3)
            if kind == "uniform":
                # A row that is read alone costs every cache line that it reaches into.
                starts = np.arange(16) * width * 4 % 64
                lines = np.ceil((starts + width * 4) / 64).mean()
                streamed = seconds["in order"] * lines * 64 / (width * 4)
                yield Row(work, seconds["C++"], "its lines in order", streamed, at_least=0.8)
    one_bag = zipf[:1, :1]
    calls = {"C++": jax_read(jgo.bag, on_device, one_bag)}
    seconds = timed(calls | {"torch": torch_read(theirs, table, one_bag)})
    yield Row("one bag of 24 ids, the cost of a call", seconds["C++"], "torch", seconds["torch"])


def quantized():
    if not torch:
        return
    table, ops = make_table((10**6, 128)), torch.ops.quantized
    offsets = torch.arange(0, 4096 * 32, 32, dtype=torch.int32)
    for bits, name in ((8, "byte"), (4, "4bit")):
        ours = jgo.quantize(table, bits)
        packed = getattr(ops, f"embedding_bag_{name}_prepack")(torch.from_numpy(table))
        pool = getattr(ops, f"embedding_bag_{name}_rowwise_offsets")
        theirs = lambda ids, weight, pool=pool: pool(weight, ids.ravel(), offsets)
        for kind in DRAWS:
            batches = draw(kind, len(table), (4096, 32))
            calls = {"C++": jax_read(jgo.bag, ours, batches)}
            calls["torch"] = torch_read(theirs, packed.numpy(), batches)
            seconds = timed(calls)
            work, target = f"{bits}-bit bag 4096×32, width 128, {kind}", 1 if bits == 8 else None
            yield Row(work, seconds["C++"], "torch", seconds["torch"], at_least=target)


def torch_dlrm(embed, step_tables):
    """A step of the same model, given how its tables are read and updated."""
    head = [torch.tensor(np.asarray(w), requires_grad=True) for w in sharded.dlrm_head()]
    opt = torch.optim.Adagrad(head, lr=0.01)

    def call():
        opt.zero_grad()
        torch.nn.functional.softplus((embed() @ head[0]).relu() @ head[1]).mean().backward()
        opt.step()
        step_tables()

    return call


def torch_tables(batches):
    layers = torch.nn.ModuleList(
        torch.nn.EmbeddingBag(rows, sharded.DLRM_WIDTH, mode="sum", sparse=True)
        for rows in sharded.DLRM_ROWS
    )
    opt = torch.optim.Adagrad(layers.parameters(), lr=0.01)
    to_huge_pages(*layers.parameters(), *(state["sum"] for state in opt.state.values()))
    ids = itertools.cycle([torch.tensor(batch).long() for batch in batches])
    torch.sparse.check_sparse_tensor_invariants.disable()
    embed = lambda: torch.cat([layer(i) for layer, i in zip(layers, next(ids), strict=True)], 1)
    return torch_dlrm(embed, lambda: (opt.step(), opt.zero_grad()))


def fbgemm_tables(batches):
    """FBGEMM's fused CPU kernels, or None if they are not installed for this torch."""
    try:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
    except (ImportError, OSError):
        return None
    place = tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU
    layer = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, sharded.DLRM_WIDTH, *place) for rows in sharded.DLRM_ROWS],
        optimizer=tbe.OptimType.EXACT_ADAGRAD,
        learning_rate=0.01,
    )
    to_huge_pages(layer.weights_host, layer.momentum1_host)
    ids = itertools.cycle([torch.tensor(batch).long().ravel() for batch in batches])
    offsets = torch.arange(0, batches[0].size + 1, batches.shape[-1])
    return torch_dlrm(lambda: layer(next(ids), offsets), lambda: None)


def dense_layer(opt):
    """The part of our step that is not the tables': the head's update, and its input's gradient."""
    head = sharded.dlrm_head()
    args = head, opt.init(head), jnp.asarray(make_table((2048, len(head[0]))))

    @jax.jit
    def step(head, state, features):
        value, (grads, back) = jax.value_and_grad(sharded.head_loss, (0, 1))(head, features)
        return opt.step(head, grads, state), value, back

    return lambda: jax.block_until_ready(step(*args))


def dlrm():
    if not torch:
        return
    opt = jgo.optim.adagrad(0.01)
    step = sharded.training_step(lambda p, ids: sharded.dlrm_loss(p[1], p[0](ids)), opt)
    step = jax.jit(step, donate_argnums=(0, 1))
    for length in (1, 4):
        batches = np.stack([draw("Zipf", rows, (2048, length)) for rows in sharded.DLRM_ROWS], 1)
        params = sharded.dlrm_tables(), sharded.dlrm_head()
        carry = [params, opt.init(params)]
        by_name = lambda batch: dict(zip(sharded.DLRM_NAMES, map(jnp.asarray, batch), strict=True))
        ids = itertools.cycle([*map(by_name, batches)])

        def ours(carry=carry, ids=ids):
            *carry[:], _ = jax.block_until_ready(step(*carry, next(ids)))

        calls = {"C++": ours, "torch": torch_tables(batches), "FBGEMM": fbgemm_tables(batches)}
        calls = {name: call for name, call in calls.items() if call} | {"dense": dense_layer(opt)}
        seconds = timed(calls, dict.fromkeys(calls, 9))
        work = f"26-table Adagrad step, 2048×{length} Zipf ids a table"
        yield from rows_for(work, seconds, {("C++", "torch"): 3, ("C++", "FBGEMM"): None})
        yield Row("of which the dense layer, in JAX", seconds["dense"])


def graph():
    """Each of 100,000 nodes sums 64 features over its incoming edges, of which there are a million."""
    nodes, edges = 100_000, 1_000_000
    receivers = np.sort(rng.integers(0, nodes, edges, np.int32))
    senders, degrees = (
        rng.integers(0, nodes, edges, np.int32),
        np.bincount(receivers, minlength=nodes),
    )
    features, senders, receivers, degrees = jax.device_put(
        (make_table((nodes, 64)), senders, receivers, degrees)
    )
    ways = {
        "C++": lambda x, s, r, d: jgo.bag(x, s, lengths=d),
        "segment_sum": lambda x, s, r, d: jax.ops.segment_sum(
            x[s], r, nodes, indices_are_sorted=True
        ),
    }
    with_gradient = lambda fn: jax.grad(lambda *args: loss(fn(*args)))
    for work, transform in (("forward", lambda fn: fn), ("with its gradient", with_gradient)):
        run = lambda fn: fn(features, senders, receivers, degrees).block_until_ready()
        calls = {name: functools.partial(run, jax.jit(transform(fn))) for name, fn in ways.items()}
        seconds = timed(calls, dict.fromkeys(calls, 3), rounds=3)
        yield from rows_for(f"message passing, {work}", seconds, {("C++", "segment_sum"): None})


def on_devices(count, name):
    env = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count)}
    return json.loads(subprocess.check_output([sys.executable, sharded.__file__, name], env=env))


def exchange():
    for work, (few, many) in on_devices(32, "scaling").items():
        for cost in ("temporaries", "sent"):
            # Long bags go to every device, so their traffic grows with the mesh.
            target = None if cost == "sent" and work.startswith("bag of 64") else 2
            label = f"{work}: {cost}, 32 devices"
            yield Row(label, many[cost], "4 devices", few[cost], "B", at_most=target)


def many_tables():
    separate = on_devices(8, "separate")
    for work, ours in on_devices(8, "tables").items():
        for cost, unit in (("collectives", ""), ("seconds", "s")):
            label = f"26 tables on 8 devices, {work}: {'time to compile' if unit else cost}"
            target = {"at_least": 5} if unit else {"under": 13}
            yield Row(
                label, ours[cost], "a bag for each table", separate[work][cost], unit, **target
            )


def compiled_for_h100():
    """XLA's own figures, which need no GPU. `h100_jax_gather_ops.py` says what to install."""
    if not h100.PLUGIN.exists():
        return
    command = [sys.executable, h100.__file__]
    found = json.loads(subprocess.check_output(command))
    dense = found["variants"].pop("dense Adam")
    for name, ours in (found["steps"] | found["variants"]).items():
        target = {} if "ten times" in name else {"under": 50e6}
        work = f"H100, {name}: temporaries"
        yield Row(work, ours["temporaries"], "dense Adam", dense["temporaries"], "B", **target)
    for name, ours in found["steps"].items():
        work = f"H100, {name}: bytes moved in {ours['launches']} launches"
        yield Row(work, ours["moved"], "its rows and slots", ours["needed"], "B", at_most=2)
    (_, ours), (peer, theirs) = found["forward"].items()
    yield Row("H100, bag: launches", ours["launches"], peer, theirs["launches"], "", at_most=1)
    # Ours also reads the two floats that mark a bad id.
    yield Row("H100, bag: moved", ours["moved"], peer, theirs["moved"], "B", at_most=1.001)
    sent, work = found["exchange"], "8 H100s, bags of 64: sent in the backward pass"
    yield Row(work, sent["backward"], "forward", sent["forward"], "B", at_most=1.5)


def gpu():
    """Times on a real GPU. All other groups run on the CPU."""
    device = jax.devices()[0]
    if device.platform != "gpu":
        return
    table, batches = make_table((10**6, 128)), draw("uniform", 10**6, (8192, 32))
    plain = lambda table, ids: table[ids].sum(1)
    with jax.default_device(device):
        steps = {
            "ours": jax_trainer(*our_step(jgo.bag), table, batches),
            "dense optax": jax_trainer(*dense_step(plain), table, batches),
        }
        on_device = jnp.array(table)
        reads = {"ours": jax_read(jgo.bag, on_device, batches)}
        reads["table[ids].sum(1)"] = jax_read(plain, on_device, batches)
        if torch and torch.cuda.is_available():
            steps["torch"], reads["torch"] = torch_on_gpu(table, batches)
        targets = {("ours", "dense optax"): None, ("ours", "torch"): 2}
        yield from rows_for(f"{device.device_kind}: Adam step on bags", timed(steps), targets)
        targets = {("ours", "table[ids].sum(1)"): 1, ("ours", "torch"): None}
        yield from rows_for(f"{device.device_kind}: bag", timed(reads), targets)


def torch_on_gpu(table, batches):
    """A training step and a read of bags, each of which waits for the GPU."""
    weight = torch.tensor(table, device="cuda")
    layer = torch.nn.EmbeddingBag.from_pretrained(weight, freeze=False, mode="sum", sparse=True)
    opt = torch.optim.SparseAdam(layer.parameters(), lr=1e-3)
    ids = itertools.cycle(torch.tensor(batches, device="cuda").long())
    torch.sparse.check_sparse_tensor_invariants.disable()

    def step():
        opt.zero_grad()
        loss(layer(next(ids))).backward()
        opt.step()
        torch.cuda.synchronize()

    def read():
        with torch.no_grad():
            layer(next(ids))
        torch.cuda.synchronize()

    return step, read


if __name__ == "__main__":
    # JAX would take most of a GPU's memory at once, and leave torch none.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax.config.update("jax_default_device", jax.devices("cpu")[0])
    if not (info := jgo.kernel_info()).active:
        sys.exit(f"These benchmarks need the C++ kernels, but the package uses {info}.")
    main(
        adam,
        adam_wide,
        hash_grid,
        indexing,
        lookup,
        bag,
        bag_widths,
        other_shapes,
        quantized,
        dlrm,
        graph,
        scaling,
        memory,
        traffic,
        exchange,
        many_tables,
        compiled_for_h100,
        gpu,
    )
