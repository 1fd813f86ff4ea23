"""Fonts for the characters in users' names that the usual font lacks."""

import functools
from contextlib import suppress

from matplotlib import font_manager

from hpcpm.console import say

USUAL_FONT = "DejaVu Sans"


def families_for(characters: set[str]) -> list[str]:
    usual = font_manager.get_font(font_manager.findfont(USUAL_FONT))
    lacking = frozenset(c for c in characters - {"\n"} if not usual.get_char_index(ord(c)))
    return _installed_families(lacking) if lacking else []


@functools.cache
def _installed_families(characters: frozenset[str]) -> list[str]:
    families = []
    # The files are searched, since matplotlib's own list lacks fonts installed after it was made.
    for file in sorted(font_manager.findSystemFonts(), key=lambda file: ("Sans" not in file, file)):
        with suppress(OSError, RuntimeError):  # a broken font, or one of bitmaps
            font = font_manager.get_font(file)
            if found := {c for c in characters if font.get_char_index(ord(c))}:
                font_manager.fontManager.addfont(file)
                families.append(font.family_name)
                characters -= found
        if not characters:
            return families
    say(
        f"No font here has {''.join(sorted(characters))}, so PNG figures show boxes for them. "
        "The page and the SVG files are right. For Chinese, install Noto Sans CJK."
    )
    return families
