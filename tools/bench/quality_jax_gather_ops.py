"""The test error of sparse training, beside dense optax, on three made-up tasks.

An exact replay is the best that any method can do while reads are stale: it runs dense optax, but
shows the model each row as it was when it last had a gradient.
"""

import jax
import jax.numpy as jnp
import jax_gather_ops as jgo
import numpy as np
import optax

TRAIN, TEST, STEPS, BATCH = 100_000, 20_000, 1500, 256
COUNT = TRAIN + TEST


def zipf(rng, rows, *shape):
    return (rng.zipf(1.15, shape) - 1) % rows


def clicks(rng):
    """Logistic regression on 12 features out of 30,000."""
    ids, truth = zipf(rng, 30_000, COUNT, 12), rng.normal(size=30_000) / 2
    labels = (rng.logistic(size=COUNT) < truth[ids].sum(1)).astype(np.float32)
    loss = lambda p, rows, y: optax.sigmoid_binary_cross_entropy(rows.sum((1, 2)), y).mean()
    return {"table": np.zeros((30_000, 1))}, ids, labels, loss, 0.5


def topics(rng):
    """A mean of 8 word vectors and a dense layer pick one of 10 topics."""
    ids, truth = zipf(rng, 10_000, COUNT, 8), rng.normal(size=(10_000, 10))
    labels = (truth[ids].sum(1) + rng.gumbel(size=(COUNT, 10))).argmax(1)
    params = {"table": rng.normal(size=(10_000, 16)) / 4, "head": rng.normal(size=(16, 10)) / 4}
    entropy = optax.softmax_cross_entropy_with_integer_labels
    loss = lambda p, rows, y: entropy(rows.mean(1) @ p["head"], y).mean()
    return params, ids, labels, loss, 0.5


def interactions(rng):
    """A factorisation machine on three fields of 3,000 values."""

    def score(rows):
        return ((rows.sum(1) ** 2 - (rows**2).sum(1)) / 2).sum(1)

    ids = zipf(rng, 3000, COUNT, 3) + np.arange(3) * 3000
    labels = score(rng.normal(size=(9000, 3))[ids] / 2) + rng.normal(size=COUNT) / 4
    loss = lambda p, rows, y: ((score(rows) - y) ** 2).mean()
    return {"table": rng.normal(size=(9000, 8)) / 8}, ids, labels, loss, 0.1


def rules(rate):
    return {
        "AdamW": optax.adamw(optax.cosine_decay_schedule(0.02, STEPS), weight_decay=0.1),
        "Adam": optax.adam(0.01),
        "momentum": optax.sgd(rate, momentum=0.9),
        "decay": optax.chain(optax.add_decayed_weights(1e-4), optax.sgd(5 * rate)),
    }


def errors(task):
    """For each rule, the test loss of each way to train, and of the model before training."""
    rng = np.random.default_rng(1)
    start, ids, labels, of_rows, rate = task(rng)
    start, ids, labels = jax.tree.map(jnp.asarray, (start, ids, labels))
    batches = rng.integers(0, TRAIN, (STEPS, BATCH))
    loss = lambda p, i: of_rows(p, jgo.lookup(p["table"], ids[i]), labels[i])

    def ours(tx, lazy):
        opt = jgo.optim.from_optax(tx, lazy=lazy)
        step = lambda c, i: (opt.step(c[0], jgo.sparse_grad(loss)(c[0], i), c[1]), None)
        return opt.flush(*jax.lax.scan(step, (start, opt.init(start)), batches)[0])[0]

    def dense(tx, stale):
        def step(carry, i):
            params, seen, state = carry
            updates, state = tx.update(jax.grad(loss)(params | {"table": seen}, i), state, params)
            params = optax.apply_updates(params, updates)
            seen = seen.at[ids[i]].set(params["table"][ids[i]]) if stale else params["table"]
            return (params, seen, state), None

        return jax.lax.scan(step, (start, start["table"], tx.init(start)), batches)[0][0]

    for name, tx in rules(rate).items():
        trained = {
            "dense": dense(tx, False),
            "ours": ours(tx, False),
            "exact replay": dense(tx, True),
            "lazy": ours(tx, True),
            "untrained": start,
        }
        yield name, {way: float(loss(p, np.arange(TRAIN, COUNT))) for way, p in trained.items()}


if __name__ == "__main__":
    print("| task | rule | dense | ours | exact replay | lazy | untrained |\n" + "|---" * 7 + "|")
    for task in (clicks, topics, interactions):
        for name, found in errors(task):
            cells = [f"{x:.3f} ({x / found['dense'] - 1:+.1%})" for x in found.values()]
            cells[0], cells[-1] = f"{found['dense']:.3f}", f"{found['untrained']:.3f}"
            print(f"| {task.__name__} | {name} | " + " | ".join(cells) + " |", flush=True)
