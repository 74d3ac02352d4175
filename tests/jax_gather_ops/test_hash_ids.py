import jax
import jax_gather_ops as jgo
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st


def by_hand(value, rows, seed=0):
    """The hash in Python's own integers. Trained tables depend on it, so it must never change."""

    def mix(x):
        x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
        x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
        return x ^ x >> 16

    high, low = divmod(value % 2**64, 2**32)
    salt = mix((seed + 0x9E3779B9) % 2**32)
    return mix((mix(low ^ mix(high ^ salt)) + high) % 2**32) % rows


from_halves = jax.jit(lambda low, high: jgo.hash_ids(low, 1009, high=high, seed=7))
whole = jax.jit(lambda ids: jgo.hash_ids(ids, 1009, seed=7))


@given(st.integers(-(2**63), 2**63 - 1) | st.integers(-100, 100))
def test_a_row_depends_on_the_value_alone(value):
    ids = np.array([value])
    got = [jgo.hash_ids(x, 1009, seed=7) for x in (value, ids, ids.view(np.uint64))]
    got.append(from_halves(ids.astype(np.uint32), (ids >> 32).astype(np.int32)))
    with jax.enable_x64():
        got.append(whole(ids))
    if abs(value) <= 100:
        got.append(whole(ids.astype(np.int8)))
        got.append(from_halves(ids.astype(np.int32), ids.astype(np.int32) >> 31))
    if 0 <= value < 2**32:
        got.append(from_halves(ids, 0))
    assert {x.item() for x in got} == {by_hand(value, 1009, 7)}


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_ids_that_a_transform_may_have_cut_are_refused(transform, dtype):
    raw = np.array([2**40 + 5, 3_000_000_000], dtype)
    hashed = transform(lambda ids: jgo.hash_ids(jax.numpy.asarray(ids), 1000))
    with pytest.raises(ValueError, match=r"cuts 64-bit arguments.*high=0"):
        hashed(raw)


def test_patterned_ids_spread_evenly():
    for ids in (np.arange(64000), np.arange(64000) << 32, np.arange(64000) * (2**32 + 1)):
        counts = np.bincount(np.asarray(jgo.hash_ids(ids, 64)), minlength=64)
        # Chi-squared with 63 degrees of freedom passes 110 once in 4000 times.
        assert ((counts - 1000) ** 2 / 1000).sum() < 110


def test_padding_is_matched_on_all_64_bits():
    got = jgo.hash_ids(np.array([-1, 2**32 - 1]), 10, pad_id=-1)
    assert got.tolist() == [-1, by_hand(2**32 - 1, 10)]


def test_a_list_may_mix_small_ids_with_unsigned_64_bit_ones():
    want = jgo.hash_ids(np.array([2**63 + 5, 7], np.uint64), 1000).tolist()
    got = jgo.hash_ids([[2**63 + 5, 7], [np.uint64(7), -1]], 1000, pad_id=-1)
    assert got.tolist() == [want, [want[1], -1]]
    with pytest.raises(TypeError, match="at most 64 bits"):
        jgo.hash_ids([2**64, 7], 1000)
