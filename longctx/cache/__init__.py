"""What a model remembers of what it has read. A sequence owns its pages, and a batch only lists sequences."""

from longctx.cache.batch import Cache
from longctx.cache.kv import KVBatch, KVCache, SharedKV
from longctx.cache.layer import CacheSize, LayerCache, Parts
from longctx.cache.pages import CacheDtype
from longctx.cache.sequence import SequenceCache, SequenceState
from longctx.cache.state import RecurrentState, StateBatch
