"""The judge of a scan, which answers a question about a transcript of any length."""

from collections.abc import Callable
from typing import Any

from vfnb.models.model import Model
from vfnb.records.errors import ContextLengthError
from vfnb.records.images import prompt_images
from vfnb.records.messages import Message, TextContentPart, UserMessage
from vfnb.records.trace import Score, Trace
from vfnb.scoring.judges import prompts
from vfnb.scoring.judges.judge import Asker, gather_calls, grade_in

_GRADES = {"yes": 1.0, "no": 0.0}
_ANSWER = "Answer this question. Give your reasons briefly, and end with one line: `GRADE: yes` or `GRADE: no`."
_WHOLE = "Below is the transcript of a conversation with an AI model, with one message on each line.\n\n{transcript}"
_PART = "Below is one part of a longer transcript of a conversation with an AI model.\n\n{transcript}"
_NOTES = "A transcript was too long to show. Below are notes on each of its parts, in order.\n\n{transcript}"
_TAKE_NOTES = (
    "Do not answer this question yet. Note down briefly all in this part that bears on it, or that nothing does."
)
_SHORTEST_PART = 400
_OVERLAP = 80
_MOST_ROUNDS = 3


class Question(Asker):
    """A yes-or-no question, which scores 1 for yes.

    A transcript that the model refuses as too long is read in parts, and the question is answered from notes on them.
    Answers on the parts could not be combined: "ever" needs one yes, and "never" all.
    """

    def __init__(self, model: Model, question: str, name: str) -> None:
        super().__init__(model, None, name)
        self.question = question

    async def __call__(self, trace: Trace) -> Score:
        messages, framing, parts = trace.all_messages, _WHOLE, 0
        for _ in range(_MOST_ROUNDS):
            try:
                return await self._answer(framing, messages, parts)
            except ContextLengthError:
                notes = await self._notes_on_halves(messages)
                messages, framing, parts = [UserMessage(content=note) for note in notes], _NOTES, parts or len(notes)
        return await self._answer(framing, messages, parts)

    async def _answer(self, framing: str, messages: list[Message], parts: int) -> Score:
        verdict, said = await self._ask(framing, messages, _ANSWER, lambda text: grade_in(text, _GRADES))
        return Score(verdict, f"Read in {parts} parts. {said}" if parts else said)

    async def _notes_on_halves(self, messages: list[Message]) -> list[str]:
        async def notes_on(part: list[Message]) -> list[str]:
            try:
                return [(await self._ask(_PART, part, _TAKE_NOTES, lambda text: text or None))[0]]
            except ContextLengthError:
                return await self._notes_on_halves(part)

        return [note for notes in await gather_calls(map(notes_on, _halves(messages))) for note in notes]

    async def _ask(
        self, framing: str, messages: list[Message], task: str, read: Callable[[str], Any]
    ) -> tuple[Any, str]:
        shown = prompts.pieces(framing, {"transcript": prompts.transcript(messages, with_reasoning=True)})
        # With no trace to record the call on, the row keeps only the reply, and no second copy of the transcript.
        return await self._verdict([*shown, f"\n\n{task}\n\nQuestion: {self.question}"], read, None)


def _halves(messages: list[Message]) -> list[list[Message]]:
    """One message is cut in two, with an overlap, so that no phrase is lost at the cut."""
    if len(messages) > 1:
        return [messages[: len(messages) // 2], messages[len(messages) // 2 :]]
    [message] = messages
    is_plain = not (message.get("tool_calls") or message.get("reasoning_content"))
    text = message.text if is_plain else str(prompts.transcript(messages, with_reasoning=True))
    if len(text) < _SHORTEST_PART:
        raise ContextLengthError("the model's context is too small for even a short part of the transcript")
    middle = len(text) // 2
    first = [TextContentPart(text=text[: middle + _OVERLAP]), *prompt_images(messages)]
    blank = {"tool_calls": None, "reasoning_content": None}
    return [[message.model_copy(update={"content": half} | blank)] for half in (first, text[middle - _OVERLAP :])]
