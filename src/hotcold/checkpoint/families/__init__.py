"""One module for each architecture, chosen by config.json's `model_type`."""

from collections.abc import Callable

from hotcold.checkpoint.families import llama
from hotcold.checkpoint.layout import Layout
from hotcold.checkpoint.settings import Settings

FAMILIES: dict[str, Callable[[Settings], Layout]] = {"llama": llama.describe}


def describe(settings: Settings) -> Layout:
    """The layout that a config.json implies, or a refusal that names the unsupported setting."""
    family = FAMILIES.get(settings.text("model_type"))
    if family is None:
        raise settings.unsupported("model_type", ", ".join(FAMILIES))
    for key in ("quantization_config", "quantization"):  # the second is MLX's spelling
        if settings.values.get(key):
            raise settings.unsupported(key, "unquantized weights")
    if "AutoModelForCausalLM" in settings.section("auto_map").values:
        raise settings.unsupported("auto_map", "models that need no code of their own")
    return family(settings)
