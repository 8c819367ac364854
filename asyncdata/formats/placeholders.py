"""Files that stand in for data which was never downloaded: pointers, sign-in pages and stores' errors.

Their lines would pass for text, and their bytes for tokens.
"""

import re

from asyncdata.errors import redact
from asyncdata.formats.base import Format, Unreadable, without_query
from asyncdata.storage.manifest import MAGIC

HEAD_BYTES = 1024
"""How much of a file is looked at. No Git LFS pointer is longer."""

_BOM = rb"(?:\xef\xbb\xbf)?"
_LFS = re.compile(_BOM + rb"version https://(?:git-lfs|hawser)\.github\.com/spec/v1\r?\n(?:ext-.*\n)*oid ")
# The second form is a link, checked out where there are none.
_ANNEX = re.compile(rb"(?:|(?:\.\./)*\.git)/annex/objects/[^\s\0]+--[^\s\0]+\s*\Z")
_PROLOGUE = _BOM + rb"(?:\s|<\?xml[^>]*>|<!--.*?-->)*+"
_PAGE = re.compile(
    _PROLOGUE
    + rb"<(?:(?:!doctype\s+html|html|head|body|title|meta|script|noscript|style|iframe)[\s/>]"
    + rb"|(?:form|link|base)\s+[\w-]+=|a href=[^>]*>[\w ]+</a>\.\s*\Z)",  # The last is a redirect's body.
    re.IGNORECASE | re.DOTALL,
)
_STORE_ERROR = re.compile(_PROLOGUE + rb"<Error>\s*<Code>(\w{1,64})</Code>", re.DOTALL)
_MARKUP_NAME = re.compile(r"\.(?:[sx]?html?|xml)\Z", re.IGNORECASE)


def refuse_pointer(url: str, head: bytes) -> None:
    """Raise if a file that begins with `head` only says where its data is kept."""
    if _LFS.match(head):
        problem = "this is a Git LFS pointer, and not the data. Run `git lfs pull` in its repository."
    elif _ANNEX.match(head):
        problem = "this is a git-annex pointer, and not the data. Run `git annex get` in its repository."
    else:
        return
    raise Unreadable(f"{redact(url)}, byte 0: {problem}")


def accepts_html(format: Format | None) -> bool:
    while format and hasattr(format, "inner"):
        format = format.inner
    return bool(getattr(format, "html", False))


def refuse_placeholder(url: str, head: bytes, format: Format) -> None:
    """Raise for a pointer, and for a server's page unless the file's name or its format expects one."""
    refuse_pointer(url, head)
    if head.startswith(MAGIC):
        raise Unreadable(
            f"{redact(url)}, byte 0: this is a manifest of asyncdata's, and not data. Name it alone and "
            "without watch. If you have, it is cut short: make it again."
        )
    if _PAGE.match(head):
        problem = "this is an HTML page, such as a sign-in or error page that came in place of the data."
    elif error := _STORE_ERROR.match(head):
        problem = f"this is a store's XML error ({error[1].decode()}), which came in place of the data."
    else:
        return
    if not (accepts_html(format) or _MARKUP_NAME.search(without_query(url))):
        raise Unreadable(
            f"{redact(url)}, byte 0: {problem} Download the file again, with credentials. If the markup is"
            " the data, pass format=Lines(html=True), or html=True to Csv or Parser."
        )
