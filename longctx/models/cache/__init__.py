"""Everything that a model remembers of the sequences it has read. To add a way, implement `LayerCache`."""

from longctx.models.cache.kv import KVCache, KVView, StepSlots
from longctx.models.cache.layer import CacheSize, LayerCache, NextSlots, RowState
from longctx.models.cache.recurrent import RecurrentState
from longctx.models.cache.sequences import Cache
from longctx.models.cache.split_heads import HeadSplit, SplitHeadCache
