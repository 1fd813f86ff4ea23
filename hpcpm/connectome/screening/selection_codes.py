"""Which edges a fit selected, in two forms.

Kernels keep *bits*, as int64 (tile, ..., level, sign, word). An edge that passes a level has its
bit at the looser ones too. A record keeps *codes*, as uint8 (..., edge): 0 for an edge that isn't
selected, and otherwise the number of levels that it passes, plus NEGATIVE for that sign.
"""

import numpy as np

NEGATIVE = 64
#: Edges in a word of bits, and edges at a time.
WORD, TILE = 64, 512


def as_bits(flags: np.ndarray) -> np.ndarray:
    """Booleans (..., edge) as (tile, ..., word), with padding."""
    flags = np.pad(flags, [(0, 0)] * (flags.ndim - 1) + [(0, -flags.shape[-1] % TILE)])
    tiles = np.moveaxis(flags.reshape(*flags.shape[:-1], -1, TILE), -2, 0)
    return np.ascontiguousarray(np.packbits(tiles, axis=-1, bitorder="little")).view(np.int64)


def as_flags(bits: np.ndarray, edges: int) -> np.ndarray:
    """The inverse of ``as_bits``, as 0 and 1."""
    octets = np.concatenate(bits, axis=-1).view(np.uint8)
    return np.unpackbits(octets, axis=-1, count=edges, bitorder="little")


def as_codes(bits: np.ndarray, edges: int) -> np.ndarray:
    flags = as_flags(bits, edges)
    passed = flags.sum(axis=(-3, -2), dtype=np.uint8)
    return passed + NEGATIVE * flags[..., 0, 1, :]


def at_level(codes: np.ndarray, level: np.ndarray) -> np.ndarray:
    """The codes as they would be if this were the only level."""
    return np.where(codes & (NEGATIVE - 1) > level, codes & NEGATIVE | 1, 0)


def selected_at(codes: np.ndarray, levels: int) -> np.ndarray:
    """Spread codes (..., edge) out into booleans (..., level, sign, edge)."""
    codes = codes[..., None, None, :]
    passes = codes & (NEGATIVE - 1) > np.arange(levels, dtype=np.uint8)[:, None, None]
    return passes & (codes // NEGATIVE == np.arange(2, dtype=np.uint8)[:, None])
