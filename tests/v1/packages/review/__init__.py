"""Two roles: an author answers twice, a critic rates each answer, and finalize hands the ratings out."""

import verifiers.v1 as vf


class QuestionData(vf.TaskData):
    answer: str
    state: str = "open"


class Question(vf.Task[QuestionData]):
    @vf.reward(weight=2)
    async def right(self, trace: vf.Trace[QuestionData], runtime: vf.Runtime, answer: str = "left alone") -> float:
        return float(answer == "left alone" and trace.last_reply == self.data.answer)

    @vf.metric
    async def shape(self, task, trace) -> dict[str, float]:
        return {
            "branches": trace.num_branches,
            "transcript": len(trace.transcript),
            "spoke_last": trace.last_message.role == "assistant",
            "dropped": trace.is_dropped,
            "open": task.state == "open",
        }


class Rating(vf.Task[vf.TaskData]):
    @vf.reward
    async def is_a_number(self, trace) -> float:
        return float(trace.last_reply.isdigit())


class ReviewConfig(vf.EnvConfig):
    author: vf.AgentConfig = vf.AgentConfig(max_turns=2, sampling=vf.SamplingConfig(temperature=0.3))
    critic: vf.AgentConfig = vf.AgentConfig(model="critic")
    scale: int = 10


class ReviewEnv(vf.Env[ReviewConfig]):
    async def setup(self, agents):
        agents.critic.trainable = False

    async def run(self, task, agents):
        async with agents.author.interaction(task) as chat:
            await chat.turn()
            second = await chat.turn("Are you sure?")
            chat.trace.record_metric("cut_off", (await chat.turn("Really?")).terminated)
        await agents.critic.run(Rating(vf.TaskData(prompt=f"Rate: {second.last_reply}")))

    async def finalize(self, task, episode):
        [author], [critic] = episode.by_agent["author"], episode.by_agent["critic"]
        author.record_reward("rating", int(critic.last_reply) / self.config.scale, weight=0.5)
        author.record_metrics({"turns_in_all": episode.num_turns, "critic_failed": critic.has_error})


class ReviewTasksetConfig(vf.TasksetConfig):
    sizes: list[int] = [1, 2]  # noqa: RUF012


class ReviewTaskset(vf.Taskset[Question, ReviewTasksetConfig]):
    def load(self):
        for size in self.config.sizes:
            row = {"prompt": f"What is {size} + 1?", "answer": str(2 * size), "a_column_with_no_field": 1}
            yield Question(QuestionData(**row), self.config.task)


__all__ = ["ReviewEnv", "ReviewTaskset"]
