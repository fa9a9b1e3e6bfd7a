"""A query's stop rules and token filter, made from plain data, so that a replica in another process can make them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec

from nemo_inference.engine.grammar import GrammarCompiler
from nemo_inference.engine.text import EndStrings, TextRules, TextStream
from nemo_inference.frontend.constraints import Constraint
from nemo_inference.frontend.reasoning import Phase, ThoughtRules
from nemo_inference.frontend.token_filter import Bans, FilterRules, OutputFilter
from nemo_inference.query import Query, StopRule
from nemo_inference.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class RequestRecipe:
    """What all of a request's queries share."""

    stop_ids: frozenset[int]
    min_tokens: int
    constraint: Constraint | None
    thought: ThoughtRules | None
    budget: int | None  # of the thought
    allowed_ids: Sequence[int]
    bad_words: Sequence[str]
    end_ids: frozenset[int]
    end_texts: Sequence[str]


class TextRecipe(NamedTuple):
    """The fields of `TextRules`, but for the function."""

    skips_special_tokens: bool
    stop_strings: Sequence[str]
    min_tokens: int
    silent_ids: frozenset[int]
    drops_leading_space: bool
    hidden: dict[int, str]
    kept_stops: Sequence[str]

    def rules(self, tokenizer: Tokenizer) -> TextRules:
        return TextRules(tokenizer.token_bytes if self.skips_special_tokens else tokenizer.visible_bytes, *self[1:])


Recipe = tuple[RequestRecipe, TextRecipe]


class RuleMaker:
    """For one request. Making it compiles the grammar, which is slow."""

    def __init__(self, recipe: RequestRecipe, tokenizer: Tokenizer, grammars: GrammarCompiler, size: int) -> None:
        self._recipe, self._tokenizer = recipe, tokenizer
        self._grammar = grammars.compile(it.field, it.lark()) if (it := recipe.constraint) else None
        has_bans = recipe.allowed_ids or recipe.bad_words
        bans = Bans(tokenizer, size, recipe.allowed_ids, recipe.bad_words) if has_bans else None
        may_think = recipe.thought and recipe.thought.phase is not Phase.ANSWER
        thought = recipe.thought if may_think and (self._grammar or recipe.budget is not None) else None
        self._filtering = None  # if any token may come, which leaves the query free to have draft tokens
        if self._grammar or bans or thought:
            self._filtering = FilterRules(
                tokenizer, size, recipe.stop_ids, recipe.min_tokens, bans, thought, recipe.budget
            )

    def make(self, text: TextRules) -> tuple[list[StopRule], OutputFilter | None]:
        """For one query."""
        recipe, grammar = self._recipe, self._grammar
        filter = OutputFilter(self._filtering, grammar and grammar.fork()) if self._filtering else None
        stop_rules: list[StopRule] = [filter.is_complete] if filter else []
        stop_rules += [TextStream(text).has_stopped] if text.stop_strings else []
        if recipe.end_ids or recipe.end_texts:
            stop_rules.append(EndStrings(self._tokenizer.token_bytes, recipe.end_ids, recipe.end_texts))
        return stop_rules, filter


def from_json(tokenizer: Tokenizer, grammars: GrammarCompiler, size: int, value: object) -> Callable[[Query], Query]:
    """A replica's `RulesMaker`. `value` is a `Recipe`, as it comes out of JSON."""
    request, text = msgspec.convert(value, Recipe, str_keys=True)
    maker, rules = RuleMaker(request, tokenizer, grammars, size), text.rules(tokenizer)

    def with_rules(query: Query) -> Query:
        stop_rules, filter = maker.make(rules)
        return replace(query, stop_rules=stop_rules, grammar=filter)

    return with_rules
