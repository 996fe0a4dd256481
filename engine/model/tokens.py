"""Tokens that a run adds to a model, whose embedding and head may have to grow for them."""

from tokenizers import AddedToken

from ..errors import UserError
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
        source.added_ids = tokenizer.convert_tokens_to_ids(names)
        for name, token in zip(names, source.added_ids, strict=True):
            if adapter and token >= trained:
                raise UserError(f"added_tokens: the adapter was trained without {name}.")
    count, stored = max([trained, *(1 + i for i in source.added_ids)]), source.num_stored_tokens
    if count > stored:
        if adapter and source.tokenizer is not None and len(source.tokenizer) <= stored:
            raise UserError(
                f"{adapter.option}: {adapter.folder} has tokens that the model's tokenizer lacks. "
                "Put its tokenizer's files beside it, or name them with added_tokens."
            )
        source.added_ids += range(stored, count)
        source.config.get_text_config().vocab_size = count
