"""The text of one file."""

from typing import NamedTuple


class Document(NamedTuple):
    name: str
    pages: list[str]  # one, unless it is paged
    is_paged: bool = False
    has_lines: bool = False  # that are those of the file, so that their numbers tell a place

    @property
    def size(self) -> int:
        return sum(map(len, self.pages))

    @property
    def is_empty(self) -> bool:
        return not any(page.strip() for page in self.pages)

    def for_prompt(self) -> str:
        pages = ((number, text) for number, page in enumerate(self.pages, 1) if (text := page.strip()))
        body = "\n\n".join(f"[Page {number}]\n{text}" if self.is_paged else text for number, text in pages)
        return f"{self.name}:\n{body}\n\n"
