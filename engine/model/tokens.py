"""Tokens that a run adds to a model, whose embedding and head may have to grow for them."""

from tokenizers import AddedToken

from ..errors import UserError
from .source import Source
from .stored_adapter import Stored


def add_tokens(source: Source, names: list[str], adapter: Stored | None) -> None:
    """An `adapter` brings the tokens that it was trained with, and can take no others."""
    tokenizer = source.tokenizer if names else None
    if names and tokenizer is None:
        raise UserError("added_tokens: the model has no tokenizer.")
    if tokenizer is not None:
        if not all(map(str.strip, names)):
            raise UserError("added_tokens: a token is blank.")
        known = tokenizer.get_added_vocab()
        new = [name for name in names if name not in known]
        if new and adapter:
            raise UserError(f"added_tokens: the adapter was trained without {new[0]}.")
        tokenizer.add_tokens([AddedToken(name, normalized=False) for name in new])
        source.added_ids = tokenizer.convert_tokens_to_ids(names)
    count = max([adapter.num_tokens() if adapter else 0, *(1 + i for i in source.added_ids)])
    if count > source.num_stored_tokens:
        source.added_ids += range(source.num_stored_tokens, count)
        source.config.get_text_config().vocab_size = count
