"""Modules through which attention's queries, keys and values pass after RoPE, so that a hook can see or change them.

Each is given [batch, tokens, channels], as a linear layer's output is.
"""

import inspect
import sys
from typing import Any

import torch
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hyperquant.core.errors import Problem, RequestError

CACHE_ARGUMENTS = ("cache", "past_key_values", "layer_past")


class CacheTaps:
    """Stands in for the cache that an attention module is given, if any, and taps all that is put into it."""

    def __init__(self, attention: nn.Module) -> None:
        self.keys = nn.Identity()
        self.values = nn.Identity()
        self._cache: Any = None
        arguments = inspect.signature(attention.forward).parameters
        self._argument = next((name for name in CACHE_ARGUMENTS if name in arguments), None)
        if self._argument is None:
            message = f"{type(attention).__name__} does not take a cache in the way that transformers' modules do."
            raise RequestError(Problem("recipe.kv_cache", message, "Set recipe.kv_cache=null."))
        attention.register_forward_pre_hook(self._take_the_caches_place, with_kwargs=True)

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Takes new keys and values, and returns all that attention is to read, as a cache does."""
        keys, values = _through(self.keys, keys), _through(self.values, values)
        if self._cache is None:
            return keys, values
        return self._cache.update(keys, values, *args, **kwargs)

    def get_seq_length(self, *args: Any) -> Any:
        """How many tokens are cached, by which Llama 4 scales its queries."""
        return 0 if self._cache is None else self._cache.get_seq_length(*args)

    def update_compressed_states(self, states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Takes the keys of sparse attention's indexer, which are not tapped, and returns all that it is to read."""
        return states if self._cache is None else self._cache.update_compressed_states(states, *args, **kwargs)

    def get_compression_tail(self, *args: Any) -> Any:
        """The indexer's keys that earlier calls have not pooled yet, if there were any."""
        return None if self._cache is None else self._cache.get_compression_tail(*args)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def _take_the_caches_place(self, _module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        given = [kwargs.pop(name) for name in CACHE_ARGUMENTS if name in kwargs]
        self._cache = next((cache for cache in given if cache is not None), None)
        return args, kwargs | {str(self._argument): self}


class QueryTap(nn.Identity):
    """Takes the place of transformers' function for attention while one module runs, and taps its queries."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self._name = attention.config._attn_implementation
        eager = sys.modules[type(attention).__module__].eager_attention_forward
        self._attend = ALL_ATTENTION_FUNCTIONS.get_interface(self._name, eager)
        attention.register_forward_pre_hook(self._step_in)
        attention.register_forward_hook(self._step_out, always_call=True)

    def _step_in(self, *_call: Any) -> None:
        ALL_ATTENTION_FUNCTIONS[self._name] = self._attend_with_tap

    def _step_out(self, *_call: Any) -> None:
        del ALL_ATTENTION_FUNCTIONS[self._name]

    def _attend_with_tap(self, module: nn.Module, queries: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._attend(module, _through(self, queries), *args, **kwargs)


def _through(tap: nn.Module, by_head: torch.Tensor) -> torch.Tensor:
    by_token = by_head.transpose(1, 2)
    tapped: torch.Tensor = tap(by_token.flatten(2))
    return tapped.view_as(by_token).transpose(1, 2)
