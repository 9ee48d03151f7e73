"""Takes secrets out of text that is stored or sent on."""

import re

_SECRET = r"[\w.-]*(?:password|passwd|pwd|secret|token|signature|credential|api[_-]?key|access[_-]?key|account_?key)s?"
_REDACTIONS = tuple(
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        (r"(?<=://)[^\s/@]*@(?:[^\s/@]*@)*", "***@"),  # user and password
        (r"(?<=://)[^\s/@:]*:(?!\d+(?:/|\s|$))[^\s@]*@", "***@"),  # the same, with a slash in the password
        (r"(?<=\S)[?#](?=[\w.%-]*=)[^\s'\"]*", "?***"),  # a query, which signs an address under any name
        (r"(hooks\.slack\.com/|/webhooks?\w*/)[^\s'\"]+", r"\1***"),
        (r"\b(Bearer|Basic) [\w.~+/=-]{16,}", r"\1 ***"),
        (r"(Authorization['\"]?[:=] ?(?:b?['\"])?(?:Bearer |Basic |Token )?)[^\s'\",]+", r"\1***"),
        (r"(?<![\w/:*])[\w.-]+:[^\s'\"@/]+@(?=[\w-]+[.:]\w)(?!sha\d)", "***@"),  # an address with no scheme
        (rf"((?<![\w-])--{_SECRET}(?:', '|\", \"| ))(?!-)[^\s'\"]+", r"\1***"),  # a command's option
        (r"((?<![\w-])(?:-u|--user)(?:', '|\", \"| )[^\s:'\"]*:)[^\s'\"]+", r"\1***"),
        (rf"(?<![\w.-])({_SECRET}=)(?=[^\s'\"&;,)]{{6}})(?!\d+\b)[^\s'\"&;,)]+", r"\1***"),
        (rf"(['\"]{_SECRET}['\"]: b?['\"])[^'\"]{{6,}}", r"\1***"),
        (r"\b(hf_|ghp_|github_pat_|xox[abp]-|sk-)[\w-]{20,}", r"\1***"),
    )
)


def without_secrets(text: str) -> str:
    """Without the passwords, signatures and tokens that addresses, headers and settings hold."""
    for pattern, replacement in _REDACTIONS:
        text = pattern.sub(replacement, text)
    return text
