"""Conversations as ids: rendered with the tokenizer's chat template, with their prompts marked."""

import datetime
import functools
import json
import os
import re
from typing import Any, NoReturn

import numpy as np

from durax.data.formats.records import BadRecord, Conversation
from durax.data.recipe import TokenizeOptions
from durax.data.tokenizer import Tokenizer

# Unicode sets these aside for a program's own use.
_BREAK, _END = "\ufdd0", "\ufdd1"
# Some templates print the date, and the tokens must not depend on the day they are prepared.
_TODAY = datetime.date(2025, 1, 1)

Messages = list[dict[str, Any]]


class NoChatTemplate(Exception):
    pass


class Chat:
    def __init__(self, tokenizer: Tokenizer, recipe: TokenizeOptions) -> None:
        self._tokenizer, self._recipe = tokenizer, recipe

    def encode(self, conversation: Conversation) -> np.ndarray:
        """Its ids, with `~id` for each token that has no loss. Empty if no token has one."""
        if not conversation.prompt + conversation.completion:
            return np.zeros(0, "<i4")
        if self._tokenizer.chat_template:
            ids, learned = self._with_template(conversation)
        elif conversation.is_two_texts:
            ids, learned = self._end_to_end(conversation)
        else:
            raise NoChatTemplate(
                "this is a conversation, and tokenizer_path has no chat template. "
                "Put a chat_template.jinja beside its tokenizer.json."
            )
        if not self._recipe.completion_only:
            return ids
        return np.where(learned, ids, ~ids) if learned.any() else ids[:0]

    def _end_to_end(self, conversation: Conversation) -> tuple[np.ndarray, np.ndarray]:
        texts = [message["content"] for message in conversation.prompt + conversation.completion]
        prompt, completion = map(self._tokenizer.encode, texts)
        ids = np.array([*self._recipe.prefix, *prompt, *completion, *self._recipe.suffix], "<i4")
        if not any(texts):
            ids = ids[:0]
        return ids, np.arange(len(ids)) >= len(self._recipe.prefix) + len(prompt)

    def _with_template(self, conversation: Conversation) -> tuple[np.ndarray, np.ndarray]:
        messages = self._as_text(conversation.prompt + conversation.completion)
        tools = conversation.tools
        text = self.render(messages, tools)
        ids, offsets = self._encode_rendered(text)
        learned = np.zeros(len(ids), bool)
        for turn in range(len(conversation.prompt), len(messages)):
            if self._recipe.completion_only and messages[turn]["role"] == "assistant":
                start, stop = self._answer(text, messages, turn, tools)
                learned |= (offsets[:, 1] > start) & (offsets[:, 0] < stop)
        return ids, learned

    def render(self, messages: Messages, tools: Any = None, then_prompt: bool = False) -> str:
        template = self._template
        try:
            return template.render(
                messages=messages,
                tools=json.loads(tools) if isinstance(tools, str) and tools else tools or None,
                documents=None,
                add_generation_prompt=then_prompt,
                **self._tokenizer.special_spellings,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise BadRecord(f"the chat template can't render this conversation: {error}") from None

    def _answer(self, text: str, messages: Messages, turn: int, tools: Any) -> tuple[int, int]:
        """Where an assistant's turn lies in the text: after its header, up to the next one's."""
        prompt = self.render(messages[:turn], tools, then_prompt=True) if turn else None
        so_far = self.render(messages[: turn + 1], tools)
        if prompt is not None and so_far.startswith(prompt) and text.startswith(so_far):
            return len(prompt), len(so_far)

        # Some templates rewrite a turn once others follow, as Qwen3's drops its reasoning.
        def edited(whole: Messages, content: Any) -> str:
            changed = [*whole[:turn], whole[turn] | {"content": content}, *whole[turn + 1 :]]
            return self.render(changed, tools)

        marked = f"{messages[turn]['content']}{_END}"
        start = _shared(text, edited(messages, _END))
        content_stop = _shared(text, edited(messages, marked))
        ending = edited(messages[: turn + 1], marked).rpartition(_END)[2]
        return start, content_stop + _shared(text[content_stop:], ending)

    def _as_text(self, value: Any) -> Any:
        """Break up special tokens' spellings in the messages, so that they can't end a turn."""
        if isinstance(value, str):
            return self._special.sub(lambda found: found[0][0] + _BREAK + found[0][1:], value)
        if isinstance(value, dict):
            return {name: self._as_text(field) for name, field in value.items()}
        return [self._as_text(item) for item in value] if isinstance(value, list) else value

    def _encode_rendered(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and the range of characters that each stands for."""
        ids, offsets, position = [], [], 0
        for stretch in text.split(_BREAK):
            try:
                encoding = self._library.encode(stretch, add_special_tokens=False)
            except Exception as error:  # the tokenizers library raises plain Exception
                raise BadRecord(f"tokenizer_path can't encode this: {error}") from None
            ids += encoding.ids
            offsets.append(np.array(encoding.offsets, np.int64).reshape(-1, 2) + position)
            position += len(stretch) + len(_BREAK)
        return np.array(ids, "<i4"), np.concatenate(offsets)

    @functools.cached_property
    def _library(self) -> Any:
        """A copy of the tokenizer that knows the special tokens in the template's own text."""
        library = type(self._tokenizer.backend).from_str(self._tokenizer.backend.to_str())
        library.post_processor = None  # it would trim spaces from the offsets
        return library

    @functools.cached_property
    def _special(self) -> re.Pattern[str]:
        added = self._library.get_added_tokens_decoder().values()
        spellings = [re.escape(token.content) for token in added if token.special]
        return re.compile("|".join(spellings) or "(?!)")

    @functools.cached_property
    def _template(self) -> Any:
        import jinja2.sandbox

        def raise_exception(message: str) -> NoReturn:
            raise jinja2.TemplateError(message)

        # The settings and helpers that published templates count on.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        environment.globals.update(raise_exception=raise_exception, strftime_now=_TODAY.strftime)
        # `{% generation %}` marks the assistant's text for transformers, and prints nothing.
        tag = r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})"
        try:
            return environment.from_string(
                re.sub(tag, r"\1with\2", self._tokenizer.chat_template or "")
            )
        except jinja2.TemplateSyntaxError as error:
            raise NoChatTemplate(
                f"tokenizer_path's chat template is broken in its line {error.lineno}: {error}"
            ) from None


def _shared(first: str, second: str) -> int:
    """The length of their common start."""
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071
