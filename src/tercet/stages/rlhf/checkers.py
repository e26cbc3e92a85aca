"""The built-in reward functions: 1 for an answer that matches its row's ground truth, else 0."""

import re
from fractions import Fraction
from typing import Any

TRUTH_COLUMNS = ("ground_truth", "answer", "solution")
DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A minus that follows a word or a number is a hyphen or a subtraction.
NUMBER = re.compile(rf"((?<![\w)])-)?({DIGITS})(?:/({DIGITS}))?", re.ASCII)
# One number and nothing else, but for `x =` before it and a unit after it.
LONE_NUMBER = re.compile(rf"(?:\w+ *= *)?{NUMBER.pattern}(?: +[a-zA-Z][a-zA-Z /]*(?:\^\{{?\d\}}?)?)?\.?", re.ASCII)
BOXED = re.compile(r"\\boxed\s*\{((?:[^{}]|\{[^{}]*\})*)\}")
SPELLINGS = (
    (r"\\?[$%]|\\[!,]|\*\*|\^\{?\\circ\}?|\u00b0", ""),
    (r"\{,\}", ","),
    (r"\u2212", "-"),
    (r"(?<=\d)(?=\\[dt]?frac)", " "),
    (r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}", r"\1/\2"),
    (r"\\(?:text|textbf|mathrm|mathbf)\{ *([^{}]*)\}", r" \1"),
    (r"\\ ", " "),
)
MAX_DIGITS = 1000


def numeric(prompts: list[str], answers: list[str], rows: list[dict[str, Any]]) -> list[float]:
    truths = [final_number(_truth(row), in_prose=False) for row in rows]
    if None in truths:
        raise ValueError("the ground truth is not one number; mend it, or use math_verify for expressions")
    return [float(final_number(answer) == truth) for answer, truth in zip(answers, truths, strict=True)]


def math_verify(prompts: list[str], answers: list[str], rows: list[dict[str, Any]]) -> list[float]:
    from math_verify import parse, verify

    # It finds LaTeX only between delimiters, and data sets often store the bare expression.
    truths = [parse(text if "$" in text or "\\boxed" in text else f"${text}$") for text in map(_truth, rows)]
    if not all(truths):
        raise ValueError("the ground truth holds no mathematics")
    return [float(verify(truth, parse(answer))) for answer, truth in zip(answers, truths, strict=True)]


def final_number(text: str, in_prose: bool = True) -> Fraction | None:
    """The number in the last `\\boxed{}`, else one that stands alone after `####`, else the last in the prose."""
    text = text.rpartition("</think>")[2].partition("<think>")[0]
    for pattern, plain in SPELLINGS:
        text = re.sub(pattern, plain, text)
    boxed = BOXED.findall(text)
    marked = [part.strip().partition("\n")[0] for part in text.split("####")[1:]]
    found = [m.groups("") for part in boxed[-1:] or marked or [text] if (m := LONE_NUMBER.fullmatch(part.strip()))]
    if in_prose and not boxed:
        found = found or NUMBER.findall(text)
    if not found or sum(map(len, found[-1])) > MAX_DIGITS:
        return None
    sign, above, below = (part.replace(",", "") for part in found[-1])
    return Fraction(sign + above) / Fraction(below or 1) if Fraction(below or 1) else None


def _truth(row: dict[str, Any]) -> str:
    columns = {str(key).strip().lower(): value for key, value in row.items()}
    if isinstance(nested := columns.get("reward_model"), dict):  # verl's layout
        columns |= nested
    for name in TRUTH_COLUMNS:
        if (value := columns.get(name)) is not None:
            text = f"{value:.15f}".rstrip("0").rstrip(".") if isinstance(value, float) else str(value)
            return text.rpartition("####")[2]
    raise ValueError(f"the row has no ground truth: none of the columns {', '.join(TRUTH_COLUMNS)}")
