"""What a source and the user's settings leave to be chosen, and which settings cannot apply."""

from hotcold.errors import InputError
from hotcold.formats.manifest import Recipe
from hotcold.offline.calibrate import Selectors
from hotcold.offline.quantizing.quantize import COMPENSATED_BELOW
from hotcold.offline.selectors.predictors.sizing import require_trainer
from hotcold.sources.outline import Outline
from hotcold.sources.predictors import PredictorRepository
from hotcold.sources.protocol import SourceModel, StoredModel

ROUTED = "{} is a mixture of experts, whose routers are its predictors: {} cannot apply"


def choose_selectors(
    model: SourceModel | Outline, recipe: Recipe, repository: PredictorRepository | None
) -> Selectors:
    name = model.source.name
    ffns = [index for index, spec in enumerate(model.config.layer_specs) if spec.neurons]
    brought = None
    if isinstance(model, StoredModel) or (model.config.masked and not isinstance(model, Outline)):
        brought = model.predictor
    if repository and (brought or recipe.selector == "threshold"):
        cause = f"{name} has its own" if brought else "the threshold selector uses none"
        raise InputError(f"--predictors cannot be used: {cause}")
    if model.config.routed and recipe.selector == "predictor":
        raise InputError(ROUTED.format(name, "--selector predictor"))
    if recipe.selector == "threshold" or model.config.routed or not ffns:
        if model.config.masked:
            raise InputError(f"{name} was trained with its predictors, and needs them")
        selectors = Selectors(thresholds=True)
    elif repository or brought:
        thresholds = recipe.calibrate and recipe.selector == "auto"
        own = repository.predictor if repository else brought
        selectors = Selectors(thresholds, neurons=True, own=own)
    else:
        neurons = recipe.selector == "predictor" or model.config.rectified
        selectors = Selectors(thresholds=recipe.selector == "auto", neurons=neurons)

    if recipe.hot_weights and not selectors.neurons:
        raise InputError("--hot-weights needs FFNs stored by neuron: add --selector predictor")
    return selectors


def is_imported(model: SourceModel | Outline, recipe: Recipe, selectors: Selectors) -> bool:
    """Whether its rows are copied as they are, with no calibration."""
    return isinstance(model, StoredModel) and bool(selectors.own) and not recipe.calibrate


def generates_text(recipe: Recipe, selectors: Selectors) -> bool:
    """Whether the model writes more calibration text, for which a draft is packed first."""
    compensates = recipe.bits < COMPENSATED_BELOW["full"] and not selectors.neurons
    return recipe.effort == "full" and (selectors.fits_predictors or compensates)


def require_tools(recipe: Recipe, selectors: Selectors) -> None:
    if recipe.effort == "full" and selectors.fits_predictors:
        require_trainer()


def refuse_idle_settings(model: StoredModel, recipe: Recipe, sized: bool) -> None:
    """Those that would do nothing to a stored model that keeps its predictors."""
    name = model.source.name
    other_rows = recipe.hot_weights or (sized and recipe.weights != "f16")
    if other_rows and (kind := model.published_format):
        raise InputError(
            f"{name} keeps its {kind} rows: --weights, --bits and --hot-weights cannot apply"
        )
    if (other_rows or recipe.text or recipe.effort == "full") and not recipe.calibrate:
        raise InputError(
            f"{name} is imported as it is; --bits and other such settings need --calibrate, "
            "which `prepare` takes"
        )
