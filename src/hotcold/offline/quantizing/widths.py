"""How many of a matrix's rows get 8, 6, 5 and 4 bits. The most important come first."""

from hotcold.formats.manifest import Recipe
from hotcold.rows.base import GROUP
from hotcold.rows.encode import Widths

# Mixed rows have no 4-bit ones: the error quadruples with each bit less, and few rows matter so
# little. 8-bit rows take twice as long to prefill, so they are only for the largest inputs.
MIXED_EIGHT_BIT_SHARE = 1 / 32


def row_widths(count: int, recipe: Recipe) -> Widths:
    if recipe.weights != "mixed":
        return Widths(eight_bit_rows(count, recipe.bits))
    share = max(MIXED_EIGHT_BIT_SHARE, (recipe.bits - 6) / 2)
    eight = min(count, max(GROUP, _whole_groups(count * share)))
    six = min(count - eight, max(0, _whole_groups(count * (recipe.bits - 5) - 3 * eight)))
    if share > MIXED_EIGHT_BIT_SHARE:
        six = count - eight
    return Widths(eight, six, count - eight - six)


def eight_bit_rows(count: int, bits: float) -> int:
    """Where the others have 4 bits. Above 4 bits in all, it is one group at least."""
    if bits in (4, 8):
        return count if bits == 8 else 0
    return min(count, max(GROUP, _whole_groups(count * (bits - 4) / 4)))


def _whole_groups(rows: float) -> int:
    return GROUP * round(rows / GROUP)
