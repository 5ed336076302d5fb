"""An Ollama Modelfile that gives the trained prompts, and says where it cannot."""

from dataclasses import dataclass, replace

from shardtune.data.chat.prompts import Prompts
from shardtune.export.ollama.go_template import go_template
from shardtune.export.ollama.turn_format import learn_format

# Ollama parses a request's tools into maps and fixed fields before any template sees them.
_TOOL_FIELDS = (
    "tools whose parameters or arguments are not in alphabetical order, or whose schemas have other keys than "
    "anyOf, type, items, enum, description, properties and required, in that order"
)
FOLDER_WARNING = (
    "# Ollama converts a folder's tokenizer itself, and may split text differently. Prefer --format gguf.\n"
)


@dataclass(frozen=True)
class Modelfile:
    text: str
    # The prompts, of kinds that the run may have trained, that Ollama will write differently.
    limits: list[str]


def modelfile(model: str, prompts: Prompts, stop_ids: list[int]) -> Modelfile:
    """Return the Modelfile for the weights at `model`, a path from the Modelfile's own folder."""
    tokenizer, system_prompt = prompts.tokenizer, prompts.system_prompt or ""
    learned = learn_format(Prompts(tokenizer, None))
    if prompts.adds_bos:
        bos = tokenizer.bos_token
        texts = {
            seam: text.removeprefix(bos) if seam.previous == "start" else text for seam, text in learned.texts.items()
        }
        learned = replace(learned, texts=texts)
    tool_limits = [*learned.tool_limits, _TOOL_FIELDS] if learned.has_tools else learned.tool_limits
    lines = [f"# Ollama's prompt is not the trained one for {limit}." for limit in learned.limits + tool_limits]
    lines.append(f'FROM "{model}"' if " " in model else f"FROM {model}")
    # What SYSTEM cannot hold is the template's default instead.
    is_held = '"""' not in system_prompt + '"' * 2 and system_prompt.replace("\n", "").isprintable()
    lines.append(f'TEMPLATE """{go_template(learned, "" if is_held else system_prompt)}"""')
    lines += [f'SYSTEM """{system_prompt}"""'] if system_prompt and is_held else []
    stops = tokenizer.convert_ids_to_tokens(stop_ids)
    lines += [f'PARAMETER stop "{token}"' for token in stops if token and token.isprintable()]
    relevant_limits = learned.limits + tool_limits if prompts.used_tools else learned.limits
    return Modelfile("\n".join(lines) + "\n", relevant_limits)
