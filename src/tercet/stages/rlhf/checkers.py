"""The built-in reward functions: 1 for an answer that matches its row's ground truth, else 0."""

import re
from fractions import Fraction
from typing import Any

TRUTH_COLUMNS = ("ground_truth", "answer", "solution")
DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A minus that follows a word or a number is a hyphen or a subtraction.
NUMBER = re.compile(rf"((?<![\w)])-)?({DIGITS})(?:/({DIGITS}))?")
BOXED = re.compile(r"\\boxed\s*\{((?:[^{}]|\{[^{}]*\})*)\}")
LATEX_FRACTION = re.compile(r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}")
MAX_DIGITS = 1000


def numeric(prompts: list[str], answers: list[str], rows: list[dict[str, Any]]) -> list[float]:
    truths = [final_number(_truth(row)) for row in rows]
    if None in truths:
        raise ValueError("the ground truth holds no number")
    return [float(final_number(answer) == truth) for answer, truth in zip(answers, truths, strict=True)]


def math_verify(prompts: list[str], answers: list[str], rows: list[dict[str, Any]]) -> list[float]:
    from math_verify import parse, verify

    # It finds LaTeX only between delimiters, and data sets often store the bare expression.
    truths = [parse(text if "$" in text or "\\boxed" in text else f"${text}$") for text in map(_truth, rows)]
    if not all(truths):
        raise ValueError("the ground truth holds no mathematics")
    return [float(verify(truth, parse(answer))) for answer, truth in zip(answers, truths, strict=True)]


def final_number(text: str) -> Fraction | None:
    """The number in the last `\\boxed{}`, else the first after the last `####`, else the last in the text."""
    text = text.rpartition("</think>")[2].replace("\u2212", "-").replace("{,}", ",")
    text = re.sub(r"\\?\$|\\!", "", LATEX_FRACTION.sub(r"\1/\2", text))
    if boxed := BOXED.findall(text):
        found = NUMBER.findall(boxed[-1])[-1:]
    else:
        # Markdown headings also begin with ####, so only one that a number follows counts.
        marked = [m.groups("") for part in text.split("####")[1:] if (m := NUMBER.fullmatch(_first_line(part)))]
        found = (marked or NUMBER.findall(text))[-1:]
    if not found or sum(map(len, found[0])) > MAX_DIGITS:
        return None
    sign, above, below = (part.replace(",", "") for part in found[0])
    return Fraction(sign + above) / Fraction(below or 1) if Fraction(below or 1) else None


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0].strip().rstrip(".")


def _truth(row: dict[str, Any]) -> str:
    columns = {str(key).strip().lower(): value for key, value in row.items()}
    if isinstance(nested := columns.get("reward_model"), dict):  # verl's layout
        columns |= nested
    for name in TRUTH_COLUMNS:
        if (value := columns.get(name)) is not None:
            text = f"{value:.15f}".rstrip("0").rstrip(".") if isinstance(value, float) else str(value)
            return text.rpartition("####")[2]
    raise ValueError(f"the row has no ground truth: none of the columns {', '.join(TRUTH_COLUMNS)}")
