"""A caption as one step sees it. A pure function."""

import re
from random import Random

from roundhouse.training.image.recipe import Recipe

_WILDCARD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")  # a doubled brace is a plain one


def vary(caption: str, recipe: Recipe, epoch: int, chance: Random) -> str:
    """Epochs count from 1."""
    every = recipe.caption_dropout_every_n_epochs
    if chance.random() < recipe.caption_dropout_rate or (every and epoch % every == 0):
        return ""
    caption = chance.choice(caption.split("\n")) if recipe.enable_wildcard else caption
    caption = " ".join(filter(None, (recipe.caption_prefix, caption, recipe.caption_suffix)))
    if recipe.enable_wildcard:
        caption = _WILDCARD.sub(lambda each: chance.choice(each[1].split("|")) if each[1] else each[0][0], caption)
    caption = _shuffled(caption, recipe, chance)
    return (
        caption.replace(recipe.secondary_separator, recipe.caption_separator) if recipe.secondary_separator else caption
    )


def _shuffled(caption: str, recipe: Recipe, chance: Random) -> str:
    marked = recipe.keep_tokens_separator and recipe.keep_tokens_separator in caption
    if not (marked or recipe.shuffle_caption or recipe.caption_tag_dropout_rate):
        return caption
    if marked:
        pieces = [*caption.split(recipe.keep_tokens_separator, 2), ""]
        first, free, last = (tags_of(each, recipe) for each in pieces[:3])
    else:
        tags = tags_of(caption, recipe)
        first, free, last = tags[: recipe.keep_tokens], tags[recipe.keep_tokens :], []
    if recipe.shuffle_caption:
        chance.shuffle(free)
    return ", ".join([*first, *(tag for tag in free if chance.random() >= recipe.caption_tag_dropout_rate), *last])


def tags_of(caption: str, recipe: Recipe) -> list[str]:
    return [tag.strip() for tag in caption.split(recipe.caption_separator) if tag.strip()]
