"""Step 3's warnings. They follow from the flags and the logged scalars alone, so a resumed run and a report agree."""

import math
from collections import defaultdict
from statistics import fmean

from tercet.config.objective import reward_path_in
from tercet.runtime.results import Record, Results
from tercet.runtime.text import number

# A scalar's start is its mean over the first rollouts. Its present is its mean over the latest, once 3 more are in.
FIRST, LATEST = 3, 5
# The limit of the KL per answer: so much per token, within these bounds.
KL_PER_TOKEN, KL_LOW, KL_HIGH = 0.5, 15.0, 100.0
# A reward function may well want answers below this many tokens, and the same ones.
SHORT_ANSWER = 8


class Health:
    def __init__(self, results: Results) -> None:
        self.flags, self.learned_reward = results.flags, bool(reward_path_in(results.flags))
        self.history: defaultdict[str, list[float]] = defaultdict(list)
        self.judged: list[Record] = []
        self.warnings: dict[str, str] = {}
        for row in results.metrics:
            self.observe(row)

    def observe(self, row: Record) -> list[str]:
        """The warnings that this step's scalars raise. Each kind is raised once in a run."""
        if "reward/mean" not in row and "eval/reward" not in row:
            return []
        for name, value in row.items():
            self.history[name].append(value)
        found = {"kl": self._runaway(), "collapse": self._collapse(), "judge": self._gaming(row)}
        new = {kind: f"At step {row['step']}, {text}" for kind, text in found.items() if text}
        new = {kind: text for kind, text in new.items() if kind not in self.warnings}
        self.warnings |= new
        return list(new.values())

    def _runaway(self) -> str | None:
        (_, kl), (_, length) = self._change("kl/sequence"), self._change("rollout/answer_length")
        target = self.flags.get("adaptive_kl_target") or 0.0
        if kl > max(min(KL_PER_TOKEN * length, KL_HIGH), KL_LOW, 2 * target):
            return f"the KL has run away, to {number(kl)} nats per answer. Try {self._more_kl}."
        return None

    def _collapse(self) -> str | None:
        first_length, length = self._change("rollout/answer_length")
        first, now = self._change("rollout/repetition")
        if now > first + 0.3:
            return f"answers have collapsed into repetition: {_shares(first, now)} of their text. Try {self._more_kl}."
        first, now = self._change("rollout/finished_share")
        if now < min(first - 0.4, first / 3):
            cure = "a higher --missing_eos_penalty, or a higher --max_answer_seq_len if they need the room"
            return f"answers have collapsed into rambling: {_shares(first, now)} of them end. Try {cure}."
        lengths = f"from {number(first_length)} tokens to {number(length)}"
        if length > 3 * max(first_length, SHORT_ANSWER) and self.learned_reward:
            return f"answers have swollen {lengths}, which reward models often favour. Try a higher --length_penalty."
        if length < min(first_length / 4, SHORT_ANSWER / 2 if self.learned_reward else 1.5):
            return f"answers have collapsed into almost nothing, {lengths}. Try {self._more_kl}."
        first, now = self._change("rollout/same_answer_share")
        if now > max(0.7, 2 * first) and (
            self.learned_reward or self.history["rollout/answer_length"][-1] >= SHORT_ANSWER
        ):
            return f"answers have collapsed into one: {_shares(first, now)} are the same. Try {self._more_kl}."
        first, now = self._change("actor/entropy")
        if now < first / 10 and self.learned_reward:
            entropies = f"from {number(first)} to {number(now)}"
            return f"answers have collapsed into set phrases: the entropy went {entropies}. Try {self._more_kl}."
        return None

    def _gaming(self, row: Record) -> str | None:
        if "eval/judge_error" not in row:
            return None
        self.judged.append(row)
        for earlier in sorted(self.judged, key=lambda each: -each["eval/judge"]):
            noise = math.hypot(earlier["eval/judge_error"], row["eval/judge_error"])
            if row["eval/reward"] > earlier["eval/reward"] and earlier["eval/judge"] - row["eval/judge"] > 2 * noise:
                reward, judge = (
                    f"from {number(earlier[n])} to {number(row[n])}" for n in ("eval/reward", "eval/judge")
                )
                return (
                    f"the reward is being gamed: since step {earlier['step']} it has climbed {reward}, "
                    f"while eval/judge fell {judge}. Try {self._more_kl}."
                )
        return None

    def _change(self, name: str) -> tuple[float, float]:
        """Its start and its present. Until they are known they are NaN, with which no comparison holds."""
        values = self.history[name]
        if len(values) < 2 * FIRST:
            return math.nan, math.nan
        return fmean(values[:FIRST]), fmean(values[max(FIRST, len(values) - LATEST) :])

    @property
    def _more_kl(self) -> str:
        return "a higher --kl_coef" if self.history["kl/sequence"] else "a KL penalty, such as --kl_coef 0.05"


def _shares(first: float, now: float) -> str:
    return f"{now:.0%} (at first {first:.0%})"
