"""`longctx chat`: a conversation in the terminal."""

import logging
import re
import sys
from collections.abc import Sequence

from longctx.display.console import show_error
from longctx.documents import read_documents
from longctx.errors import LongctxError
from longctx.serving.conversation import ChatConfig, Conversation
from longctx.serving.limits import CHARS_PER_TOKEN
from longctx.serving.service import ServiceConfig, open_service
from longctx.serving.terminal import ReplyPrinter, messages

log = logging.getLogger(__name__)

_LONG_CONTEXT = 2**20  # tokens. The files are read before the model is, to refuse them at once
_HELP = """\
/clear             Forget the questions so far, and keep the files
/think, /no-think  Let the model think before it answers, or not
/exit, Ctrl-D      Leave
Ctrl-C             End the reply
Alt-Enter          Start a new line. A paste of several lines is one message too
Up, Ctrl-R         Recall an earlier message, or search for one"""


def chat(checkpoint: str | None, overrides: Sequence[str], settings: ServiceConfig, config: ChatConfig) -> None:
    """Answer each message on stdout, until the input ends. If piped questions fail, so does this, at the end."""
    documents = read_documents(config.files, CHARS_PER_TOKEN * max(settings.max_context or 0, _LONG_CONTEXT))
    asked = failed = 0
    with open_service(checkpoint, overrides, settings) as service:
        conversation = Conversation(service, documents, config)
        if not conversation.read_documents():
            return
        for message in filter(None, map(str.strip, messages())):
            match message:
                case "/exit":
                    break
                case "/help":
                    log.info(_HELP)
                case "/clear":
                    conversation.turns.clear()
                case "/think" | "/no-think":
                    conversation.think = message == "/think"
                case _ if sys.stdin.isatty() and re.fullmatch(r"/[\w-]+", message):
                    show_error(f"There is no command {message}. Type /help.")
                case _:
                    asked += 1
                    failed += not _answer(conversation, message)
    if failed and not sys.stdin.isatty():
        raise LongctxError(f"{failed:,} of {asked:,} questions got no reply, for the reasons above.")


def _answer(conversation: Conversation, question: str) -> bool:
    if re.search("[\0\ud800-\udfff]", question):
        show_error("That line is not valid UTF-8. Check the encoding of the terminal, or of what is piped.")
        return False
    printer = ReplyPrinter()
    try:
        notice = conversation.ask(question, printer.write, printer.write_reasoning)
    except LongctxError as error:
        show_error(str(error))
        return False
    printer.write("\n")
    if notice:
        log.warning("%s", notice)
    return True
