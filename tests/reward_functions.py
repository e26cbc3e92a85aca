"""What the tests give to --reward_fn."""

from tercet.tools import reviews


def warm(prompts, answers, rows):
    return [any(word in answer for word in reviews.WORDS[reviews.WARM]) for answer in answers]


def length(prompts, answers, rows):
    return [len(answer) / 10 for answer in answers]


def from_row(prompts, answers, rows):
    assert prompts == [row["prompt"] for row in rows]
    assert not any("<eos>" in answer for answer in answers)
    return [row["worth"] for row in rows]


def divides(prompts, answers, rows):
    return [1 / row["worth"] for row in rows]


def not_a_number(prompts, answers, rows):
    return [row["worth"] or float("nan") for row in rows]


def too_few(prompts, answers, rows):
    return [0.0] * (len(rows) - 1)


def by_index(prompts, answers, rows):
    return dict.fromkeys(range(len(rows)), 1.0)
