"""A conversation's text in one chat template: it is fitted, then guarded, then written."""

from collections.abc import Callable

from hotcold.chat.declarations import Declarations
from hotcold.chat.effort import Efforts
from hotcold.chat.guard import render_guarded
from hotcold.chat.habits import Habits
from hotcold.chat.history import fit_history
from hotcold.chat.messages import Conversation
from hotcold.chat.template import ChatTemplate
from hotcold.chat.values import Json
from hotcold.chat.writer import Writer
from hotcold.text.tokenizer import Tokenizer


class Layout:
    """Threads can share it."""

    def __init__(self, source: str | bytes, tokenizer: Tokenizer, reads_own_calls: bool) -> None:
        settings, self._guard = tokenizer.settings, tokenizer.guard
        origin = " of ".join(filter(None, (settings.template_file, tokenizer.owner)))
        self.template = template = ChatTemplate(source, origin, settings.tokens)
        self.writer = writer = Writer(template, reads_own_calls, self._guard.control_texts)
        self._habits = {with_tools: Habits(writer, with_tools) for with_tools in (False, True)}
        self._declarations, self.efforts = Declarations(writer), Efforts(template)

    def render(
        self, conversation: Conversation, add_generation_prompt: bool, check: Callable[[str], None]
    ) -> str:
        """Marked text. See `render_guarded` for that, and for `check`."""
        tools = [self._declarations.fit(tool) for tool in conversation.tools.offered]
        habits = self._habits[bool(tools)]
        fitted = fit_history(conversation.messages, habits, to_answer=add_generation_prompt)
        fitted = self.efforts.with_switch(fitted, conversation.think)
        options = self.efforts.fit(conversation.options, conversation.think)
        variables: Json = {"add_generation_prompt": add_generation_prompt}
        if conversation.think is not None:
            variables["enable_thinking"] = conversation.think
            options = self.efforts.own_switch(conversation.think) | options

        def write(messages: list[Json], data: list[Json]) -> str:
            marked_options, *marked_tools = data
            return self.writer.render(messages, marked_tools, marked_options | variables)

        return render_guarded(self._guard, write, fitted, [options, *tools], check)
