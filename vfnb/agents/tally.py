"""What an attempt has used, against its limits."""

from dataclasses import dataclass

from vfnb.agents.config import AgentConfig
from vfnb.records.calls import Usage


@dataclass
class UsageCount:
    """Running totals; counting the graph again each turn would be quadratic."""

    turns: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    last: Usage | None = None

    def add(self, usage: Usage | None) -> None:
        self.turns += 1
        if usage:
            self.input_tokens += max(0, usage.input_tokens - (self.last.total_tokens if self.last else 0))
            self.output_tokens += usage.completion_tokens
            self.last = usage

    def limit_reached(self, config: AgentConfig) -> str | None:
        for name, limit, used in (
            ("max_turns", config.max_turns, self.turns),
            ("max_input_tokens", config.max_input_tokens, self.input_tokens),
            ("max_output_tokens", config.max_output_tokens, self.output_tokens),
            ("max_total_tokens", config.max_total_tokens, self.input_tokens + self.output_tokens),
        ):
            if limit is not None and used >= limit:
                return name
        return None
