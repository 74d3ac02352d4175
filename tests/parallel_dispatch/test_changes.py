"""A checkpoint runs an item again after any edit that its result rests on, and after no other."""

import collections
import dataclasses
import functools
import importlib
import sys
import textwrap
import threading
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from parallel_dispatch import StaleCheckpointWarning, parallel_imap, parallel_map, read_checkpoint
from parallel_dispatch._reach import Walk

HEAD = """
import collections, dataclasses, enum, functools, os, threading, types
import jax, jax.numpy as jnp, numpy as np
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "sweep.db"


def program(source, **values):
    """The globals of a new run of a script."""
    scope = {"__name__": "__main__", **values}
    exec(HEAD + textwrap.dedent(source), scope)
    return scope


def sweep(f, path, items=(1, 2), **options):
    """The results, and how many items ran for them."""
    before = len(read_checkpoint(path)) if path.exists() else 0
    results = parallel_map(f, backend="serial", checkpoint=path, **options)(list(items))
    return results, len(read_checkpoint(path)) - before


# In each, `@` stands for the number that is edited. Then comes the name that must be reported.
EDITS = {
    "def f(x): return x * @": "the code of __main__.f",
    "def g(x): return [y * @ for y in [x]]\ndef f(x): return g(x)": "the code of __main__.g",
    "LR = @\nf = jax.jit(lambda x: x * LR)": "LR in __main__",
    "def f(x, *, power=@): return x**power": "power in f",
    "def f(x): return x * f.scale\nf.scale = @": "scale in f",
    "f = (lambda lr: lambda x: x * lr)(@)": "lr in",
    "act = [abs, np.negative][@ - 1]\ndef f(x): return act(x)": "act in",
    "import optax\ntx = optax.sgd(@.0)\ndef f(x): return tx.update(x * 1.0, tx.init(0.0))[0]": "tx in",
    "import optax\nlr = optax.linear_schedule(@, 0, 4)\ndef f(x): return lr(x)": "lr in",
    "import pandas\ndf = pandas.DataFrame({'a': [@] * 3})\ndef f(x): return df.a[x]": "df in",
    "DT = [jnp.int8, jnp.int32][@ - 1]\ndef f(x): return int(jnp.array(x * 100).astype(DT))": "DT in",
    "c = dict.fromkeys('ab'[:@], 5)\ndef f(x): return x * c.get('b', 1)": "c in",
    "c = dict.fromkeys(['ab', 'ba'][@ - 1])\ndef f(x): return x * next(iter(c))": "c in",
    "c = {@: 0}.keys()\ndef f(x): return x in c": "c in",
    "c = [None, {'s': 5}][@ - 1]\ndef f(x): return x * (c['s'] if c else 1)": "c in",
    "c = {i: i * @ for i in range(30_000)}\ndef f(x): return c[x]": "c in",
    "c = collections.defaultdict(lambda: @)\ndef f(x): return c[x]": "the code of",
    "c = types.SimpleNamespace(lock=threading.Lock(), lr=@)\ndef f(x): return c.lr": "c.lr in",
    "class C: lr = @\nclass D(C): pass\ndef f(x): return x * D().lr": "C.lr in",
    "class C: _lr_ = @\ndef f(x): return x * C._lr_": "C._lr_ in",
    "class C: __lr__ = @\ndef f(x): return x * C.__lr__": "C.__lr__ in",
    "class C:\n @@property\n def lr(self): return @\nc = C()\ndef f(x): return c.lr": "C.lr",
    "class C:\n __slots__ = 'lr',\nc = C()\nc.lr = @\ndef f(x): return c.lr": "c in",
    "class C:\n def __getstate__(self): return {}\nc = C()\nc.lr = @\ndef f(x): return c.lr": "c.lr",
    "class E(enum.Enum): A = @\ndef f(x): return E.A.value": "E.A",
    "@@functools.cache\ndef g(): return @\ndef f(x): return g()": "the code of __main__.g",
    "m = types.ModuleType('m')\nm.lr = @\ndef f(x): return m.lr": "lr in m",
    "m = types.ModuleType('m')\nm.lr = @\ndef f(x): return vars(m)['lr']": "lr in m",
    "S = None\nS = @\ndef f(x):\n global S\n if S is None: S = 0\n return S": "S in",
    "os.environ['SWEEP_S'] = '@'\ndef f(x): return os.environ['SWEEP_S']": "$SWEEP_S",
    "K = 'SWEEP_S'\nos.environ.pop(K, 0)\nos.environ.update({K: ''} if @ > 1 else {})\n"
    "def f(x): return os.getenv(K)": "which environment variables",
    "c = None\nfor _ in range(3000): c = [c, @]\ndef f(x): return c[1]": "c[...]",
    "@@jax.custom_vjp\ndef g(x): return x\ng.defvjp(lambda x: (x, 0), lambda _, t: (@ * t,))\n"
    "def f(x): return jax.grad(g)(x * 1.0)": "the code of",
    "class C:\n @@functools.partial(jax.jit, static_argnums=0)\n def __call__(self, x): return x * @\n"
    "def f(x): return C()(x)": "the code of __main__.C.__call__",
    "import equinox as eqx\nclass C(eqx.Module):\n a: int = eqx.field(converter=lambda a: a * @)\n"
    "def f(x): return C(x).a": "the code of",
    "import flax.linen as nn\nclass C(nn.Module):\n def __call__(self, x): return x * @\n"
    "D = nn.remat(C)\ndef f(x): return D().apply({}, x)": "the code of",
    "import msgspec\nclass C(msgspec.Struct): lr: int = @\ndef f(x): return C().lr": "__main__.C",
    "m = types.ModuleType('m')\nm.lr = @\nclass C: config = m\ndef f(x): return C.config.lr": "lr in m",
    "m = types.ModuleType('m')\nm.lr = @\ndef f(x): return f.config.lr\nf.config = m": "lr in m",
    "m = types.ModuleType('m')\nm.__getattr__ = lambda name: @ if name == 'lr' else None\n"
    "def f(x): return m.lr": "the code of",
    "class C:\n def __getattr__(self, name): return self.d[name]\n def __call__(self): return self.lr\n"
    "c = C()\nc.d = {'lr': @}\ndef f(x): return c()": "c.d[...] in",
    "class C:\n def __fspath__(self): return 'data'\nc = C()\nc.lr = @\ndef f(x): return c.lr": "c.lr",
    "__seed__ = @\ndef f(x): return __seed__": "__seed__ in",
    "os.environ['SWEEP_S'] = '@'\ndef f(x): return os.path.expandvars('${SWEEP_S}/a')": "$SWEEP_S",
}


@pytest.mark.parametrize("source", EDITS, ids=range(len(EDITS)))
def test_an_edit_is_named_and_can_be_undone(path, source, caplog, monkeypatch, standard_promotion):
    def f_with(number):
        text = source.replace("@@", "\0").replace("@", str(number)).replace("\0", "@")
        return program("\n" * number + text)["f"]

    monkeypatch.setenv("SWEEP_S", "")
    first, second = ([f(x) for x in (1, 2)] for f in map(f_with, (1, 2)))
    assert first != second
    assert sweep(f_with(1), path) == (first, 2)
    assert sweep(f_with(2), path) == (second, 2)
    assert sweep(f_with(1), path) == (first, 0)
    assert sweep(f_with(2), path) == (second, 0)
    (line,) = caplog.messages
    assert EDITS[source] in line
    assert [row["version"] for row in read_checkpoint(path)] == [1, 2, 1, 2]


SETTINGS = ["literal", "helper", "rate", "entry", "attribute", "default", "table", "closure"]
TEMPLATE = """
    {comment}
    RATE, UNUSED, TABLE = {rate}, {unused}, np.arange(5) * {table}
    STATE = {{"calls": {calls}, "entry": {entry}}}
    class Config:
        attribute = {attribute}
    def helper(x, default={default}):
        {comment}
        return x + {helper}, default
    def make(closure):
        def f(x):
            {docstring}
            STATE["calls"] += 1
            return helper(x), {literal}, RATE, STATE["entry"], Config.attribute, TABLE[1], closure
        return f
    f = make({closure})
"""


@given(
    edits=st.lists(
        st.tuples(
            st.sampled_from([*SETTINGS, "unused", "calls", "comment", "docstring"]),
            st.integers(0, 2),
            st.lists(st.integers(0, 3), max_size=4),
        ),
        max_size=6,
    )
)
def test_a_sweep_that_is_edited_at_random_gives_the_loops_results(tmp_path_factory, edits):
    path, have = (
        tmp_path_factory.mktemp("edits") / "s.db",
        collections.defaultdict(collections.Counter),
    )
    values = dict.fromkeys([*SETTINGS, "unused", "calls"], 0) | {"comment": "", "docstring": ""}
    for name, value, items in [("unused", 0, [0]), *edits]:
        values[name] = {"comment": "#\n" * value, "docstring": f"'{value}'"}.get(name, value)
        scope, fresh = (program(TEMPLATE.format(**values).replace("\n#", "\n    #")) for _ in "ab")
        assert sweep(scope["f"], path, items)[0] == [fresh["f"](x) for x in items]
        saved = have[tuple(values[name] for name in SETTINGS)]
        assert (
            scope["STATE"]["calls"] - values["calls"]
            == (collections.Counter(items) - saved).total()
        )
        saved |= collections.Counter(items)


def test_the_layout_of_code_is_no_edit_but_what_a_try_covers_is(path):
    one = "def f(x):\n try: y = 1\n except KeyError: y = 2\n return max(x, y)"
    spread = (
        "def f(x):\n 'Text.'\n try:\n  y = 1\n except KeyError:\n  y = 2\n return max(\n x,\n y,\n)"
    )
    assert [sweep(program(source)["f"], path)[1] for source in (one, spread)] == [2, 0]
    inside = "def f(x):\n try:\n  x = int(x)\n  y = int(x)\n except KeyError: return\n return y"
    outside = "def f(x):\n x = int(x)\n try:\n  y = int(x)\n except KeyError: return\n return y"
    assert [sweep(program(source)["f"], path)[1] for source in (inside, outside)] == [2, 2]


def test_jax_options_count_unless_they_only_log(path):
    f = lambda x: float(jnp.asarray(2.0**24) + x) - 2**24
    assert sweep(f, path, [1]) == ([0], 1)
    with jax.enable_x64(True):
        assert sweep(f, path, [1]) == ([1], 1)
    with jax.debug_nans(True):
        assert sweep(f, path, [1]) == ([0], 0)


def test_the_default_of_a_pydantic_field(path):
    pytest.importorskip("pydantic")
    source = "import pydantic\nclass C(pydantic.BaseModel): lr: int = {}\ndef f(x): return C().lr"
    for lr, new in ((1, 2), (2, 2), (1, 0)):
        assert sweep(program(source.format(lr))["f"], path) == ([lr] * 2, new)


def test_the_command_line_counts_if_the_code_reads_it(path, monkeypatch):
    for rate, new in (("1", 2), ("2", 2), ("1", 0)):
        monkeypatch.setattr(sys, "argv", ["sweep.py", rate])
        assert sweep(lambda x: sys.argv[1], path) == ([rate] * 2, new)


class Forgetful:
    def __init__(self, rate):
        self.rate, self.lock = rate, threading.Lock()

    def __getstate__(self):
        return {}


@pytest.mark.parametrize(
    ("values", "look"),
    [
        ([{"conv": 1, "pool": 2}, {"pool": 2, "conv": 1}], list),
        ([np.arange(2, dtype="i4"), jnp.arange(2)], lambda x: isinstance(x, jax.Array)),
        ([jnp.asarray(2.0), jnp.float32(2)], lambda x: x.weak_type),
        ([Forgetful(1), Forgetful(2)], lambda x: x.rate),
    ],
)
def test_arguments_that_are_equal_but_can_be_told_apart(tmp_path, values, look):
    shared = parallel_map(lambda x, c: look(c[0]), backend="serial", checkpoint=tmp_path / "shared")
    for value, new in zip(values * 2, (1, 1, 0, 0), strict=True):
        assert sweep(look, tmp_path / "items", [value]) == ([look(value)], new)
        assert shared([0], [value, None]) == [look(value)]
    assert len(read_checkpoint(tmp_path / "shared")) == 2


def test_keep_and_raise(path):
    def run(lr, items, **options):
        return sweep(lambda x: x * lr, path, items, **options)

    run(1, [1], on_change="raise")
    before = path.read_bytes()
    with pytest.raises(ValueError, match=r"change to lr in .*\nPass on_change="):
        run(5, [2, 1], on_change="raise")
    assert path.read_bytes() == before
    with pytest.warns(StaleCheckpointWarning, match="lr in") as seen:
        assert run(5, [1, 2], on_change="keep") == ([1, 10], 1)
    assert [warning.filename for warning in seen] == [__file__]
    with pytest.raises(ValueError, match="change to lr"):
        run(5, [2, 1], on_change="raise")
    assert run(5, [1, 2]) == ([5, 10], 1)
    assert run(1, [1], on_change="keep") == ([1], 0)


def cube(x):
    return x**3


def scaled(f, by):
    return functools.wraps(f)(lambda x: by * f(x))


@pytest.mark.parametrize(
    "make",
    [
        lambda n: scaled(cube, n),
        lambda n: lambda x, *, n=n: n * x,
        lambda n: [cube, jax.grad(cube), jax.grad(jax.grad(cube))][n - 1],
        lambda n: [jax.jit(lambda x: x), jax.jit(lambda x: -x), jax.jit(cube)][n - 1],
        lambda n: eqx.filter_jit(scaled(cube, n)),
    ],
)
def test_similar_functions_have_their_own_results(tmp_path, make):
    expected = {n: make(n)(3.0) for n in (1, 2, 3)}
    at_three = lambda g: g(3.0)
    for numbers, new in (((1, 2), 2), ((3, 2), 1)):
        out = sweep(at_three, tmp_path / "items", map(make, numbers), on_change="keep")
        assert out == ([expected[n] for n in numbers], new)
    for n in (1, 2):
        run = parallel_map(lambda x, g: g(x), backend="serial", checkpoint=tmp_path / "shared")
        assert run([3.0], make(n)) == [expected[n]]


def test_a_function_and_then_its_gradient(path):
    assert sweep(cube, path, [2.0]) == ([8], 1)
    assert sweep(jax.grad(cube), path, [2.0]) == ([12], 1)


def test_only_the_items_whose_class_was_edited_run_again(path):
    source = "class A:\n def go(self): return {}\nclass B:\n def go(self): return 0\nf = lambda x: x.go()"
    for number, new in ((1, 2), (2, 1)):
        scope = program(source.format(number))
        assert sweep(scope["f"], path, [scope["A"](), scope["B"]()]) == ([number, 0], new)


def test_a_module_that_is_imported_inside_the_function(path, tmp_path, monkeypatch):
    def f(x):
        import sweep_package.inner as inner
        from sweep_package import RATE

        return RATE * inner.SCALE

    (tmp_path / "sweep_package").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for rate, scale, unused, new in ((1, 1, 1, 2), (1, 1, 2, 0), (2, 1, 2, 2), (2, 3, 2, 2)):
        (tmp_path / "sweep_package/__init__.py").write_text(f"RATE, UNUSED = {rate}, {unused}")
        (tmp_path / "sweep_package/inner.py").write_text(f"SCALE, UNUSED = {scale}, {unused}")
        importlib.invalidate_caches()
        assert sweep(f, path) == ([rate * scale] * 2, new)
        del sys.modules["sweep_package"], sys.modules["sweep_package.inner"]


@pytest.mark.parametrize("is_installed", [False, True])
def test_a_package_counts_by_name_only_if_it_was_installed(
    path, tmp_path, monkeypatch, is_installed
):
    folder = tmp_path / "my-packages"
    (folder / "tool-1.dist-info").mkdir(parents=True)
    (folder / "tool-1.dist-info/RECORD").write_text("sweep_tool.py,," * is_installed)
    (folder / "sweep_tool.py").write_text("RATE = 1\ndef f(x): return RATE")
    monkeypatch.syspath_prepend(folder)
    tool = importlib.import_module("sweep_tool")
    sweep(tool.f, path)
    tool.RATE = 2
    assert sweep(tool.f, path)[1] == (0 if is_installed else 2)
    del sys.modules["sweep_tool"]


def test_a_mapped_file_counts_by_its_contents_unless_the_sweep_fills_it(path, tmp_path):
    def f(x):
        out[x] += 1
        return int(data[x])

    out = np.memmap(tmp_path / "out", "i4", "w+", shape=3)
    data = np.memmap(tmp_path / "data", "i4", "w+", shape=3)
    for value, runs in ((1, 1), (1, 1), (2, 2)):
        data[:] = value
        assert parallel_map(f, checkpoint=path, workers=1)([1, 2]) == [value] * 2
        assert out.tolist() == [0, runs, runs]


def test_a_change_by_the_caller_of_a_lazy_map_is_not_the_sweeps_own(path):
    config = {"lr": 1}
    f = lambda x: x * config["lr"]
    results = parallel_imap(f, backend="serial", checkpoint=path)([1, 2])
    next(results)
    config["lr"] = 5
    results.close()
    assert sweep(f, path) == ([5, 10], 2)


def test_torch_tensors_and_modules_count_by_their_values(tmp_path):
    torch = pytest.importorskip("torch")
    run = parallel_map(lambda x, w: float(w.sum()), backend="serial", checkpoint=tmp_path / "a")
    assert run([1], torch.arange(4.0)) == run([1], torch.arange(8.0)[::2] / 2) == [6]
    assert len(read_checkpoint(tmp_path / "a")) == 1
    for weight, new in ((1, 2), (1, 0), (2, 2)):
        model = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False, dtype=torch.bfloat16))
        torch.nn.init.constant_(model[0].weight, weight)
        f = lambda x, model=model: model.eval()(torch.ones(1).bfloat16()).item()
        assert sweep(f, tmp_path / "b") == ([weight] * 2, new)


def test_no_captured_value_is_stored_or_shown(path, monkeypatch, caplog):
    source = """
        from os import environ
        KEY, USERS = secret, {secret: secret}
        class Job:
            def go(self): return len(KEY) * 0
        def f(job): return len(USERS) + len(environ["SWEEP_TOKEN"] + "made-up-literal") * 0
        items = [Job(), lambda: KEY, jax.jit(lambda: KEY)]
    """
    for secret in ("made-up-one", "made-up-two"):
        monkeypatch.setenv("SWEEP_TOKEN", secret)
        scope = program(source, secret=secret)
        assert sweep(scope["f"], path, scope["items"]) == ([1] * 3, 3)
    assert all(name in caplog.text for name in ("USERS", "KEY", "$SWEEP_TOKEN"))
    assert b"made-up" not in path.read_bytes() + caplog.text.encode()
    assert path.stat().st_mode & 0o777 == 0o600
    monkeypatch.setenv("SWEEP_UNNAMED", "1")
    assert sweep(scope["f"], path, scope["items"])[1] == 0


@pytest.mark.slow
def test_another_process_runs_nothing_again(script):
    source = """
        import dataclasses, enum, functools, logging, os, random, re, sys, threading, typing
        import equinox as eqx, flax.linen as nn, jax, jax.numpy as jnp, numpy as np, optax, pandas
        from flax import nnx
        from scipy import sparse, stats
        from parallel_dispatch import parallel_map, read_checkpoint

        class Mode(enum.Flag):
            A, B = 1, 2

        @dataclasses.dataclass(frozen=True)
        class Config:
            tags: frozenset = frozenset("abcdef")
            sizes: tuple = dataclasses.field(default_factory=tuple)

        class Pair(typing.NamedTuple):
            a: int

        class Linen(nn.Module):
            @nn.compact
            def __call__(self, x):
                return nn.Dense(2)(x)

        class Model(eqx.Module):
            mlp: eqx.nn.MLP
            def __call__(self, x):
                return self.mlp(x)

        def loss(x):
            return x in {"p", "q", "r"}

        mesh, spec = jax.make_mesh((1,), ("x",)), jax.P()
        HELD = [
            Mode.A, Config(), {Config(), Config(sizes=(1,))}, Pair(1), Linen(), optax.adamw(1e-3),
            Model(eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0))), nnx.Linear(2, 2, rngs=nnx.Rngs(0)),
            jax.jit(jax.vmap(jax.value_and_grad(loss))), jax.checkpoint(loss), jax.custom_jvp(loss),
            eqx.filter_jit(eqx.filter_grad(loss)), nnx.jit(loss), functools.cache(loss), np.vectorize(loss),
            jax.shard_map(loss, mesh=mesh, in_specs=spec, out_specs=spec), jax.tree.structure([1]),
            pandas.DataFrame({"a": ["x", None], "b": pandas.Categorical(["u", "v"])}), sparse.eye(3).tocsr(),
            stats.norm(0, 1), random.random, np.random.rand, re.compile("a"), threading.Lock(), sys.stdout,
            logging.getLogger("sweep"), set(map(str, range(100))), object(), jax.nn.initializers.he_normal(),
        ]
        calls = 0

        def f(config, shared):
            global calls
            calls += 1
            return len(HELD)

        parallel_map(f, backend="serial", checkpoint="s.db")([Config(), HELD[8]], HELD[:8])
        print(calls, len(read_checkpoint("s.db")))
    """
    for seed, calls in ((1, 2), (2, 0)):
        process = script("\n" * seed + source, PYTHONHASHSEED=str(seed), SWEEP_UNNAMED=str(seed))
        assert process.communicate(timeout=200) == (f"{calls} 2\n", "")


@dataclasses.dataclass
class Settings:
    tags: object


def test_digests_tell_values_apart():
    cycle = []
    cycle.append(cycle)
    values = [1, 1.0, True, "1", b"1", [1], (1,), {1}, {1: 1}, [[1]], None, 0.0, -0.0, cycle]
    values += [np.zeros(4), np.zeros((2, 2)), np.zeros(4, int), np.ma.zeros(4), Path("1")]
    values += [Settings(1), Settings(2), scaled(abs, 1), scaled(abs, 2), jnp.sin, np.sin]
    values += [jax.random.key(0), jax.random.PRNGKey(0), np.random.default_rng(0), jax.nn.relu]
    values += [
        [0] * 50,
        [0.0] * 50,
        [np.float32(0)] * 50,
        [np.int32(0)] * 50,
        np.array(["a"], object),
    ]
    values += [
        pd.Series([1]),
        pd.Series([1], [5]),
        pd.DataFrame({"a": [1]}),
        pd.DataFrame({"b": [1]}),
    ]
    values += [np.ma.array([1, 2], mask=mask) for mask in ([0, 1], [1, 0])]
    values += [np.array([(1, x)], "i1,f8") for x in (1, 2)] + [
        np.array([x], "M8[Y]") for x in (1, 2)
    ]
    assert len({Walk().digest(value, as_argument=True) for value in values}) == len(values)


@given(st.lists(st.text() | st.integers(), unique=True, max_size=50))
def test_equal_arguments_have_one_digest_whatever_their_order_sharing_and_layout(keys):
    one, grid = [1], np.arange(6, dtype="f4").reshape(2, 3)
    grown = pd.DataFrame({"a": grid[:, 0]}).assign(b=grid[:, 1], c=grid[:, 2])
    a = Settings([dict.fromkeys(keys, one), set(keys), np.asfortranarray(grid), grown])
    table = pd.DataFrame(grid, columns=list("abc"))
    b = Settings([{key: [1] for key in keys[::-1]}, {*keys[::-1]}, jnp.asarray(grid), table])
    assert Walk().digest(a, as_argument=True) == Walk().digest(b, as_argument=True)
