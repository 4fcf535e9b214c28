"""Gives a tokenizer a chat template that is not its own, and the tokens that the template needs."""

import copy
import os
import re
from collections.abc import Sequence
from pathlib import Path

import jinja2
from tokenizers import AddedToken

from tunix_like.errors import UserError, require
from tunix_like.models.hf import folder as files
from tunix_like.models.hf.chat_fallbacks import TEMPLATE_ERRORS
from tunix_like.models.hf.chat_template import QUESTION, ChatTemplate
from tunix_like.models.hf.folder import Tokenizer

DEFAULT_NAME = "default"
# Its headings are ordinary text, and an answer ends as a document did in pretraining. So it needs
# no token that a base model has not learned.
DEFAULT_TEMPLATE = r"""
{%- for message in messages %}
    {{- '### ' + (message['role'] | capitalize) + ':\n' + message['content'] }}
    {%- if message['role'] == 'assistant' %}{{- eos_token }}{%- endif %}
    {{- '\n\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{- '### Assistant:\n' }}{%- endif %}
""".strip()
WRITE_BOS = "{{- bos_token }}"

# Without a tokenizer to say which of a template's words are tokens, these spellings are:
# <|im_end|>, Gemma 4's <|turn> and <turn|>, EXAONE's [|user|], and Gemma's <end_of_turn>.
MARKER = re.compile(
    r"<[|\uff5c][\w\u2581/-]+[|\uff5c]?>|<\w+\|>|\[\|\w+\|\]|<(?:start|end)_of_\w+>"
)
MOST_TEMPLATE_BYTES = 2**20

TemplateName = str | os.PathLike[str]
Templates = str | dict[str, str]


def customize(
    tokenizer: Tokenizer, chat_template: TemplateName | None, added_tokens: Sequence[str] = ()
) -> list[str]:
    """Sets the template and adds the tokens, in place. The arguments are those of `load`.

    Returns:
        The tokens that the template writes or the user named. Each needs an embedding.
    """
    require(
        not isinstance(added_tokens, str)
        and all(isinstance(text, str) and text for text in added_tokens),
        f"added_tokens must be a list of texts that are not empty, but is {added_tokens!r:.80}.",
    )
    tokens = [] if chat_template is None else _set_template(tokenizer, chat_template)
    tokens += [AddedToken(text, normalized=False) for text in added_tokens]
    if tokens:
        known = tokenizer.get_added_vocab()
        tokenizer.add_tokens([token for token in tokens if token.content not in known])
    return [token.content for token in tokens]


def is_default(template: Templates | None) -> bool:
    """Returns whether a tokenizer's `chat_template` is the one that `DEFAULT_NAME` gives."""
    return template in (DEFAULT_TEMPLATE, WRITE_BOS + DEFAULT_TEMPLATE)


def set_default(tokenizer: Tokenizer) -> None:
    """Gives the tokenizer the default template, which adds no token."""
    require(
        tokenizer.eos_token,
        "The default chat template ends an answer with the tokenizer's end token, and there is "
        "none. Give a template with an end token of its own as chat_template (--chat_template).",
    )
    tokenizer.chat_template = _starting_with_bos(tokenizer, DEFAULT_TEMPLATE)


def _set_template(tokenizer: Tokenizer, name: TemplateName) -> list[AddedToken]:
    """Sets the template that `name` stands for, and returns the tokens that it writes."""
    if name == DEFAULT_NAME:
        set_default(tokenizer)
        return []
    earlier_text = ChatTemplate(tokenizer).source_and_samples
    templates, owner = _read(name)

    source = templates if isinstance(templates, str) else "".join(templates.values())
    _require_chat_template(tokenizer, source, name)
    if owner and owner.bos_token and "bos_token" in source and not tokenizer.bos_token:
        tokenizer.add_special_tokens({"bos_token": owner.bos_token})
    if isinstance(templates, str):
        tokenizer.chat_template = _starting_with_bos(tokenizer, templates)
    else:
        tokenizer.chat_template = {
            key: _starting_with_bos(tokenizer, template) for key, template in templates.items()
        }

    text = ChatTemplate(tokenizer).source_and_samples
    if owner:
        return [
            token
            for token in owner.added_tokens_decoder.values()
            if token.content in text and (token.special or token.content.startswith(("<", "[")))
        ]
    # A marker that the model's own template writes as plain text is what the model knows.
    markers = [marker for marker in MARKER.findall(text) if marker not in earlier_text]
    return [AddedToken(marker, special=True, normalized=False) for marker in dict.fromkeys(markers)]


def _read(name: TemplateName) -> tuple[Templates, Tokenizer | None]:
    """Returns the Jinja that `name` stands for and, if there is one, the tokenizer that has it."""
    require(
        str(name) and "{" not in str(name),
        "chat_template takes a hub id, a model's folder or a Jinja file, and not the Jinja itself.",
    )
    path = Path(name).expanduser()
    if path.is_file():
        return _read_file(path), None
    require(path.suffix not in (".jinja", ".j2"), f"There is no chat template file {path}.")
    try:
        folder = files.locate(name, files.SMALL_FILES)
    except UserError as error:
        raise UserError(f"chat_template: {error}") from error

    owner = None
    if any((folder / file_name).is_file() for file_name in files.VOCABULARY_FILES):
        owner = files.load_tokenizer(folder)
        templates = owner.chat_template
    elif (folder / "chat_template.jinja").is_file():  # An adapter may have no vocabulary.
        templates = _read_file(folder / "chat_template.jinja")
    else:
        templates = files.read_json(folder / "tokenizer_config.json").get("chat_template")
    require(
        templates and isinstance(templates, str | dict),
        f"{name} has no chat template. Name a chat model, or give {DEFAULT_NAME!r}.",
    )
    return templates, owner


def _read_file(path: Path) -> str:
    require(
        path.stat().st_size <= MOST_TEMPLATE_BYTES,
        f"{path} is larger than 1 MiB, so it is no chat template.",
    )
    require(
        path.suffix != ".json", f"{path} is not a Jinja file. Give the model's folder in its place."
    )
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"Can't read the chat template {path}: {error}") from error


def _require_chat_template(tokenizer: Tokenizer, source: str, name: TemplateName) -> None:
    require("messages" in source, f"{name} is no chat template: it never reads `messages`.")
    try:
        tokenizer.apply_chat_template([QUESTION], chat_template=source, tokenize=False)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"{name} is not valid Jinja: {error}") from error
    except TEMPLATE_ERRORS:
        return  # It may need tools, or a variable of its own.


def _starting_with_bos(tokenizer: Tokenizer, template: str) -> str:
    """Makes a template write the BOS token first, if all of the model's texts started with it."""
    if not files.adds_bos(tokenizer):
        return template
    with_template = copy.copy(tokenizer)
    with_template.chat_template = template
    has_bos = ChatTemplate(with_template).probe([QUESTION]).startswith(tokenizer.bos_token)
    return template if has_bos else WRITE_BOS + template
