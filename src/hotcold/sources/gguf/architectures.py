"""Which family a GGUF file is of, and what its keys alone are enough to refuse."""

from hotcold.errors import ModelError
from hotcold.sources.families import FAMILIES
from hotcold.sources.families.common import Architecture, only
from hotcold.sources.families.from_gguf import ROPE_GAIN, SCALING
from hotcold.sources.settings import Settings

_ALL = [architecture for family in FAMILIES.values() for architecture in family.architectures]
ORDINARY = {each.name: each for each in _ALL if not each.is_powerinfer}
POWERINFER = {each.name: each for each in _ALL if each.is_powerinfer}

_CHECKS = (
    only("attention.causal", True),
    only("classifier_free_guidance", False),
    only("rope.section_order", "tyxz"),
)
_ANY_SCALING = (only(SCALING, "none", "linear", "yarn"),)
# A gain would scale the queries, which PowerInfer's files keep as they are.
_NO_GAIN = (only(SCALING, "none", "linear"), only(ROPE_GAIN, 1))


def architecture(model: str, name: str, powerinfer: bool) -> Architecture:
    known = POWERINFER if powerinfer else ORDINARY
    if name not in known:
        raise ModelError(
            f"{model}: the architecture {name[:40]!r} is not supported in "
            f"{'PowerInfer' if powerinfer else 'GGUF'} files (only {', '.join(known)})"
            + ("" if powerinfer else ": try the original weights")
        )
    return known[name]


def own_keys(metadata: Settings, kind: Architecture) -> Settings:
    """Those under its name, without it, once they pass its checks."""
    prefix, values = f"{kind.name}.", metadata.values
    own = {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}
    keys = Settings(own, metadata.where)
    checks = [*_CHECKS, *kind.checks, *(_NO_GAIN if kind.is_powerinfer else _ANY_SCALING)]
    if kind.has_experts and not kind.has_groups:
        checks.append(only("expert_group_count", 0, 1))
    for check in checks:
        check(keys)
    return keys


def refuse_variants(metadata: Settings) -> None:
    """Files that name an architecture but hold something else. The first few keys tell."""
    values, model = metadata.values, metadata.where
    if values.get("general.type") == "adapter":
        raise ModelError(f"{model} is a LoRA adapter: merge it into its base model first")
    if any(key.startswith("prism.hadamard.") for key in values):
        raise ModelError(
            f"{model} has prism.hadamard.* keys: its weights are stored rotated, "
            "which is not supported; use another file of this model"
        )
    name = values.get("general.architecture")
    known = [other for other, kind in ORDINARY.items() if kind.has_experts]
    if values.get(f"{name}.expert_count") and name not in known:
        raise ModelError(
            f"{model} is a mixture of experts of the architecture {str(name)[:40]!r}, "
            f"which is not supported (only {', '.join(known)})"
        )
