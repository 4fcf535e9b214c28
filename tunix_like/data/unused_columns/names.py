"""Guesses what a column holds from its name. The patterns are for names in `snake_case`."""

import re

# What a model must be shown in order to give the answer.
INPUT_NAME = re.compile(
    r"(body|context|passage|paragraph|article|document|story|input|instruction|question|query"
    r"|problem|prompt|text|content|choice|option|table|schema|premise|hypothesis|history|dialog"
    r"|dialogue|system|system_prompt|function|chat_template_kwarg"
    r"|(image|img|audio|video)_(path|file|url))s?"
)
# Another answer, or what an answer is checked with.
ANSWER_NAME = re.compile(
    r"answer|solution|respon|output|complet|target|referen|chosen|reject|generat|explan|rational"
    r"|reason|think|thought|cot\b|proof|test|code|label|truth|result"
)
# Words in the name of a column that holds a row's class.
CLASS_WORDS = frozenset({"label", "class", "category", "intent", "sentiment", "target"})
# The last word in the name of a column that says where a row came from, or describes it.
BOOKKEEPING_WORDS = frozenset(
    """
    id ids idx index uid uuid key hash sha md5 no num number row line page unnamed
    url uri link path file filename source src origin dataset subset set split dump domain site repo
    name title author by user model generator version meta metadata info
    date time timestamp year at created updated added license licence citation lang language script
    count length len size tokens words chars mask perplexity ppl score quality
    note notes comment comments feedback critique
    """.split()
)
WORD = re.compile(r"[^\W\d_]+")


def words_of(name: object) -> list[str]:
    """Returns a name's words in lower case, without digits or the last letter of "option_a"."""
    words = WORD.findall(str(name).lower())
    ends_in_letter = len(words) > 1 and len(words[-1]) == 1
    return words[:-1] if ends_in_letter else words


def snake_case(name: object) -> str:
    """Returns a name's words joined by underscores: "Image URL 2" gives "image_url"."""
    return "_".join(words_of(name))


def is_bookkeeping(name: object) -> bool:
    """Returns whether a column's name says that it holds an id, a source or other metadata."""
    words = words_of(name)
    if not words:
        return True
    return words[-1] in BOOKKEEPING_WORDS and CLASS_WORDS.isdisjoint(words)
