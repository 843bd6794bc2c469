"""One loaded model behind the routes: it turns checked requests into sequences for the engine."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hotcold.chat.messages import Conversation, read_response_format
from hotcold.chat.prompt import ChatPrompt
from hotcold.engine.choice import Choice
from hotcold.engine.engine import Batching, Engine
from hotcold.engine.request import Request, chat_request
from hotcold.errors import Error, ModelError, WeightsLost
from hotcold.loading.loaded import LoadedModel
from hotcold.loading.options import check_pool
from hotcold.placement.demand import packed_demand
from hotcold.placement.steps import StepCost
from hotcold.server.batcher import Batcher
from hotcold.server.fields import Generating
from hotcold.server.live_profile import LiveProfile
from hotcold.server.metrics import ModelMetrics
from hotcold.server.refusal import Refusal
from hotcold.server.request_memory import RequestMemory
from hotcold.server.settings import MOST_SCORES, MOST_SEQUENCES, MOST_TOKENIZED, Settings
from hotcold.server.turns import Turns
from hotcold.text.length import encode_within
from hotcold.weights.budget import GIB, REQUEST_BYTES

_CONTEXTS = 2  # in the pool by default, so that even the longest conversation survives another
_REQUESTS_SHARE = 4  # they get a quarter of what the RAM budget has to spare


class Service:
    """Starts the engine's thread, which from then on is the model's only user."""

    def __init__(
        self, model: LoadedModel, settings: Settings, name: str, metrics: ModelMetrics, turns: Turns
    ) -> None:
        self.settings, self.model, self.tokenizer = settings, model, model.tokenizer
        self.name, self.metrics, packed = name, metrics, model.packed
        self._sampling = settings.sampling(packed.manifest.sampling)
        shares = self.model.ram.shares
        for_requests = shares.spare // _REQUESTS_SHARE
        self.memory = RequestMemory(REQUEST_BYTES + shares.requests + for_requests)
        self.most_tokenized = max(min(MOST_TOKENIZED, self.memory.most_tokenized), model.context)
        # On a GPU, `load` has set aside this much, and more would displace neurons.
        contexts = _CONTEXTS if self.model.device == "cpu" else 1
        kv_tokens = min(model.options.kv_tokens or contexts * model.context, shares.longest)
        check_pool(kv_tokens, model.context)
        self.profile = LiveProfile(settings.live_profile, packed) if settings.live_profile else None
        estimate = self._step_cost().estimate if settings.batching == "look-ahead" else None
        batching = Batching(
            parallel=settings.parallel,
            kv_tokens=kv_tokens,
            kept_back=for_requests,
            estimate=estimate,
            # Counting a mixture's picks costs next to nothing, unlike a neuron's firings.
            count_firings=self.profile is not None or self.model.config.routed,
            may_draft=self.profile is None,  # which is of real text, and not of wrong guesses
            prompt_cache=int(settings.prompt_cache * GIB) if settings.prompt_cache else None,
        )
        model.ram.keep_hot_experts()
        self.batcher = Batcher(Engine(self.model, batching), turns)
        metrics.attach(self.batcher)

    @property
    def load(self) -> int:
        return self.batcher.load

    @property
    def failure(self) -> Error | None:
        """Set once the model can never run again."""
        return self.model.failure

    def check_room(self, sequences: int = 1) -> None:
        if failure := self.model.failure:
            raise WeightsLost(str(failure))
        room = self.settings.parallel + self.settings.queue
        if sequences > (most := min(room, MOST_SEQUENCES)):
            raise Refusal(f"a request may ask for {most} sequences, not {sequences}", "n")
        if self.batcher.load + sequences > room:
            message = f"the server is full: {room} sequences may run or wait at once"
            raise Refusal(message, status=429, code="queue_full")

    def prompt(self, prompt: Any) -> list[int]:
        """The ids of text, or ids as they are."""
        if not isinstance(prompt, str | list):
            raise Refusal("a prompt must be a string or a list of token ids", "prompt")
        if isinstance(prompt, str):
            prompt = encode_within(self.tokenizer, prompt, self.model.context)
        return self.model.check_tokens(prompt, room=1)

    def choices(
        self,
        fields: Generating,
        prompts: Sequence[list[int]],
        max_tokens: int | None,
        *,
        top: int | None = None,
        echo: bool = False,
        chat: ChatPrompt | None = None,
    ) -> list[Choice]:
        """`n` for each prompt, which differ in their seeds. `chat` is where a prompt came from.

        Without `max_tokens`, a request gets what its memory holds.
        """
        if top is not None:
            max_tokens = self._limit_scores(fields, prompts, max_tokens, top=top, echo=echo)
        if max_tokens is None and (sequences := len(prompts) * fields.n) > 1:
            max_tokens = self.memory.most_replied // sequences
        schema = None if chat else read_response_format(fields.response_format)
        if schema is not None and fields.ignore_eos:
            raise Refusal("JSON must be able to end, so ignore_eos cannot be set", "ignore_eos")
        grammar = None if schema is None else self.model.grammars.compile(schema)
        choices = []
        for prompt in prompts:
            request = Request(
                prompt,
                max_tokens=max_tokens,
                steering=fields.steering(self.model.config.vocab_size),
                stop=fields.stops(),
                stop_token_ids=fields.stop_token_ids,
                ignore_eos=fields.ignore_eos,
                grammar=grammar,
                logprobs=top,
                score_prompt=echo and top is not None,
            )
            if chat:
                request = chat_request(self.model, chat, request)
            for index in range(fields.n):
                sampling = fields.sampling(index, self._sampling)
                choices.append(Choice(replace(request, sampling=sampling), self.model))
        return choices

    def chat_prompt(self, conversation: Conversation, most: int | None = None) -> ChatPrompt:
        """Far more than `most` tokens are refused. By default that is the context."""
        try:
            return self.model.chat.prompt(conversation, most or self.model.context)
        except ModelError as error:  # templates also break on messages that they did not expect
            raise Refusal(str(error), "messages") from None

    def _limit_scores(
        self,
        fields: Generating,
        prompts: Sequence[list[int]],
        max_tokens: int | None,
        top: int,
        echo: bool,
    ) -> int | None:
        """Refuses more log-probabilities than a request may hold. Returns the `max_tokens` to use.

        A stream sends those of its reply as they come, so only its prompts count.
        """
        context, sequences = self.model.context, len(prompts) * fields.n
        # In tokens. One whole sequence fits, unless the RAM budget is too small for that.
        most = min(max(MOST_SCORES // (top + 1), context), self.memory.most_scored(top))
        scored = fields.n * sum(map(len, prompts)) if echo else 0
        if not fields.stream:
            if max_tokens is None:
                max_tokens = max((most - scored) // sequences, 1)
            scored += fields.n * sum(min(max_tokens, context - len(p)) for p in prompts)
        if scored > most:
            raise Refusal(
                f"with {top} alternatives each, a request may have logprobs for {most} tokens, "
                f"not {scored}: send fewer prompts at once, or ask for fewer tokens",
                "logprobs",
            )
        return max_tokens

    def save_profile(self) -> None:
        if self.profile and (firings := self.batcher.engine.activity.firings):
            self.profile.save(firings.profile)

    def abort(self, error: Error) -> None:
        self.batcher.abort(error)

    def close(self) -> None:
        self.batcher.close()
        self.model.ram.close()
        self.metrics.detach()
        self.save_profile()

    def _step_cost(self) -> StepCost:
        counts = self.profile.earlier if self.profile else None
        return StepCost(packed_demand(self.model.packed, self.model.sparsity, counts))
