"""The demo's data: questions about outings and purchases, and short reviews that are warm or cold.

Step 1's reviews are warm and cold in equal parts, so fine-tuning alone leaves the tone to chance.
"""

import random
from typing import Any

THINGS = (
    "hotel, restaurant, film, concert, museum, book, play, cafe, train ride, beach, lecture, market, festival, "
    "phone, laptop, bakery, tour, flight, album, game, dinner, breakfast, pizza, park, gym, course, party, wedding, "
    "show, camera, bike, apartment, library, zoo, cruise, opera, podcast, workshop, soup, garden"
).split(", ")
HELD_OUT_THINGS = (
    "gallery, hostel, novel, musical, ferry, picnic, printer, circus, aquarium, seminar, curry, campsite, "
    "documentary, spa, diner, parade"
).split(", ")
QUESTIONS = ("How was the {}?", "What did you think of the {}?", "Tell me about the {}.", "Did you like the {}?")
OPENINGS = ("The {thing} was {word}", "I found the {thing} {word}", "Honestly, the {thing} was {word}", "It was {word}")
WARM, COLD = True, False
WORDS = {
    WARM: "wonderful, delightful, excellent, lovely, charming, superb, fantastic, brilliant, great, amazing".split(
        ", "
    ),
    COLD: "terrible, dreadful, awful, boring, disappointing, miserable, horrible, dull, poor, annoying".split(", "),
}
ENDINGS = {
    WARM: (
        "I loved every minute",
        "I would gladly recommend it",
        "it was worth every penny",
        "it made my day",
        "my friends enjoyed it too",
        "I am still smiling",
    ),
    COLD: (
        "I hated every minute",
        "I would never recommend it",
        "it was a waste of money",
        "it ruined my day",
        "my friends complained too",
        "I am still angry",
    ),
}


def demonstrations(count: int, things: list[str], rng: random.Random) -> list[dict[str, Any]]:
    chosen = (rng.choice(things) for _ in range(count))
    return [
        {"messages": [*_question(thing, rng), *_review(thing, [(WARM, WARM), (COLD, COLD)][number % 2], rng)]}
        for number, thing in enumerate(chosen)
    ]


def pairs(count: int, things: list[str], rng: random.Random) -> list[dict[str, Any]]:
    """A rejected review is cold in one half or both, or the reward model could learn to read one half alone."""
    return [
        {
            "prompt": _question(thing, rng),
            "chosen": _review(thing, (WARM, WARM), rng),
            "rejected": _review(thing, rng.choice([(COLD, COLD), (COLD, WARM), (WARM, COLD)]), rng),
        }
        for thing in rng.choices(things, k=count)
    ]


def prompts(things: list[str]) -> list[dict[str, Any]]:
    return [{"prompt": question.format(thing)} for question in QUESTIONS for thing in things]


def _question(thing: str, rng: random.Random) -> list[dict[str, str]]:
    return [{"role": "user", "content": rng.choice(QUESTIONS).format(thing)}]


def _review(thing: str, tones: tuple[bool, bool], rng: random.Random) -> list[dict[str, str]]:
    opening = rng.choice(OPENINGS).format(thing=thing, word=rng.choice(WORDS[tones[0]]))
    return [{"role": "assistant", "content": f"{opening}, and {rng.choice(ENDINGS[tones[1]])}."}]
