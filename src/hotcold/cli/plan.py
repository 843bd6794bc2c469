"""`hotcold plan`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from hotcold.api import find_packed
from hotcold.backends.cpu import thread_count
from hotcold.cli import options, plan_sizes, plan_text
from hotcold.cli.output import print_json
from hotcold.cli.planner import POSITION, Outcome, Planner
from hotcold.errors import InputError
from hotcold.formats.packed import SUFFIX, PackedFile
from hotcold.formats.profile import read_profile
from hotcold.loading.options import LoadOptions
from hotcold.offline.choose_published import Wishes
from hotcold.offline.lone_config import find_config
from hotcold.offline.recipe import make_recipe
from hotcold.offline.resources import Totals
from hotcold.placement import hardware
from hotcold.placement.blank import blank_shape
from hotcold.placement.blank_file import BlankFile
from hotcold.placement.demand import packed_demand
from hotcold.placement.hardware import Hardware
from hotcold.progress import printable
from hotcold.sources import shapes
from hotcold.sources.address import hub_address
from hotcold.system.paths import lexists
from hotcold.weights.budget import GIB

_MODEL = (
    "A model as for `run`, its config.json alone, a shape's .json file, or one of: "
    f"{', '.join(shapes.NAMED)}."
)
_HARDWARE = f"{', '.join(hardware.NAMED)} or a JSON file. By default, this machine."


@options.with_load_flags(without=("sparse_prefill", "device", "kv_cache", "speculate"))
def plan(
    model: Annotated[str | None, Argument(metavar="MODEL", help=_MODEL)] = None,
    model_option: options.ModelOption = None,
    machine_name: Annotated[
        str | None, Option("--hardware", metavar="NAME|FILE", help=_HARDWARE)
    ] = None,
    position: Annotated[
        int | None, Option(min=1, help=f"Tokens before the one predicted; {POSITION} by default.")
    ] = None,
    weights: Annotated[str, Option(help="As in `prepare`: auto, q4, q8 or f16.")] = "auto",
    profile: Annotated[
        Path | None, Option(metavar="FILE", help="Place by these firing counts.")
    ] = None,
    as_json: options.Json = False,
    *,
    loading: LoadOptions,
) -> None:
    """Predict a model's size, where it would lie, and its speed, without fetching its weights."""
    name = options.chosen_model(model, model_option)
    described = None if machine_name is None else hardware.named_or_read(machine_name)
    recipe, config = make_recipe(weights, loading.bits), find_config(name)
    shape = None if config else _shape(name)
    packed = None if config or shape else _packed(name, weights, loading.bits)
    if profile and not packed:
        raise InputError("--profile needs the packed model that it was recorded with")

    planner = Planner(described, loading, position)
    facts: dict[str, Any] = {"model": name, "prepared": bool(packed)}
    file: PackedFile | BlankFile
    sections = []
    if packed:
        file, budgeted = packed, planner.budgeted(packed)
        counts = None if profile is None else read_profile(profile, packed)
        outcome = planner.outcome(budgeted, packed_demand(packed, loading.sparsity, counts))
    elif shape:
        file = BlankFile(blank_shape(shape, weights, recipe.bits))
        outcome = planner.outcome(planner.budgeted(file), file.blank.demand(loading.sparsity))
    else:
        wishes = Wishes(recipe, sized=loading.bits is not None or weights != "auto")
        asked = plan_sizes.Asked(wishes, thread_count(loading.threads), _totals(described))
        choice = (
            plan_sizes.of_config(config, asked) if config else plan_sizes.of_source(name, asked)
        )
        rows, outcome = plan_sizes.compare(choice, planner, loading.sparsity)
        file = choice.chosen.file
        facts |= {"sizes": [asdict(row) for row in rows], "preparing": asdict(choice.work)}
        sections.append(plan_text.describe_sizes(name, choice, rows, loading.sparsity))
    if as_json:
        print_json(facts | {"file_bytes": file.size} | _facts(planner, outcome))
    else:
        sections.append(plan_text.describe(name, planner.machine, outcome, planner.ram_bytes))
        print(printable("\n\n".join(sections)))


def _shape(name: str) -> shapes.Shape | None:
    """None if the name is a model's."""
    if name.lower().endswith(".json") and not hub_address(name):
        return hardware.read_dataclass(Path(name), shapes.Shape)
    return None if lexists(name) else shapes.NAMED.get(name.lower())


def _packed(name: str, weights: str, bits: float | None) -> PackedFile | None:
    """None if it has no file of this size here. Only `bits` can find one in the cache."""
    if weights == "auto":
        return find_packed(name, bits)
    if name.endswith(SUFFIX) and not hub_address(name):
        raise InputError("--weights is for shapes and sources: a packed file has its own")
    return None


def _totals(described: Hardware | None) -> Totals | None:
    if described is None:
        return None
    return Totals(int(described.ram * GIB) or None, int(described.vram * GIB))


def _facts(planner: Planner, outcome: Outcome) -> dict[str, Any]:
    machine = {key: value for key, value in vars(planner.machine).items() if key != "timings"}
    if disk := outcome.report.disk:
        machine["disk_bandwidth"] = disk.disk_bandwidth
    budgets = {"ram_budget_bytes": planner.ram_bytes, "least_ram_budget": outcome.least}
    return {"hardware": machine, **budgets, **asdict(outcome.report)}
