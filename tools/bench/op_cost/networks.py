"""Ordinary flax networks of several fields, written with no regard to the tracer."""

import flax.linen as nn
import jax
import jax.numpy as jnp

BF16 = jnp.bfloat16


def rotate(x):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    a, b, sin, cos = *jnp.split(x, 2, -1), jnp.sin(angles), jnp.cos(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


class LlamaBlock(nn.Module):
    heads: int
    experts: int = 0

    @nn.compact
    def __call__(self, x, _=None):
        def dense(features, **options):
            return nn.DenseGeneral(features, use_bias=False, dtype=BF16, **options)

        width, y = x.shape[-1], nn.RMSNorm(dtype=BF16)(x)
        q, k, v = (dense((self.heads // n, width // self.heads))(y) for n in (1, 4, 4))
        y = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x = x + dense(width, axis=(-2, -1))(y)
        y = nn.RMSNorm(dtype=BF16)(x)
        if not self.experts:
            return x + dense(width)(nn.silu(dense(3 * width)(y)) * dense(3 * width)(y)), None
        gates = nn.softmax(nn.Dense(self.experts)(y))
        chosen = nn.one_hot(gates.argmax(-1), self.experts, dtype=int)
        place = jnp.cumsum(chosen, 1) * chosen - 1
        dispatch = nn.one_hot(place, 2 * x.shape[1] // self.experts, dtype=BF16)
        y = jnp.einsum("btd,btec->ebcd", y, dispatch)
        y = nn.gelu(nn.Einsum((self.experts, width, 2 * width), "ebcd,edh->ebch", dtype=BF16)(y))
        y = nn.Einsum((self.experts, 2 * width, width), "ebch,ehd->ebcd", dtype=BF16)(y)
        return x + jnp.einsum("ebcd,btec->btd", y, dispatch * gates[..., None].astype(BF16)), None


class Llama(nn.Module):
    width: int = 1024
    depth: int = 4
    vocab: int = 32000
    experts: int = 0
    scan: bool = False
    remat: bool = False

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(self.vocab, self.width, dtype=BF16)(tokens)
        block = nn.remat(LlamaBlock, prevent_cse=not self.scan) if self.remat else LlamaBlock
        if self.scan:
            rngs = {"params": True}
            block = nn.scan(block, variable_axes={"params": 0}, split_rngs=rngs, length=self.depth)
        for _ in range(1 if self.scan else self.depth):
            x, _ = block(self.width // 128, self.experts)(x, None)
        logits = nn.Dense(self.vocab, use_bias=False, dtype=BF16)(nn.RMSNorm(dtype=BF16)(x))
        return logits.astype(jnp.float32)


class Encoder(nn.Module):
    """BERT's layers for tokens, and a vision transformer's for images."""

    outputs: int
    width: int = 768
    depth: int = 4
    dropout: float = 0.0
    dtype: type = jnp.float32

    @nn.compact
    def __call__(self, x):
        typed, image = {"dtype": self.dtype}, x.ndim == 4
        drop = nn.Dropout(self.dropout, deterministic=False)
        if image:
            x = nn.Conv(self.width, (16, 16), 16, **typed)(x).reshape(len(x), -1, self.width)
        else:
            x = nn.Embed(self.outputs, self.width, **typed)(x)
        x += self.param("positions", nn.initializers.zeros, x.shape[1:]).astype(x.dtype)
        for _ in range(self.depth):
            attention = nn.MultiHeadDotProductAttention(self.width // 64, **typed)
            x += drop(attention(nn.LayerNorm(**typed)(x)))
            y = nn.gelu(nn.Dense(4 * self.width, **typed)(nn.LayerNorm(**typed)(x)))
            x += drop(nn.Dense(self.width, **typed)(y))
        return nn.Dense(self.outputs)(x.mean(1) if image else x)


class Recurrent(nn.Module):
    cell: type

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(10000, 1024)(tokens)
        for _ in range(2):
            x = nn.RNN(self.cell(1024))(x)
        return nn.Dense(10000)(x)


class ResNet(nn.Module):
    stages: tuple = (2, 2, 2, 1)
    dtype: type = jnp.float32

    @nn.compact
    def __call__(self, x):
        def unit(x, features, size, stride=1):
            x = nn.Conv(features, (size, size), stride, use_bias=False, dtype=self.dtype)(x)
            return nn.BatchNorm(use_running_average=False, dtype=self.dtype)(x)

        x = nn.max_pool(nn.relu(unit(x, 64, 7, 2)), (3, 3), (2, 2), "SAME")
        for stage, blocks in enumerate(self.stages):
            for block in range(blocks):
                width, stride = 64 * 2**stage, 2 if stage and not block else 1
                y = nn.relu(unit(nn.relu(unit(x, width, 1)), width, 3, stride))
                x = nn.relu(unit(y, 4 * width, 1) + (x if block else unit(x, 4 * width, 1, stride)))
        return nn.Dense(1000)(x.mean((1, 2)))


class ConvNeXt(nn.Module):
    @nn.compact
    def __call__(self, x):
        for width, stride in ((96, 4), (192, 2), (384, 2)):
            x = nn.LayerNorm()(nn.Conv(width, (stride, stride), stride)(x))
            for _ in range(2):
                y = nn.LayerNorm()(nn.Conv(width, (7, 7), feature_group_count=width)(x))
                x += nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(y)))
        return nn.Dense(1000)(x.mean((1, 2)))


class Mixer(nn.Module):
    @nn.compact
    def __call__(self, x):
        def mlp(x, hidden):
            return nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(hidden)(x)))

        x = nn.Conv(512, (16, 16), 16)(x).reshape(len(x), -1, 512)
        for _ in range(4):
            x += mlp(nn.LayerNorm()(x).mT, 256).mT
            x += mlp(nn.LayerNorm()(x), 2048)
        return nn.Dense(1000)(x.mean(1))


class Vgg(nn.Module):
    @nn.compact
    def __call__(self, x):
        for width in (64, 128, 256, 512):
            for _ in range(2):
                x = nn.relu(nn.Conv(width, (3, 3))(x))
            x = nn.max_pool(x, (2, 2), (2, 2))
        return nn.Dense(1000)(nn.relu(nn.Dense(1024)(x.reshape(len(x), -1))))


def time_embedding(times, width):
    angles = times[:, None] * jnp.exp(-jnp.linspace(0, 9, 64))
    features = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)
    return nn.Dense(width)(nn.silu(nn.Dense(width)(features)))


class UNet(nn.Module):
    widths: tuple = (64, 128, 256)
    dtype: type = jnp.float32

    @nn.compact
    def __call__(self, x, times):
        typed, channels, time = {"dtype": self.dtype}, x.shape[-1], time_embedding(times, 256)

        def block(x, width):
            y = nn.Conv(width, (3, 3), **typed)(nn.silu(nn.GroupNorm(8, **typed)(x)))
            y += nn.Dense(width, **typed)(time)[:, None, None]
            y = nn.Conv(width, (3, 3), **typed)(nn.silu(nn.GroupNorm(8, **typed)(y)))
            return y + (x if x.shape[-1] == width else nn.Dense(width, **typed)(x))

        x, skips = nn.Conv(self.widths[0], (3, 3), **typed)(x), []
        for width in self.widths:
            skips.append(block(x, width))
            x = nn.Conv(width, (3, 3), 2, **typed)(skips[-1])
        tokens = x.reshape(len(x), -1, x.shape[-1])
        x += nn.MultiHeadDotProductAttention(4, **typed)(tokens).reshape(x.shape)
        for skip in reversed(skips):
            x = jax.image.resize(x, (*skip.shape[:-1], x.shape[-1]), "nearest")
            x = block(jnp.concatenate([x, skip], -1), skip.shape[-1])
        return nn.Conv(channels, (3, 3))(x)


class DiffusionTransformer(nn.Module):
    @nn.compact
    def __call__(self, x, times):
        shape, time = x.shape, nn.silu(time_embedding(times, 768))[:, None]
        x = nn.Conv(768, (2, 2), 2, dtype=BF16)(x).reshape(len(x), -1, 768)
        norm = nn.LayerNorm(use_bias=False, use_scale=False, dtype=BF16)
        for _ in range(4):
            a, b, c, d, e, f = jnp.split(nn.Dense(6 * 768, dtype=BF16)(time), 6, -1)
            x += c * nn.MultiHeadDotProductAttention(12, dtype=BF16)(norm(x) * (1 + a) + b)
            y = nn.gelu(nn.Dense(3072, dtype=BF16)(norm(x) * (1 + d) + e))
            x += f * nn.Dense(768, dtype=BF16)(y)
        return nn.Dense(4 * shape[-1])(x).reshape(shape)


class Autoencoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        for width in (64, 128, 256):
            x = nn.silu(nn.Conv(width, (4, 4), 2)(x))
        for width in (128, 64, 32):
            x = nn.silu(nn.ConvTranspose(width, (4, 4), (2, 2))(x))
        return nn.Conv(3, (3, 3))(x)


class Mlp(nn.Module):
    widths: tuple
    activation: callable = nn.silu

    @nn.compact
    def __call__(self, x):
        for width in self.widths[:-1]:
            x = self.activation(nn.Dense(width)(x))
        return nn.Dense(self.widths[-1])(x)


class GraphNetwork(nn.Module):
    kind: str

    @nn.compact
    def __call__(self, nodes, senders, receivers):
        def total(edges):
            return jax.ops.segment_sum(edges, receivers, len(nodes))

        x, place = nn.Dense(128)(nodes), nodes[:, :3]
        for _ in range(3):
            if self.kind == "convolution":
                scale = jax.lax.rsqrt(1 + total(jnp.ones(len(senders))))[:, None]
                x = nn.relu(total((nn.Dense(256)(x) * scale)[senders]) * scale)
            elif self.kind == "attention":
                heads = nn.DenseGeneral((8, 16))(x)
                scores = nn.leaky_relu(nn.Dense(1)(heads)[senders] + nn.Dense(1)(heads)[receivers])
                weights = jnp.exp(
                    scores - jax.ops.segment_max(scores, receivers, len(x))[receivers]
                )
                weights /= total(weights)[receivers]
                x = nn.elu(total(weights * heads[senders]).reshape(x.shape))
            elif self.kind == "messages":
                edges = Mlp((128, 128))(jnp.concatenate([x[senders], x[receivers]], -1))
                y = jnp.concatenate([x, total(nn.LayerNorm()(edges))], -1)
                x += nn.LayerNorm()(Mlp((128, 128))(y))
            else:  # filters that depend on distance, as in SchNet
                distance = jnp.linalg.norm(place[senders] - place[receivers], axis=-1)
                basis = jnp.exp(-jnp.square(distance[:, None] - jnp.linspace(0, 5, 32)))
                edges = Mlp((128, 128), nn.softplus)(basis) * nn.Dense(128)(x)[senders]
                x += Mlp((128, 128), nn.softplus)(total(edges))
        return nn.Dense(16)(x)


class FourierOperator(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(32)(x)
        for layer in range(4):
            weights = self.param(f"modes{layer}", nn.initializers.zeros, (2, 16, 16, 32, 32))
            modes = jnp.fft.rfft2(x, axes=(1, 2))
            low = jnp.einsum("bxyi,xyio->bxyo", modes[:, :16, :16], weights[0] + 1j * weights[1])
            y = jnp.fft.irfft2(jnp.zeros_like(modes).at[:, :16, :16].set(low), axes=(1, 2))
            x = nn.gelu(y + nn.Dense(32)(x))
        return Mlp((128, 1))(x)


class DenseNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(64, (4, 4), 4)(x)
        for _ in range(2):
            for _ in range(4):
                y = nn.relu(nn.BatchNorm(use_running_average=False)(x))
                x = jnp.concatenate([x, nn.Conv(32, (3, 3))(y)], -1)
            x = nn.avg_pool(nn.Dense(x.shape[-1] // 2)(x), (2, 2), (2, 2))
        return nn.Dense(1000)(x.mean((1, 2)))


class MobileNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        def norm(x):
            return nn.BatchNorm(use_running_average=False)(x)

        x = nn.Conv(32, (3, 3), 2)(x)
        for width, stride in ((24, 2), (40, 2), (80, 2), (112, 1)):
            y = nn.hard_swish(norm(nn.Conv(4 * x.shape[-1], (1, 1))(x)))
            y = nn.Conv(y.shape[-1], (3, 3), stride, feature_group_count=y.shape[-1])(y)
            y = nn.hard_swish(norm(y))
            gate = nn.sigmoid(Mlp((32, y.shape[-1]))(y.mean((1, 2), keepdims=True)))
            x = norm(nn.Conv(width, (1, 1))(y * gate))
        return nn.Dense(1000)(x.mean((1, 2)))


class WaveNet(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x, skips = nn.Embed(256, 128)(tokens), 0
        for layer in range(6):
            y = nn.Conv(256, (2,), kernel_dilation=2**layer, padding="CAUSAL")(x)
            y = jnp.tanh(y[..., :128]) * nn.sigmoid(y[..., 128:])
            x, skips = x + nn.Dense(128)(y), skips + nn.Dense(256)(y)
        return Mlp((256, 256), nn.relu)(nn.relu(skips))


class Translator(nn.Module):
    @nn.compact
    def __call__(self, source, target):
        def attend(x, memory, mask=None):
            y = nn.MultiHeadDotProductAttention(8)(x, memory, mask=mask)
            return nn.LayerNorm()(x + y)

        def feed(x):
            return nn.LayerNorm()(x + Mlp((2048, 512), nn.relu)(x))

        embed = nn.Embed(16000, 512)
        memory, x = embed(source), embed(target)
        for _ in range(2):
            memory = feed(attend(memory, memory))
        for _ in range(2):
            x = feed(attend(attend(x, x, nn.make_causal_mask(target)), memory))
        return embed.attend(x)


class PointNet(nn.Module):
    @nn.compact
    def __call__(self, x, neighbours):
        for width in (64, 128):
            others = jax.vmap(lambda x, ids: x[ids])(x, neighbours)
            edges = jnp.concatenate([others - x[:, :, None], others], -1)
            x = Mlp((width, width), nn.relu)(edges).max(2)
        return nn.Dense(40)(x.max(1))


class GraphSage(nn.Module):
    @nn.compact
    def __call__(self, x, senders, receivers):
        degrees = jnp.zeros(len(x)).at[receivers].add(1)[:, None] + 1
        for _ in range(3):
            mean = jax.ops.segment_sum(x[senders], receivers, len(x)) / degrees
            x = nn.gelu(nn.LayerNorm()(nn.Dense(256)(x) + nn.Dense(256)(mean)))
            x = nn.Dropout(0.5, deterministic=False)(x)
        return nn.Dense(47)(x)
