"""People's own files as text, and the search in it."""

from longctx.documents.collecting import read_documents
from longctx.documents.document import Document
from longctx.documents.search import Index, Passage
