"""From the events of a request's jobs to its response, whole or as the chunks of a stream."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from longctx.inference.jobs import Event, Failed, Finished, Job, NewToken
from longctx.inference.parts import Part
from longctx.serving.api_error import ApiError
from longctx.serving.syntax import Call

Json = dict[str, Any]
CallReader = Callable[[str], Call | str]


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


class Answer(ABC):
    """Takes events with `push`. A stream is `opening`, `chunks` after each event, and then `closing` or `failure`."""

    last_line: ClassVar[str] = ""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._jobs, self._finished = jobs, dict[int, Finished]()

    def push(self, index: int, event: Event) -> None:
        match event:
            case Finished():
                self._finished[index] = event
            case Failed(message, is_temporary=True):
                raise ApiError(503, "server_stopping", message)
            case Failed(message):
                raise ApiError(500, "generation_failed", message)

    def opening(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def chunks(self, index: int) -> Iterable[Json]:
        """What a job has gained since the last call, if anything."""

    @abstractmethod
    def closing(self) -> Iterable[Json]: ...

    @abstractmethod
    def failure(self, error: ApiError) -> Json: ...

    @abstractmethod
    def whole(self) -> Json: ...

    def framed(self, chunk: Json) -> str:
        """As a server-sent event."""
        return f"data: {json.dumps(chunk)}\n\n"


@dataclass
class Block:
    """A run of one part of a reply. The text of a call is its arguments."""

    part: Part
    index: int
    name: str = ""  # of the function
    id: str = field(default_factory=lambda: new_id(""))
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockAnswer(Answer):
    """For a protocol whose one reply is a list of blocks, and whose stream starts, adds to and stops each in turn."""

    def __init__(self, job: Job, read_call: CallReader) -> None:
        super().__init__([job])
        self._read_call, self._blocks, self._reasoning_tokens = read_call, list[Block](), 0
        self._changes: list[tuple[Literal["start", "add", "stop"], Block, str]] = []

    def push(self, index: int, event: Event) -> None:
        super().push(index, event)
        if isinstance(event, NewToken):
            self._reasoning_tokens += event.part == "reasoning"
            match self._read_call(event.text) if event.text and event.part == "call" else event.text:
                case Call(name, arguments):
                    self._add("call", arguments, name)
                case str(text) if text:
                    self._add("reasoning" if event.part == "reasoning" else "text", text)
        elif isinstance(event, Finished):
            self._changes += [("stop", block, "") for block in self._blocks[-1:]]

    def chunks(self, index: int) -> Iterable[Json]:
        changes, self._changes = self._changes, []
        for change, block, text in changes:
            if change == "add":
                yield self._added(block, text)
            else:
                yield from self._started(block) if change == "start" else self._stopped(block)

    def framed(self, chunk: Json) -> str:
        return f"event: {chunk['type']}\n{super().framed(chunk)}"

    @abstractmethod
    def _started(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def _added(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def _stopped(self, block: Block) -> Iterable[Json]: ...

    def _add(self, part: Part, text: str, name: str = "") -> None:
        if part == "call" or not self._blocks or self._blocks[-1].part != part:
            self._changes += [("stop", block, "") for block in self._blocks[-1:]]
            self._blocks.append(Block(part, len(self._blocks), name))
            self._changes.append(("start", self._blocks[-1], ""))
        self._blocks[-1].pieces.append(text)
        self._changes.append(("add", self._blocks[-1], text))
