"""Which of a repository's packed files to take, by the user's settings and by this machine."""

from collections.abc import Sequence
from dataclasses import dataclass

from hotcold.errors import InputError
from hotcold.formats import ngram_table
from hotcold.formats.manifest import Recipe
from hotcold.offline.recipe import DEFAULT_BITS, make_recipe
from hotcold.offline.resources import Totals, fits
from hotcold.sources.published import Published, choices
from hotcold.sources.source import Source

_OTHER_SETTINGS = ("effort", "text", "selector", "activation", "calibrate", "hot_weights")
_MOST_LISTED = 12  # files, in an error


@dataclass(frozen=True)
class Wishes:
    """The settings that the user gave. One that is left at its default asks for nothing."""

    recipe: Recipe
    sized: bool  # whether the recipe's size is the user's
    predictors: str | None = None

    def unmet(self, file: Published) -> list[str]:
        """The flags of those that the file was not prepared with."""
        asked, usual, its = self.recipe, make_recipe(), file.manifest.recipe
        flags = [
            f"--{name.replace('_', '-')}"
            for name in _OTHER_SETTINGS
            if getattr(asked, name) not in (getattr(usual, name), getattr(its, name))
        ]
        if self.predictors not in (None, (its.predictors or "").rpartition("@")[0]):
            flags.append("--predictors")
        if asked.weights != usual.weights:
            return flags if asked.weights == its.weights else ["--weights", *flags]
        return ["--bits", *flags] if self.sized and asked.bits != file.bits else flags


def choose(source: Source, wishes: Wishes) -> Published | None:
    """None if the source is to be prepared instead."""
    offered = choices(source)
    if matching := [file for file in offered if not wishes.unmet(file)]:
        return best(matching)
    if source.has_weights:
        return None
    unmet = min(map(wishes.unmet, offered), key=len)
    sizes = [f"{f.name} ({'imported' if f.bits is None else f'{f.bits:g} bits'})" for f in offered]
    shown = ", ".join(sizes[:_MOST_LISTED]) + (" and more" if sizes[_MOST_LISTED:] else "")
    raise InputError(
        f"{source.name} has no file that matches {' and '.join(unmet)}, and no weights to "
        f"prepare: it has {shown}"
    )


def best(files: Sequence[Published], machine: Totals | None = None) -> Published:
    """The nearest to the default size of those that fit in memory, or else the smallest."""
    if not files[1:]:
        return files[0]  # without the seconds that it takes to ask a GPU

    def rank(file: Published) -> tuple[float, bool, int]:
        distance = round(abs((file.bits or DEFAULT_BITS) - DEFAULT_BITS), 2)
        return distance, file.manifest.recipe.effort != "full", file.size

    def has_room(file: Published) -> bool:
        config, bits = file.manifest.config, file.manifest.recipe.bits
        return fits(config, file.size - ngram_table.all_bytes(config, bits), machine)

    fitting = filter(has_room, sorted(files, key=rank))
    return next(fitting, min(files, key=lambda file: file.size))
