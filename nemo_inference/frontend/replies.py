"""Decides how one prompt's replies are constrained and read: their thought, their answer and their calls."""

from dataclasses import dataclass
from functools import partial

from nemo_inference.engine.grammar import GrammarCompiler
from nemo_inference.frontend.constraints import Constraint
from nemo_inference.frontend.conversations import ToolTemplate
from nemo_inference.frontend.reasoning import Phase, ThoughtRules
from nemo_inference.frontend.request import GenerationRequest
from nemo_inference.frontend.tool_calls import CallRules, call_ids
from nemo_inference.frontend.tool_grammars import ReplyGrammar, fits, is_json


@dataclass(frozen=True)
class ReplyPlan:
    constraint: Constraint | None
    thought: ThoughtRules | None = None  # for a chat only
    calls: CallRules | None = None
    budget: int | None = None


def plan_reply(request: GenerationRequest, chat: ToolTemplate, grammars: GrammarCompiler, phase: Phase) -> ReplyPlan:
    """`phase` is where the prompt leaves the reply."""
    choice, answer, format, reasoning = request.tool_choice, request.constraint, chat.thought, request.reasoning
    separate, is_constrained = reasoning.separate or format.always_separate, bool(answer or choice.required)
    if is_constrained:
        # A thought in the content would break its constraint, so the model begins one only if it is to be separate.
        phase = Phase.ANSWER if phase is Phase.START and not (separate and chat.thinks) else phase
        separate = True
    constraint = ReplyGrammar(chat.tokenizer, chat.calls, format, phase).constraint(choice, answer)
    thought = ThoughtRules(format, chat.symbols, phase, separate, is_constrained, not answer or is_json(answer))
    functions, check = {it.name: it for it in choice.functions}, partial(fits, grammars, chat.tokenizer)
    calls = CallRules(functions, call_ids(request.tool_call_seed), choice.parallel is False, chat.calls, check)
    return ReplyPlan(constraint, thought, calls if functions else None, chat.budget(reasoning))
