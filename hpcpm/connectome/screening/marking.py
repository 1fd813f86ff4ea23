"""Correlations that are known only to within a margin become bits: selected, or borderline."""

from typing import Any

from hpcpm.connectome.screening.simd import IrArray, repeated


def mark_word(
    builder: Any, r: Any, margin: Any, limits: list[Any], adds: Any, bits: list[Any], word: Any
) -> None:
    """Set one word of the ``bits`` selected (sign, word) and borderline (word), at one level.

    ``limits`` are the upper and the lower. A level ``adds`` to the borderline of the looser ones.
    With no array for the selected, every edge that may pass is borderline.
    """
    (selected, borderline), (upper, lower) = bits, (repeated(builder, v, r.type) for v in limits)
    least, most = builder.fsub(r, margin), builder.fadd(r, margin)

    def as_word(flags: Any) -> Any:
        return builder.bitcast(flags, borderline.element)

    compare = builder.fcmp_ordered
    doubts = as_word(builder.or_(compare(">=", most, upper), compare("<=", least, lower)))
    if isinstance(selected, IrArray):
        for sign, is_sure in enumerate((compare(">", least, upper), compare("<", most, lower))):
            builder.store(as_word(is_sure), selected.address(sign, word))
            doubts = builder.and_(doubts, builder.not_(as_word(is_sure)))
        doubts = builder.or_(builder.select(adds, borderline.item(word), doubts), doubts)
    builder.store(doubts, borderline.address(word))
