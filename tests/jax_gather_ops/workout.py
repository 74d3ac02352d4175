"""Runs every kernel on hostile ids. As a script, it saves the results to the file named."""

import sys

import jax
import jax.numpy as jnp
import jax_gather_ops as jgo
import numpy as np
import optax

ROWS = 37
# The first is large enough for several threads; the widths leave every size of remainder.
SHAPES = [("float32", 287, 2000), ("bfloat16", 19, 40), ("float16", 1, 40), ("float64", 35, 40)]
OPTIMISERS = [
    jgo.optim.sgd(0.1),
    jgo.optim.sgd(0.1, momentum=0.9, nesterov=True),
    jgo.optim.adagrad(0.1),
    jgo.optim.rowwise_adagrad(0.1),
    jgo.optim.ftrl(0.1, l1=0.1),
    jgo.optim.from_optax(optax.amsgrad(0.1), lazy=True),
    jgo.optim.adamw(0.1, stochastic_rounding=False),
]


def exercise(table, ids, rows, offsets):
    grad = jgo.RowGrad(ids, rows, ROWS)
    outs = [
        jgo.lookup(table, ids),
        jgo.bag(table, ids.reshape(-1, 2), weights=rows[:, 0].reshape(-1, 2)),
        jgo.bag(table, ids, offsets=np.array([0, 0, 7, len(ids)]), mode="zero"),
        grad.coalesce().ids,
        grad.coalesce().rows,
    ]
    optimisers = OPTIMISERS if table.dtype == jnp.float32 else OPTIMISERS[-1:]
    outs += [opt.step(table, grad, opt.init(table))[0] for opt in optimisers]
    bags = jgo.sparse_grad(
        lambda t: jgo.bag(t, ids, weights=rows[:, 0], offsets=[0, 7], mode="zero").sum()
    )
    plain = jgo.optim.sgd(1.0, stochastic_rounding=False)
    outs.append(plain.step(table, bags(table), plain.init(table))[0])
    rounding = jgo.optim.sgd(2.0**-7, stochastic_rounding=True)
    outs.append(rounding.step(table, grad, rounding.init(table))[0])
    # Whole numbers that span the codes, so that decoding them is exact too.
    ends = jnp.broadcast_to(jnp.array([0, 15], table.dtype), (ROWS, 2))
    codes = jnp.concatenate([jnp.abs(table) * 8, ends], 1).astype(jnp.float32)
    small = [jgo.quantize(codes * 17), jgo.quantize(codes, bits=4)]
    outs += [jgo.bag(q, ids.reshape(-1, 2)) for q in small]
    unspecified = [jgo.bag(t, ids, offsets=offsets, mode="unchecked") for t in (table, *small)]
    return outs, unspecified


def results():
    rng, outs = np.random.default_rng(0), []
    hostile = np.array([-1, ROWS, ROWS + 1, -(2**31), 2**31 - 1, 0, ROWS - 1], np.int32)
    with jax.enable_x64():
        for dtype, width, count in SHAPES:
            # Eighths, so that sums are exact in any order.
            draw = lambda n, d=dtype, w=width: jnp.array(rng.integers(-9, 9, (n, w)) / 8, d)
            ids = np.append(rng.integers(0, ROWS, count - len(hostile), np.int32), hostile)
            outs += jax.jit(exercise)(draw(ROWS), ids, draw(count), hostile)[0]
    return [np.asarray(out).astype(float) for out in outs]


if __name__ == "__main__":
    np.savez(sys.argv[1], *results())
    print(jax.__version__, jgo.kernel_info(), jgo.__file__)
