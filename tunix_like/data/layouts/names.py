"""Lists the names of the columns that the layouts read."""

PAIR_COLUMNS = (("chosen", "rejected"), ("answer_a", "answer_b"))
ANSWER_COLUMNS = ("completion", "chosen", "rejected", "answer_a", "answer_b")
SYSTEM_COLUMNS = (
    "system",
    "system_prompt",
    "system prompt",
    "systemprompt",
    "sys_prompt",
    "system_message",
    "system message",
    "system_instruction",
)
# Keeps a string `prompt` that was replaced by messages which don't contain its text.
REPLACED_PROMPT = "original_prompt"

KNOWN_COLUMNS = frozenset(
    {"prompt", *ANSWER_COLUMNS, "messages", "text", "tools", "answer", "label", "winner", "margin"}
    | {"conversations", "functions", "preferred_output", "non_preferred_output", "reward_model"}
    | {"instruction", "input", "context", "output", "response", "question", "source", "reference"}
    | {"history", *SYSTEM_COLUMNS}
)
