"""What holds for a trace's model calls, whether the chat loop makes them or an outside program."""

from vfnb.agents.drivers import Setting
from vfnb.agents.tally import UsageCount
from vfnb.records.calls import Response, Usage
from vfnb.records.errors import ContextLengthError
from vfnb.records.messages import AssistantMessage
from vfnb.records.tokens import TokenResponse, record_sampled
from vfnb.records.trace import add_message


class ModelSession:
    def __init__(self, setting: Setting) -> None:
        self._agent_context, self._connection = setting.agent_context, setting.connection
        self._trace, self._task = setting.trace, setting.task
        self._controls = setting.controls if setting.controls.all else None
        self._tool_session, self._tape = setting.tool_session, setting.tape
        self._tally = UsageCount()

    async def _is_over(self) -> bool:
        if self._tally.turns and (limit := self._tally.limit_reached(self._agent_context.role)):
            self._trace.stop(limit)
        if self._controls:
            await self._controls.stops(self._task, self._trace, "trace")
        return self._trace.stop_condition is not None

    def _record_reply(self, response: Response, parent: int | None) -> int:
        """Only a reply as the model gave it is a TokenResponse: not one that was rewritten, or played again."""
        if type(response) is TokenResponse:
            if response.tokens:
                return record_sampled(self._trace.nodes, response.message, response.tokens, parent)
            self._agent_context.warn(
                "The server did not report every token of some replies, so those are saved without tokens."
            )
        return add_message(self._trace, response.message, sampled=True, parent=parent)

    def _stop_if_capped(self, response: Response, cap: int) -> None:
        cut_at_cap = response.finish_reason == "length" and cap == self._agent_context.sampling.get("max_tokens")
        if response.usage.completion_tokens >= cap if response.usage else cut_at_cap:
            self._trace.stop("max_turn_tokens")

    def _check_usage(self, usage: Usage | None, before: Usage | None) -> None:
        """Raises ContextLengthError for a reply to a prompt that the server cut."""
        role, warn = self._agent_context.role, self._agent_context.warn
        if usage is None:
            if role.max_input_tokens or role.max_output_tokens or role.max_total_tokens:
                warn("The model reports no token counts, so the agent's token limits cannot be applied.")
        elif before and usage.input_tokens < before.input_tokens:
            self._trace.info["prompt_cut_by_server"] = True
            text = (
                "A conversation grew but its reported prompt tokens fell: the server is cutting the prompt, so the "
                "model does not see all of it. Raise the server's context size (num_ctx in Ollama)."
            )
            warn(text)
            # A chat template may drop earlier reasoning, which makes the prompt shorter too.
            if not any(map(_has_reasoning, self._trace.assistant_messages)):
                raise ContextLengthError(text)


def _has_reasoning(reply: AssistantMessage) -> bool:
    return bool(reply.reasoning_content or reply.provider_state) or "</think>" in reply.text


def give_distinct_ids(reply: AssistantMessage, node: int) -> None:
    """Some servers send no ids, or the same one twice, and then results cannot be told apart."""
    seen = {""}
    for position, call in enumerate(reply.tool_calls or ()):
        if call.id in seen:
            call.id = f"call_{node}_{position}"
        seen.add(call.id)
