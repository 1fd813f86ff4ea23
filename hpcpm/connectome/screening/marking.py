"""Correlations that are known only to within a margin become bits: selected, or borderline."""

from typing import Any

from hpcpm.connectome.screening.simd import IrArray, repeated


def mark_word(
    builder: Any, r: Any, margin: Any, limits: list[Any], adds: Any, bits: list[IrArray], word: Any
) -> None:
    """Set one word of the ``bits`` selected (sign, word) and borderline (word), at one level.

    ``limits`` are the upper and the lower. A level ``adds`` to the borderline of the looser ones.
    """
    (selected, borderline), (upper, lower) = bits, (repeated(builder, v, r.type) for v in limits)
    least, most = builder.fsub(r, margin), builder.fadd(r, margin)
    tests = (">", least, upper), ("<", most, lower), (">=", most, upper), ("<=", least, lower)
    positive, negative, may_be_positive, may_be_negative = (
        builder.bitcast(builder.fcmp_ordered(*test), selected.element) for test in tests
    )
    builder.store(positive, selected.address(0, word))
    builder.store(negative, selected.address(1, word))
    may_pass = builder.or_(may_be_positive, may_be_negative)
    doubts = builder.xor(may_pass, builder.or_(positive, negative))
    earlier = builder.select(adds, borderline.item(word), doubts)
    builder.store(builder.or_(earlier, doubts), borderline.address(word))
