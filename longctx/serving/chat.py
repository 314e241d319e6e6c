"""`longctx chat`: a conversation in the terminal."""

import logging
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
from longctx.inference.jobs import Event, Failed, Job, NewToken, Progress
from longctx.runtime.sampling import Sampling
from longctx.serving.service import Service, ServiceConfig, open_service
from longctx.serving.signals import handling
from longctx.tokenizers.chat import Message

log = logging.getLogger(__name__)

# For a model with no settings of its own. A small one rambles at temperature 1, and repeats itself when greedy.
_TEMPERATURE, _TOP_P = 0.7, 0.9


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
        self._sampling = config.sampling
        if config.sampling.is_unset and not service.has_own_sampling:
            self._sampling = config.sampling.replace(temperature=_TEMPERATURE, top_p=_TOP_P)
        self.turns: list[Message] = []

    def read_documents(self) -> bool:
        """Put the documents in the prefix cache. Return False if Ctrl-C has ended that."""
        job = self._job({"role": "user", "content": self._documents}, 0)
        self._run(job, "Reading the documents", lambda _: None)
        return not job.cancelled

    def ask(self, question: str, write: Callable[[str], object]) -> None:
        """Stream the reply. After Ctrl-C, as much of it as was shown stays in the conversation."""
        message = {"role": "user", "content": question if self.turns else self._documents + question}
        job = self._job(message, self._config.max_new_tokens)
        if (reply := self._run(job, "Reading", write)) or not job.cancelled:
            self.turns += [message, {"role": "assistant", "content": reply}]

    def _job(self, message: Message, max_new_tokens: int | None) -> Job:
        service = self._service
        prompt = service.encode_chat([*self._system, *self.turns, message])
        return Job(prompt, service.generation_config(prompt, max_new_tokens, self._sampling, service.chat_stops))

    def _run(self, job: Job, doing: str, write: Callable[[str], object]) -> str:
        reply = ""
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
                    case Failed(message):
                        raise ResourceError(message)
        return reply

    def _events(self, job: Job) -> Iterator[Event]:
        events, scheduler, busy = deque[Event](), self._service.scheduler, True
        scheduler.submit([job], [events.append])
        while busy:
            busy = scheduler.step()
            while events:
                yield events.popleft()


def chat(checkpoint: str | None, overrides: Sequence[str], settings: ServiceConfig, config: ChatConfig) -> None:
    """Answer each line of stdin on stdout, until the input ends."""
    documents = "".join(map(_document, config.files))
    with open_service(checkpoint, overrides, settings) as service:
        conversation = Conversation(service, documents, config)
        if not conversation.read_documents():  # with none, this still tries the chat template
            return
        for line in _lines():
            match line.strip():
                case "/exit":
                    return
                case "/clear":
                    conversation.turns.clear()
                case question if question:
                    try:
                        conversation.ask(question, lambda text: print(text, end="", flush=True))
                        print(flush=True)
                    except LongctxError as error:
                        show_error(f"{error} /clear forgets the questions so far.")


def _document(path: Path) -> str:
    if not (text := read_text(path).strip()):
        raise DataError(f"{path} has no text. Name another file.")
    return f"{path.name}:\n{text}\n\n"


def _lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` line editing)
        log.info("Ctrl-C ends a reply, /clear forgets the questions so far, and Ctrl-D or /exit leaves.")
    while True:
        try:
            yield input("> " if interactive else "")
        except EOFError:
            return
        except UnicodeDecodeError:
            show_error("That line is not valid UTF-8. Check the terminal's encoding.")
        except KeyboardInterrupt:
            if not interactive:
                raise
            print()
