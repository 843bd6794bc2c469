"""Seeded short questions whose answers a program can check.

A reply's first token comes from the dense prompt, so no answer is decided by one token.
"""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial
from random import Random

NAMES = ["Alice", "Bruno", "Carla", "David", "Elena", "Felix", "Grace", "Henry", "Irene", "Jonas"]
CITIES = ["Oslo", "Lima", "Cairo", "Dublin", "Tokyo", "Quito", "Perth", "Milan", "Dakar", "Hanoi"]
THINGS = ["lamp", "rope", "drum", "boat", "coat", "fork", "tent", "vase", "ring", "sofa", "kite"]

# A minus sign that follows a digit is a subtraction.
_NUMBER = re.compile(r"(?:(?<![\d)])[-−])?\d+(?:,\d{3})*(?:\.\d+)?")
_CODE = re.compile(r"\b[A-Z]+-\w+")


@dataclass(frozen=True)
class Question:
    text: str
    answer: str
    accepts: Callable[[str], bool]


def is_number(answer: int, given: Collection[int], reply: str) -> bool:
    """A reply may repeat the numbers that are `given`, and must name no other but the answer."""
    numbers = {float(n.replace(",", "").replace("−", "-")) for n in _NUMBER.findall(reply)}
    return numbers - set(given) == {answer}


def is_code(answer: str, reply: str) -> bool:
    return set(_CODE.findall(reply)) == {answer}


def is_text(answer: str, reply: str) -> bool:
    return reply.strip().removesuffix(".") == answer


def is_json(answer: str, reply: str) -> bool:
    """Spacing, the order of keys and a code fence are free."""
    try:
        return json.loads(re.sub(r"^```(json)?|```$", "", reply.strip())) == json.loads(answer)
    except ValueError:
        return False


def _sum(expression: str, answer: int, *given: int) -> Question:
    text = f"What is {expression}? Reply with only the number."
    return Question(text, str(answer), partial(is_number, answer, given))


def add(random: Random) -> Question:
    a, b = random.sample(range(1000, 10000), 2)
    return _sum(f"{a} + {b}", a + b, a, b)


def subtract(random: Random) -> Question:
    a, b = random.randrange(3000, 10000), random.randrange(100, 1000)
    return _sum(f"{a} - {b}", a - b, a, b)


def multiply(random: Random) -> Question:
    a, b = random.randrange(13, 100), random.randrange(12, 50)
    return _sum(f"{a} * {b}", a * b, a, b)


def scale(random: Random) -> Question:
    a, b = random.randrange(1000, 10000), random.randrange(3, 10)
    return _sum(f"{a} * {b}", a * b, a, b)


def add_three(random: Random) -> Question:
    a, b, c = random.sample(range(35, 100), 3)
    return _sum(f"{a} + {b} + {c}", a + b + c, a, b, c, a + b)


def _codes(random: Random, count: int) -> list[str]:
    """All begin alike, so that sparse tokens tell them apart."""
    return [f"K-{number}" for number in random.sample(range(100, 1000), count)]


def _lookup(facts: list[str], question: str, answer: str) -> Question:
    text = f"{' '.join(facts)}\n{question} Reply with only the code."
    return Question(text, answer, partial(is_code, answer))


def by_owner(random: Random) -> Question:
    pairs = [(name, thing) for name in random.sample(NAMES, 2) for thing in THINGS[:2]]
    pairs, codes, chosen = random.sample(pairs, 4), _codes(random, 4), random.randrange(4)
    facts = [f"{code} is {n}'s {thing}." for (n, thing), code in zip(pairs, codes, strict=True)]
    return _lookup(facts, "Which is {}'s {}?".format(*pairs[chosen]), codes[chosen])


def by_city(random: Random) -> Question:
    names, cities, codes = random.sample(NAMES, 3), random.sample(CITIES, 3), _codes(random, 3)
    facts = [f"{name} has ticket {code}." for name, code in zip(names, codes, strict=True)]
    facts += [f"{names[i]} lives in {cities[i]}." for i in random.sample(range(3), 3)]
    chosen = random.randrange(3)
    return _lookup(facts, f"Which ticket belongs to the person in {cities[chosen]}?", codes[chosen])


def latest(random: Random) -> Question:
    names, codes = random.sample(NAMES, 3), _codes(random, 5)
    facts = [f"{name} gets locker {code}." for name, code in zip(names, codes, strict=False)]
    lockers = dict(zip(names, codes, strict=False))
    for code in codes[3:]:
        name = random.choice(names)
        facts.append(f"Then {name} moves to {code}.")
        lockers[name] = code
    name = random.choice(names)
    return _lookup(facts, f"Which locker does {name} have now?", lockers[name])


def heaviest(random: Random) -> Question:
    weights = dict(zip(_codes(random, 4), random.sample(range(11, 99), 4), strict=True))
    facts = [f"{code} weighs {weight} kg." for code, weight in weights.items()]
    return _lookup(facts, "Which is the heaviest?", max(weights, key=weights.__getitem__))


def neighbour(random: Random) -> Question:
    codes, chosen = _codes(random, 6), random.randrange(1, 5)
    word, step = random.choice([("before", -1), ("after", 1)])
    question = f"Which comes just {word} {codes[chosen]}?"
    return _lookup([f"The queue is {', '.join(codes)}."], question, codes[chosen + step])


def _rewrite(
    instruction: str, answer: str, check: Callable[[str, str], bool] = is_text
) -> Question:
    return Question(f"{instruction}\nReply with only the result.", answer, partial(check, answer))


def reverse(random: Random) -> Question:
    things = random.sample(THINGS, 5)
    return _rewrite(f"Reverse this list: {', '.join(things)}", ", ".join(reversed(things)))


def sort(random: Random) -> Question:
    numbers = random.sample(range(10, 100), 6)
    given, answer = (", ".join(map(str, order)) for order in (numbers, sorted(numbers)[::-1]))
    return _rewrite(f"Sort from largest to smallest: {given}", answer)


def day(random: Random) -> Question:
    when = date(1950, 1, 1) + timedelta(random.randrange(27000))
    return _rewrite(f"Write {when:%B} {when.day}, {when.year} as DD/MM/YYYY.", f"{when:%d/%m/%Y}")


def shout(random: Random) -> Question:
    things = random.sample(THINGS, 4)
    instruction = f"Write in capitals, joined by hyphens: {' '.join(things)}"
    return _rewrite(instruction, "-".join(things).upper())


def record(random: Random) -> Question:
    (name, other), (old, new) = random.sample(NAMES, 2), random.sample(CITIES, 2)
    age, years = random.randrange(20, 70), random.randrange(2, 10)
    instruction = (
        f"{other}'s friend {name} left {old} for {new} {years} years ago, and is now {age}. "
        "Describe the one who moved as JSON with the keys name, age and city."
    )
    return _rewrite(instruction, json.dumps({"name": name, "age": age, "city": new}), is_json)


Template = Callable[[Random], Question]
KINDS: dict[str, list[Template]] = {
    "arithmetic": [add, subtract, multiply, scale, add_three],
    "extraction": [by_owner, by_city, latest, heaviest, neighbour],
    "format": [reverse, sort, day, shout, record],
}


def draw(template: Template, count: int) -> list[Question]:
    """All different. A larger count only adds to the end."""
    random, found = Random(template.__name__), {}
    for _ in range(100 * count):
        question = template(random)
        found.setdefault(question.text, question)
        if len(found) == count:
            return list(found.values())
    raise SystemExit(f"the template {template.__name__} does not have {count} questions")
