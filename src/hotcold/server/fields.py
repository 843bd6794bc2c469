"""What the generating routes' requests have in common. Null is absent, unknown fields pass."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, ClassVar, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, model_validator

from hotcold.engine.sampler import Sampling, Steering
from hotcold.formats.manifest import SamplingDefaults
from hotcold.server.bounded_json import bounded_json
from hotcold.server.refusal import Refusal
from hotcold.server.settings import LONGEST_STOP, MOST_CHOICES, MOST_STOPS


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)
    # Known fields that cannot be honoured, each with the values that ask for nothing.
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    mends_text: ClassVar[bool] = False  # whether a lone surrogate is replaced, and not refused

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            fields = cls.model_validate(bounded_json(body, cls.mends_text))
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            name = ".".join(map(str, first["loc"]))
            raise Refusal(f"{name or 'the request body'}: {first['msg']}", name or None) from None
        for name, value in (fields.model_extra or {}).items():
            if value not in cls.unsupported.get(name, (value,)):
                raise Refusal(f"{name} is not supported", name, code="unsupported_parameter")
        return fields


class Generating(Fields):
    """The defaults are OpenAI's."""

    unsupported = {
        # llama.cpp's
        "grammar": ("",),
        "json_schema": (),
        "mirostat": (0,),
        "tfs_z": (1,),
        "typical_p": (1,),
        "repeat_last_n": (64,),
        "n_probs": (0,),
        "dry_multiplier": (0,),
        "xtc_probability": (0,),
        "dynatemp_range": (0,),
        "lora": ([],),
        # vLLM's
        "min_tokens": (0,),
        "bad_words": ([],),
        "allowed_token_ids": (),
        "prompt_logprobs": (),
        "truncate_prompt_tokens": (),
        "include_stop_str_in_output": (False,),
        "skip_special_tokens": (True,),
        "use_beam_search": (False,),
        "chat_template": (),
        "chat_template_kwargs": ({},),
        "guided_json": (),
        "guided_regex": (),
        "guided_choice": (),
        "guided_grammar": (),
        "structured_outputs": ({},),
    }
    random_seeds: ClassVar[tuple[int, ...]] = (-1,)  # as in llama.cpp

    stream: bool = False
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stop: Any = ()
    stop_token_ids: list[int] = Field([], max_length=MOST_STOPS)
    seed: int | None = None
    temperature: float = 1
    top_k: int = Field(0, ge=-1)
    top_p: float = 1
    min_p: float = 0
    repeat_penalty: float = Field(
        1, gt=0, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty")
    )
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: dict[str, float] = {}
    ignore_eos: bool = False
    response_format: dict[str, Any] | None = None

    def sampling(self, index: int, defaults: SamplingDefaults) -> Sampling:
        """For the choice of this number, among a prompt's `n`. Where the request is silent, the
        `defaults` of the server and the model come before the route's own."""
        seed = None
        if self.seed is not None and self.seed not in self.random_seeds:
            seed = (self.seed + index) % 2**64
        settings = {
            name: getattr(self, name) if value is None or name in self.model_fields_set else value
            for name, value in asdict(defaults).items()
        }
        settings["top_k"] = max(settings["top_k"], 0)
        return Sampling(**settings, seed=seed)

    def steering(self, vocab_size: int) -> Steering:
        for key in self.logit_bias:
            if not (key.isdecimal() and len(key) < 10 and int(key) < vocab_size):
                raise Refusal(
                    f"logit_bias needs token ids from 0 to {vocab_size - 1}, not {key!r}",
                    "logit_bias",
                )
        biases = {int(key): bias for key, bias in self.logit_bias.items()}
        return Steering(self.presence_penalty, self.frequency_penalty, biases)

    def stops(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        if not isinstance(stops, list | tuple) or not all(isinstance(s, str) for s in stops):
            raise Refusal("stop must be a string or a list of strings", "stop")
        if len(stops) > MOST_STOPS or max(map(len, stops), default=0) > LONGEST_STOP:
            raise Refusal(f"stop takes {MOST_STOPS} strings of {LONGEST_STOP} characters", "stop")
        return [stop for stop in stops if stop]  # front ends send an empty box as ""
