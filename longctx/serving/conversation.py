"""A conversation about documents, which are read whole or searched for each question."""

import logging
import signal
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from longctx.display.progress import progress_bar
from longctx.documents import Document, Index, Passage
from longctx.errors import ResourceError
from longctx.inference.jobs import Event, Failed, Finished, Job, NewToken, Progress
from longctx.inference.parts import Marks
from longctx.runtime.sampling import Sampling
from longctx.serving.forecast import Forecast
from longctx.serving.service import ContextError, Service
from longctx.serving.signals import handling
from longctx.serving.syntax import Syntax
from longctx.tokenizers.chat import Message

log = logging.getLogger(__name__)

_PASSAGES, _PASSAGE_CHARS = 5, 1000  # a small model overlooks the answer among more
_TOKENS_TO_TALK = 512  # that documents and earlier turns leave free, or an eighth of a small context

Writer = Callable[[str], object]


@dataclass(frozen=True)
class ChatConfig:
    files: Sequence[Path]
    system: str | None
    max_new_tokens: int | None
    sampling: Sampling
    search: bool | None = None  # None searches the files if they do not fit
    think: bool | None = None  # None leaves it to the chat template


class Conversation:
    """Documents open the first question and passages their own, since not every chat template has a system message."""

    def __init__(self, service: Service, documents: Sequence[Document], config: ChatConfig) -> None:
        self._service, self._documents, self._config = service, documents, config
        self._system = [] if config.system is None else [{"role": "system", "content": config.system}]
        self._syntax, self._room = Syntax(service.tokenizer), min(_TOKENS_TO_TALK, service.max_context // 8)
        self._opening = ""
        self._index: Index | None = None
        self.turns: list[Message] = []  # without documents, passages and reasoning
        self.think = config.think

    def read_documents(self) -> bool:
        """Put the documents in the prefix cache, or index them. Return False if Ctrl-C has ended that."""
        if self._documents:
            self._choose_how_to_read()
        job = self._job([], "", 0)  # with no documents, this still tries the chat template
        self._run(job, "Reading the documents", _ignore, _ignore)
        return not job.cancelled

    def ask(self, question: str, write: Writer, write_reasoning: Writer | None = None) -> str | None:
        """Stream the reply, and return a notice if it is cut off. After Ctrl-C, what was shown of it is kept."""
        passages = self._find(question)
        asked = "".join(each.for_prompt() for each in reversed(passages)) + question  # the best is the nearest
        turns = self._turns_that_fit(asked)
        job = self._job(turns, asked, self._config.max_new_tokens)
        if dropped := (len(self.turns) - len(turns)) // 2:
            log.warning("The context is full, so the oldest %d of %d turns are dropped.", dropped, len(self.turns) // 2)
        self.turns = turns
        reply, end = self._run(job, "Reading", write, write_reasoning or _ignore)
        if reply or not job.cancelled:
            self.turns += [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
        if end is None or end.reason != "length":
            return None
        if len(job.prompt) + end.completion_tokens > self._service.max_context:
            return "The reply is cut off, as the context is full. Type /clear, or raise --max-context."
        return f"The reply is cut off after {end.completion_tokens:,} tokens. Raise --max-new-tokens."

    def _choose_how_to_read(self) -> None:
        text, context = "".join(each.for_prompt() for each in self._documents), self._service.max_context
        size = f"The text has {(tokens := self._count(text)):,} tokens, and the context holds {context:,}."
        needed = tokens + self._service.count_rendered(self._render([], ""))
        if self._config.search is False and needed > context:
            raise ContextError(f"{size} Drop --read-all to search it, or raise --max-context.")
        if self._config.search or (self._config.search is None and needed + self._reply_tokens > context):
            log.info("%s Each question is answered from the passages that a search finds for its words.", size)
            self._index = Index(self._documents, min(_PASSAGE_CHARS, context // 3 + 1))
        else:
            log.info("%s Reading all of it.", size)
            self._opening = text

    def _find(self, question: str) -> list[Passage]:
        """The best passages that fit half of the context."""
        if self._index is None:
            return []
        found = self._index.search(question, _PASSAGES)
        if self.turns:  # a question such as "And why?" has no telling word of its own
            found += self._index.search(f"{self.turns[-2]['content']} {question}", 1)
        passages, left = list[Passage](), self._service.max_context // 2
        for passage in dict.fromkeys(found):
            if (left := left - self._count(passage.for_prompt())) < 0 and passages:
                break
            passages.append(passage)
        if passages:
            log.info("From %s", "; ".join(each.source for each in passages))
        else:
            log.warning("No passage has a word of that question, so the model answers without the text.")
        return passages

    def _turns_that_fit(self, asked: str) -> list[Message]:
        """Half of them go at a time, since those that stay have to be read again."""
        turns = self.turns
        while turns:
            with suppress(ContextError):
                if len(self._prompt(turns, asked)[0]) + self._reply_tokens <= self._service.max_context:
                    break
            turns = turns[len(turns) - len(turns) // 4 * 2 :]
        return turns

    @property
    def _reply_tokens(self) -> int:
        return max(self._room, self._config.max_new_tokens or 0)

    def _count(self, text: str) -> int:
        return self._service.count_rendered(self._service.escape(text))

    def _render(self, turns: Sequence[Message], asked: str) -> str:
        first, *rest = *turns, {"role": "user", "content": asked}
        messages = [*self._system, {**first, "content": self._opening + first["content"]}, *rest]
        options = {} if self.think is None else {"enable_thinking": self.think}
        return self._service.tokenizer.render_chat(list(map(self._service.escape_message, messages)), options=options)

    def _prompt(self, turns: Sequence[Message], asked: str) -> tuple[list[int], Marks]:
        self._service.check_chars(len(asked))
        text = self._render(turns, asked)
        return self._service.encode_rendered(text), self._syntax.reasoning_marks(text)

    def _job(self, turns: Sequence[Message], asked: str, max_new_tokens: int | None) -> Job:
        service, (prompt, marks) = self._service, self._prompt(turns, asked)
        config = service.generation_config(prompt, max_new_tokens, self._config.sampling, service.chat_stops)
        return Job(prompt, config, marks=marks)

    def _run(self, job: Job, doing: str, write: Writer, write_reasoning: Writer) -> tuple[str, Finished | None]:
        reply, end, forecast = "", None, Forecast(self._service.scheduler.model.config, len(job.prompt))
        with handling([signal.SIGINT], lambda: setattr(job, "cancelled", True)), ExitStack() as reading:
            advance = reading.enter_context(progress_bar(doing, len(job.prompt), unit="tokens"))
            for event in self._events(job):
                match event:
                    case Progress(tokens):
                        advance(tokens)
                        forecast.advance(tokens)
                    case NewToken(text, _, "reasoning"):
                        reading.close()
                        write_reasoning(text)
                    case NewToken(text):
                        reading.close()
                        write(text)
                        reply += text
                    case Finished():
                        end = event
                    case Failed(message):
                        write("\n" if reply else "")
                        raise ResourceError(message)
        return reply, end

    def _events(self, job: Job) -> Iterator[Event]:
        events, scheduler, busy = deque[Event](), self._service.scheduler, True
        scheduler.submit([job], [events.append])
        while busy:
            busy = scheduler.step()
            while events:
                yield events.popleft()


def _ignore(_: str) -> None:
    pass
