"""Finding: one result of a diagnosis, in plain words."""

from typing import Literal, NamedTuple

from calispan.tasks.support.errors import printable
from calispan.tasks.support.text_table import Row

Level = Literal["problem", "note", "fine"]
_LONGEST_NAME = 60


class Finding(NamedTuple):
    level: Level
    topic: str
    headline: str
    explanation: str
    command: str = ""
    """It can be run as it stands, once any placeholder such as <DATA> is replaced."""

    @property
    def detail(self) -> str:
        return f"{self.explanation}\n{self.command}" if self.command else self.explanation

    def __str__(self) -> str:
        command = f"\n    {self.command}" if self.command else ""
        return f"{self.level}: {self.headline} {self.explanation}{command}"


def finding(level: Level, topic: str, headline: str, *sentences: str, command: str = "") -> Finding:
    text = printable(" ".join(filter(None, sentences)))
    if "'<" in command:
        text = f"{text.removesuffix(':')}, once you fill in the words in angle brackets:"
    return Finding(level, topic, headline, text, command)


def tensor_name(row: Row) -> str:
    """In a sentence, a key reads better than the long name of fused operators."""
    return str(row["name"] if 0 < len(row["name"]) <= _LONGEST_NAME else row["key"])
