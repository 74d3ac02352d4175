"""Programs whose peak memory is compared with XLA's for an H100. Each makes a function and its arguments.

The rules for memory were written with `STUDIED` in view. `HELD_OUT` only scores them.
"""

import functools

import diffrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import P, lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from op_cost import networks as nets
from op_cost import programs
from op_cost.networks import BF16
from op_cost.programs import cross_entropy, f32

CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
MOMENTUM = optax.sgd(0.1, momentum=0.9)


def ints(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def squared_error(result, target):
    return jnp.square(result - target).mean()


def variables(model, *inputs):
    return jax.eval_shape(model.init, jax.random.key(0), *inputs)


def donating(step, args):
    return jax.jit(step, donate_argnums=(0, 1)), args


def train(model, inputs, target, optimiser=None):
    """A step that fits a network to labels, or to an array of floats."""
    error = cross_entropy if target.dtype == jnp.int32 else squared_error

    def loss(params, target, *inputs):
        rngs = {"dropout": jax.random.key(0)}
        result, _ = model.apply({"params": params}, *inputs, rngs=rngs, mutable=["batch_stats"])
        return error(result, target)

    params = variables(model, *inputs)["params"]
    return donating(*programs.train_step(loss, params, (target, *inputs), optimiser))


def infer(model, *inputs):
    return model.apply, (variables(model, *inputs), *inputs)


def language(model, batch, length, optimiser=None):
    return train(model, [ints(batch, length)], ints(batch, length), optimiser)


def vision(model, batch, side=224, optimiser=None):
    return train(model, [f32(batch, side, side, 3)], ints(batch), optimiser)


def denoise(model, *shape, optimiser=None):
    return train(model, [f32(*shape), f32(shape[0])], f32(*shape), optimiser)


def graph(kind, nodes, edges):
    return train(nets.GraphNetwork(kind), [f32(nodes, 64), ints(edges), ints(edges)], ints(nodes))


def plain(model, style, *sizes):
    return donating(*programs.train_step(*model(style, *sizes)))


def split(program, weights):
    """A train step on 8 devices, which share the batch. With `weights` they share those too."""
    step, (params, state, batch) = program
    mesh = AbstractMesh((8,), ("data",), (AxisType.Auto,))

    def placed(x, axis):
        spec = P() if axis is None else P(*[None] * axis, "data")
        return x.update(sharding=NamedSharding(mesh, spec))

    def stored(x):
        return placed(x, x.shape.index(max(x.shape)) if weights and x.ndim > 1 else None)

    batch = jax.tree.map(lambda x: placed(x, 0), batch)
    return step, (*jax.tree.map(stored, (params, state)), batch)


def sample(model, *shape):
    def denoised(params, x):
        def step(x, time):
            return x - 0.02 * model.apply(params, x, jnp.full(len(x), time)), None

        return lax.scan(step, x, jnp.linspace(1, 0, 50))[0]

    return denoised, (variables(model, f32(*shape), f32(shape[0])), f32(*shape))


def decode(batch=32, length=4096, heads=16, depth=4):
    def step(params, cache, x, at):
        updated = []
        for layer, (keys, values) in zip(params, cache, strict=True):
            q, k, v = jnp.split((x @ layer["qkv"]).reshape(batch, 1, 3 * heads, 128), 3, 2)
            keys = lax.dynamic_update_slice_in_dim(keys, k, at, 1)
            values = lax.dynamic_update_slice_in_dim(values, v, at, 1)
            y = jax.nn.dot_product_attention(q, keys, values, mask=jnp.arange(length) <= at)
            x += y.reshape(x.shape) @ layer["out"]
            updated.append((keys, values))
        return x, updated

    half, width = functools.partial(jax.ShapeDtypeStruct, dtype=BF16), 128 * heads
    params = [{"qkv": half((width, 3 * width)), "out": half((width, width))}] * depth
    cache = [(half((batch, length, heads, 128)),) * 2] * depth
    return jax.jit(step, donate_argnums=1), (params, cache, half((batch, width)), ints())


def runge_kutta(field, y, dt):
    a = field(y)
    b = field(y + dt / 2 * a)
    c = field(y + dt / 2 * b)
    return y + dt / 6 * (a + 2 * b + 2 * c + field(y + dt * c))


def neural_ode(solve, batch):
    model = nets.Mlp((512, 512, 64), nn.tanh)

    def loss(params, start, end):
        return squared_error(solve(functools.partial(model.apply, params), start), end)

    y = f32(batch, 64)
    return donating(*programs.train_step(loss, variables(model, y), (y, y)))


def fixed_steps(field, y):
    return lax.scan(lambda y, _: (runge_kutta(field, y, 0.05), None), y, length=20)[0]


def adaptive_steps(field, y):
    term, steps = diffrax.ODETerm(lambda t, y, _: field(y)), diffrax.PIDController(1e-3, 1e-6)
    options = {"stepsize_controller": steps, "max_steps": 256, "throw": False}
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, 0.1, y, **options).ys[0]


def laplacian(u):
    return sum(jnp.roll(u, step, axis) - u for step in (1, -1) for axis in range(u.ndim))


def wave_inversion(side=2048):
    def misfit(speed, start, seen):
        def step(state, _):
            old, now = state
            return (now, 2 * now - old + speed**2 * laplacian(now)), now[0]

        return squared_error(lax.scan(step, (start, start), length=100)[1], seen)

    return jax.grad(misfit), (f32(side, side), f32(side, side), f32(100, side))


def reaction_diffusion(side=384):
    def field(state):
        u, v = state
        return jnp.stack([laplacian(u) - u * v * v + 1 - u, laplacian(v) + u * v * v - v])

    def simulate(state):
        return lax.fori_loop(0, 100, lambda _, y: runge_kutta(field, y, 0.01), state)

    return simulate, (f32(2, side, side, side),)


def spectral_flow(side=8192):
    def simulate(vorticity):
        kx, ky = jnp.fft.fftfreq(side)[:, None], jnp.fft.rfftfreq(side)[None]

        def field(w):
            stream = w / (kx**2 + ky**2 + 1e-9)
            u, v, wx, wy = (jnp.fft.irfft2(1j * k * a) for a in (stream, w) for k in (kx, ky))
            return jnp.fft.rfft2(u * wy - v * wx) - 1e-3 * (kx**2 + ky**2) * w

        step = lambda _, w: w + 0.01 * field(w)
        return jnp.fft.irfft2(lax.fori_loop(0, 100, step, jnp.fft.rfft2(vorticity)))

    return simulate, (f32(side, side),)


def physics_informed(points=131072):
    model = nets.Mlp((256, 256, 256, 1), nn.tanh)

    def loss(params, x, source):
        curvature = jax.vmap(jax.hessian(lambda x: model.apply(params, x)[0]))(x)
        return squared_error(jnp.trace(curvature, axis1=1, axis2=2), source)

    params = variables(model, f32(2))
    return donating(*programs.train_step(loss, params, (f32(points, 2), f32(points))))


def poisson(side=512):
    return lambda b: jax.scipy.sparse.linalg.cg(laplacian, b, maxiter=100)[0], (f32(*[side] * 3),)


def operator_network(functions=16384, points=16384):
    branch, trunk = nets.Mlp((512, 512, 256), nn.tanh), nets.Mlp((512, 512, 256), nn.tanh)

    def loss(params, inputs, places, values):
        return squared_error(
            branch.apply(params[0], inputs) @ trunk.apply(params[1], places).T, values
        )

    batch = f32(functions, 256), f32(points, 2), f32(functions, points)
    params = variables(branch, batch[0]), variables(trunk, batch[1])
    return donating(*programs.train_step(loss, params, batch))


def shallow_water(side=8192):
    def difference(u, axis):
        return jnp.roll(u, -1, axis) - jnp.roll(u, 1, axis)

    def step(_, state):
        h, u, v = state
        h -= 0.01 * (difference(h * u, 0) + difference(h * v, 1))
        u -= 0.01 * (u * difference(u, 0) + v * difference(u, 1) + difference(h, 0))
        v -= 0.01 * (u * difference(v, 0) + v * difference(v, 1) + difference(h, 1))
        return h, u, v

    return lambda state: lax.fori_loop(0, 100, step, state), ((f32(side, side),) * 3,)


def noisy_steps(field, y):
    @jax.checkpoint
    def step(y, key):
        return y + 0.01 * field(y) + 0.1 * jax.random.normal(key, y.shape), None

    return lax.scan(step, y, jax.random.split(jax.random.key(0), 100))[0]


SCANNED = {"scan": True, "remat": True}
STUDIED = {
    "MLP": lambda: plain(programs.mlp, "unrolled", 32768, 2048),
    "MLP, scanned": lambda: plain(programs.mlp, "scanned", 32768, 2048),
    "CNN, rematerialised": lambda: plain(programs.cnn, "rematerialised", 128, 128, 64),
    "CNN, scanned": lambda: plain(programs.cnn, "scanned", 128, 128, 64),
    **{
        f"transformer, {style}": functools.partial(
            plain, programs.transformer, style, 16, 1024, 1024, 16
        )
        for style in programs.STYLES
    },
    "Llama": lambda: language(nets.Llama(), 8, 2048),
    "Llama, scanned and rematerialised": lambda: language(nets.Llama(2048, 8, **SCANNED), 4, 2048),
    "Llama, prefill": lambda: infer(nets.Llama(), ints(8, 2048)),
    "BERT with dropout": lambda: language(nets.Encoder(30522, dropout=0.1), 32, 512, CLIPPED),
    "LSTM": lambda: language(nets.Recurrent(nn.OptimizedLSTMCell), 128, 256),
    "ResNet": lambda: vision(nets.ResNet(), 128, optimiser=MOMENTUM),
    "ViT, bfloat16": lambda: vision(nets.Encoder(1000, dtype=BF16), 256),
    "VGG, inference": lambda: infer(nets.Vgg(), f32(128, 224, 224, 3)),
    "U-Net": lambda: denoise(nets.UNet(), 64, 64, 64, 3),
    "U-Net, sampling": lambda: sample(nets.UNet(dtype=BF16), 64, 128, 128, 3),
    "graph convolution": lambda: graph("convolution", 500_000, 4_000_000),
    "message passing": lambda: graph("messages", 100_000, 1_000_000),
    "neural ODE, fixed steps": lambda: neural_ode(fixed_steps, 8192),
    "physics-informed network": physics_informed,
    "reaction and diffusion": reaction_diffusion,
    "spectral flow": spectral_flow,
    "Llama, FSDP on 8": lambda: split(language(nets.Llama(2048), 32, 1024), weights=True),
    "ResNet, data-parallel on 8": lambda: split(vision(nets.ResNet(), 512), weights=False),
    "Llama, wide, clipped": lambda: language(nets.Llama(4096, 2, 128256), 2, 1024, CLIPPED),
    "Llama, rematerialised": lambda: language(nets.Llama(1536, 6, remat=True), 4, 4096),
    "Llama, scanned": lambda: language(nets.Llama(1024, 12, 8192, scan=True), 16, 512),
    "mixture of experts": lambda: language(nets.Llama(experts=8), 16, 1024),
    "decoding with a cache": decode,
    "BERT, inference": lambda: infer(nets.Encoder(2048, 1024, dtype=BF16), ints(256, 512)),
    "GRU": lambda: language(nets.Recurrent(nn.GRUCell), 64, 512, MOMENTUM),
    "ResNet, bfloat16": lambda: vision(nets.ResNet((1, 2, 3, 2), BF16), 256, 160),
    "ConvNeXt": lambda: vision(nets.ConvNeXt(), 128, optimiser=CLIPPED),
    "MLP-Mixer": lambda: vision(nets.Mixer(), 256),
    "VGG": lambda: vision(nets.Vgg(), 64, optimiser=MOMENTUM),
    "diffusion transformer": lambda: denoise(nets.DiffusionTransformer(), 128, 32, 32, 4),
    "diffusion transformer, sampling": lambda: sample(nets.DiffusionTransformer(), 64, 64, 64, 4),
    "U-Net, bfloat16": lambda: denoise(nets.UNet((128, 256), BF16), 32, 64, 64, 4),
    "autoencoder": lambda: train(nets.Autoencoder(), [f32(64, 256, 256, 3)], f32(64, 256, 256, 3)),
    "graph attention": lambda: graph("attention", 200_000, 2_000_000),
    "continuous filters": lambda: graph("filters", 50_000, 1_500_000),
    "neural ODE, diffrax": lambda: neural_ode(adaptive_steps, 32768),
    "Fourier operator": lambda: train(
        nets.FourierOperator(), [f32(32, 256, 256, 3)], f32(32, 256, 256, 1)
    ),
    "wave inversion": wave_inversion,
    "conjugate gradients": poisson,
    "Llama, scanned, FSDP on 8": lambda: split(
        language(nets.Llama(2048, 8, **SCANNED), 32, 2048), weights=True
    ),
    "ViT, FSDP on 8": lambda: split(vision(nets.Encoder(1000, 1024), 1024), weights=True),
    "U-Net, data-parallel on 8": lambda: split(denoise(nets.UNet(), 256, 64, 64, 3), weights=False),
}
HELD_OUT = {
    "translator": lambda: train(nets.Translator(), [ints(64, 256)] * 2, ints(64, 256)),
    "WaveNet": lambda: language(nets.WaveNet(), 16, 16384),
    "Llama, deep and narrow": lambda: language(nets.Llama(512, 8, 16000), 64, 256, MOMENTUM),
    "experts, scanned and rematerialised": lambda: language(
        nets.Llama(1536, 6, experts=4, **SCANNED), 8, 1024, CLIPPED
    ),
    "experts, prefill": lambda: infer(nets.Llama(2048, 2, 4096, experts=16), ints(4, 4096)),
    "BERT, bfloat16": lambda: language(nets.Encoder(8192, 1024, 3, 0.1, BF16), 128, 128),
    "DenseNet": lambda: vision(nets.DenseNet(), 256, optimiser=MOMENTUM),
    "MobileNet": lambda: vision(nets.MobileNet(), 128),
    "ViT, large images": lambda: vision(nets.Encoder(100, 384, 3), 32, 512, CLIPPED),
    "ConvNeXt, inference": lambda: infer(nets.ConvNeXt(), f32(256, 256, 256, 3)),
    "U-Net, wide": lambda: denoise(nets.UNet((192, 384)), 64, 32, 32, 8, optimiser=CLIPPED),
    "U-Net, sampling in float32": lambda: sample(nets.UNet((96, 192)), 128, 64, 64, 4),
    "diffusion transformer, long": lambda: denoise(nets.DiffusionTransformer(), 16, 64, 64, 16),
    "GraphSAGE": lambda: train(
        nets.GraphSage(), [f32(400_000, 100), *[ints(5_000_000)] * 2], ints(400_000)
    ),
    "point cloud": lambda: train(nets.PointNet(), [f32(64, 2048, 3), ints(64, 2048, 20)], ints(64)),
    "message passing, inference": lambda: infer(
        nets.GraphNetwork("messages"), f32(300_000, 64), *[ints(2_000_000)] * 2
    ),
    "operator network": operator_network,
    "shallow water": shallow_water,
    "neural SDE": lambda: neural_ode(noisy_steps, 65536),
    "translator, FSDP on 8": lambda: split(
        train(nets.Translator(), [ints(512, 256)] * 2, ints(512, 256)), weights=True
    ),
    "MLP-Mixer, data-parallel on 8": lambda: split(vision(nets.Mixer(), 1024), weights=False),
    "diffusion transformer, FSDP on 8": lambda: split(
        denoise(nets.DiffusionTransformer(), 512, 32, 32, 8), weights=True
    ),
}
