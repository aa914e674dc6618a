"""Keeps the passwords in URIs out of everything that Durax writes."""

import re

HIDDEN = "***"
# Up to the last @, since people leave /, # and @ in a password unescaped.
_AFTER_USER = re.compile(r"(://[^\s/:]*:)((?:(?!://)\S)+)(?=@)")
_IN_QUERY = re.compile(r"([?&;]\w*(?:password|passwd|pwd|token|secret)=)([^&;]+)", re.IGNORECASE)
_REST_OF_URI = re.compile(r"://\S+")
_VARIABLE = re.compile(r"\$[A-Z_][A-Z0-9_]*|\$\{\w+\}")


def without_passwords(text: str) -> str:
    """The text, with *** for each URI's password. One that is only `${NAME}` is no secret."""
    text = _AFTER_USER.sub(_hide, text)
    return _REST_OF_URI.sub(lambda uri: _IN_QUERY.sub(_hide, uri[0]), text)


def _hide(match: re.Match[str]) -> str:
    return match[0] if _VARIABLE.fullmatch(match[2]) else match[1] + HIDDEN
