"""`longctx chat`: a conversation in the terminal."""

import io
import logging
import re
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from longctx.display.console import show_error
from longctx.display.progress import progress_bar
from longctx.errors import DataError, LongctxError, ResourceError
from longctx.files import read_text
from longctx.inference.jobs import Event, Failed, Finished, Job, NewToken, Progress
from longctx.runtime.sampling import Sampling
from longctx.serving.limits import CHARS_PER_TOKEN
from longctx.serving.service import Service, ServiceConfig, open_service
from longctx.serving.signals import handling
from longctx.tokenizers.chat import Message

log = logging.getLogger(__name__)

_LONG_CONTEXT = 2**20  # tokens. The files are read before the model is, to refuse them at once


@dataclass(frozen=True)
class ChatConfig:
    files: Sequence[Path]
    system: str | None
    max_new_tokens: int | None
    sampling: Sampling


class Conversation:
    """The documents open the first question, since not every chat template has a system message."""

    def __init__(self, service: Service, documents: str, config: ChatConfig) -> None:
        self._service, self._documents, self._config = service, documents, config
        self._system = [] if config.system is None else [{"role": "system", "content": config.system}]
        self.turns: list[Message] = []

    def read_documents(self) -> bool:
        """Put the documents in the prefix cache. Return False if Ctrl-C has ended that."""
        job = self._job({"role": "user", "content": self._documents}, 0)
        self._run(job, "Reading the documents", lambda _: None)
        return not job.cancelled

    def ask(self, question: str, write: Callable[[str], object]) -> str | None:
        """Stream the reply, and return a notice if it is cut off. After Ctrl-C, what was shown of it is kept."""
        message = {"role": "user", "content": question if self.turns else self._documents + question}
        job = self._job(message, self._config.max_new_tokens)
        reply, end = self._run(job, "Reading", write)
        if reply or not job.cancelled:
            self.turns += [message, {"role": "assistant", "content": reply}]
        if end is None or end.reason != "length":
            return None
        if len(job.prompt) + end.completion_tokens > self._service.max_context:
            return "The reply is cut off, as the context is full. Type /clear, or raise --max-context."
        return f"The reply is cut off after {end.completion_tokens:,} tokens. Raise --max-new-tokens."

    def _job(self, message: Message, max_new_tokens: int | None) -> Job:
        service = self._service
        prompt = service.encode_chat([*self._system, *self.turns, message])
        return Job(prompt, service.generation_config(prompt, max_new_tokens, self._config.sampling, service.chat_stops))

    def _run(self, job: Job, doing: str, write: Callable[[str], object]) -> tuple[str, Finished | None]:
        reply, end = "", None
        with handling([signal.SIGINT], lambda: setattr(job, "cancelled", True)), ExitStack() as reading:
            advance = reading.enter_context(progress_bar(doing, len(job.prompt), unit="tokens"))
            for event in self._events(job):
                match event:
                    case Progress(tokens):
                        advance(tokens)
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


def chat(checkpoint: str | None, overrides: Sequence[str], settings: ServiceConfig, config: ChatConfig) -> None:
    """Answer each line of stdin on stdout, until the input ends. If piped questions fail, so does this, at the end."""
    documents = _documents(config.files, CHARS_PER_TOKEN * max(settings.max_context or 0, _LONG_CONTEXT))
    asked = failed = 0
    with open_service(checkpoint, overrides, settings) as service:
        conversation = Conversation(service, documents, config)
        if not conversation.read_documents():  # with none, this still tries the chat template
            return
        for line in _lines():
            match line.strip():
                case "/exit":
                    break
                case "/clear":
                    conversation.turns.clear()
                case question if question:
                    asked += 1
                    failed += not _answer(conversation, question)
    if failed and not sys.stdin.isatty():
        raise LongctxError(f"{failed:,} of {asked:,} questions got no reply, for the reasons above.")


def _answer(conversation: Conversation, question: str) -> bool:
    if re.search("[\0\ud800-\udfff]", question):
        show_error("That line is not valid UTF-8. Check the encoding of the terminal, or of what is piped.")
        return False
    try:
        notice = conversation.ask(question, lambda text: print(text, end="", flush=True))
    except LongctxError as error:
        show_error(f"{error} /clear forgets the questions so far.")
        return False
    print(flush=True)
    if notice:
        log.warning("%s", notice)
    return True


def _documents(paths: Sequence[Path], limit: int) -> str:
    documents, left = [], limit
    for path in paths:
        text = read_text(path, left + 1)
        if (left := left - len(text)) < 0:
            raise DataError(
                f"With {path}, the files have over {limit:,} characters, which no context of "
                f"{limit // CHARS_PER_TOKEN:,} tokens holds. Give less, or raise --max-context."
            )
        if not (text := text.strip()):
            raise DataError(f"{path} has no text. Name another file.")
        documents.append(f"{path.name}:\n{text}\n\n")
    return "".join(documents)


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if isinstance(sys.stdin, io.TextIOWrapper):  # a strict decoder would lose all the lines in its buffer
        sys.stdin.reconfigure(encoding=None if interactive else "utf-8-sig", errors="surrogateescape")
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` line editing)
        log.info("Ctrl-C ends a reply, /clear forgets the questions so far, and Ctrl-D or /exit leaves.")
    while True:
        try:
            yield input("> " if interactive else "")
        except EOFError:
            return
        except KeyboardInterrupt:
            if not interactive:
                raise
            print()
