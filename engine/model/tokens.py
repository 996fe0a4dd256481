"""Tokens that a run adds to a model, whose embedding and head may have to grow for them."""

from tokenizers import AddedToken

from ..errors import UserError
from .architecture import Architecture
from .source import Source
from .stored_adapter import Stored


def add_tokens(source: Source, names: list[str], adapter: Stored | None) -> None:
    """An `adapter` brings the tokens that it was trained with, and can take no others."""
    trained = adapter.num_tokens() if adapter else 0
    if names:
        if (tokenizer := source.tokenizer) is None:
            raise UserError("added_tokens: the model has no tokenizer.")
        if not all(map(str.strip, names)):
            raise UserError("added_tokens: a token is blank.")
        known = tokenizer.get_added_vocab()
        tokenizer.add_tokens([AddedToken(n, normalized=False) for n in names if n not in known])
        source.added_names, source.added_ids = names, tokenizer.convert_tokens_to_ids(names)
        for name, token in zip(names, source.added_ids, strict=True):
            if adapter and token >= trained:
                raise UserError(f"added_tokens: the adapter was trained without {name}.")
    count, stored = max([trained, *(1 + i for i in source.added_ids)]), source.num_stored_tokens
    if count > stored:
        source.added_ids += range(stored, count)
        source.config.get_text_config().vocab_size = count


def check_tokenizer(source: Source, adapter: Stored) -> None:
    """For an adapter that came with no tokenizer, and no record of what it added."""
    ids = [*adapter.token_ids(), *source.added_ids[:1]]
    if ids and source.tokenizer is not None and max(ids) >= len(source.tokenizer):
        raise UserError(
            f"{adapter.option}: {adapter.folder} has tokens that the model's tokenizer lacks. Put "
            "its tokenizer's files beside it, or name them with added_tokens."
        )


def check_tables(model: Architecture, saved: list[str]) -> None:
    """Training one of two tied tables whole unties them, and the other could learn no token."""
    tables = model.embedding, model.head
    named = [any(f".{path}".endswith(f".{name}") for name in saved) for path in tables]
    if model.tied and sum(named) == 1:
        raise UserError(
            f"With added_tokens, modules_to_save names both {' and '.join(tables)}, or neither."
        )
