"""Tells markers from ordinary words among the tokens that a file types as user-defined.

Both have that type: `<tool_call>` and often `<start_of_turn>`, but also Gemma's `<table>` and the
words that a fine-tune adds.
"""

import re
import string
import unicodedata

__all__ = ["looks_like_marker", "template_writes"]

_MARKER = re.compile(
    r"<[|｜].+>|<.+[|｜]>|</?(think|tools?|tool_\w+|(start|end)_of_\w+)>"
    # A projector writes these around media, where no template shows them.
    r"|<(image|(image|audio)_soft_token|fake_token_around_image|global-img|row_\d+_col_\d+)>"
    r"|\[PAD\d+\]"  # early converters' name for a row that was never trained
)
_RULE = re.compile(r"[#*<=>@|~]{3,}")
_ROLE = re.compile("system|developer|user|human|assistant|model|tool|function|ipython", re.I)


def looks_like_marker(spelling: str) -> bool:
    """Whether it is spelled as only markers are, so that no template need say so."""
    return _MARKER.fullmatch(spelling) is not None


def template_writes(template: str, spelling: str) -> bool:
    """Whether Jinja source has it as a marker: whole, or in two parts around a role's name."""
    if _is_prose(spelling):  # a template's code and its default system prompt are full of that
        return False
    if spelling in template:
        return True
    if not (role := _ROLE.search(spelling)):
        return False
    head, tail = spelling[: role.start()], spelling[role.end() :]
    return all(
        not part or any(joint.format(part) in template for joint in joints)
        for part, joints in (
            (head, ("{}'", '{}"', "{}{{", "{}%s")),
            (tail, ("'{}", '"{}', "}}{}", "%s{}")),
        )
    )


def _is_prose(spelling: str) -> bool:
    """Words alone, or punctuation alone unless it is a rule such as `###`."""
    if _RULE.fullmatch(spelling):
        return False
    kinds = [(each, unicodedata.category(each)[0]) for each in spelling]
    return all(kind in "LMN" or each in " ▁-'" for each, kind in kinds) or all(
        kind == "P" or each in string.punctuation for each, kind in kinds
    )
