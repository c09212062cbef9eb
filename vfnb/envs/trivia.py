"""Short questions that a very small model often gets right: rows, one reward, one turn."""

import re

import vfnb as vf

QUESTIONS: list[tuple[str, list[str]]] = [
    ("What is the capital of France?", ["Paris"]),
    ("What color is a ripe banana?", ["yellow"]),
    ("Which animal is the tallest?", ["giraffe", "giraffes"]),
    ("What is the capital of Egypt?", ["Cairo"]),
    ("Which ocean is the largest?", ["Pacific"]),
    ("What color is snow?", ["white"]),
    ("How many legs does a spider have?", ["eight", "8"]),
    ("What is a baby cat called?", ["kitten", "kittens"]),
    ("What is the capital of Japan?", ["Tokyo"]),
    ("What color is grass?", ["green"]),
    ("Which insect makes honey?", ["bee", "bees", "honeybee", "honeybees"]),
    ("Which planet is closest to the Sun?", ["Mercury"]),
    ("What is the capital of Canada?", ["Ottawa"]),
    ("What color is coal?", ["black"]),
    ("What is the opposite of hot?", ["cold"]),
    ("Which planet is the largest in the solar system?", ["Jupiter"]),
    ("What is the capital of Australia?", ["Canberra"]),
    ("What color is a ripe strawberry?", ["red"]),
    ("Which land animal is the fastest?", ["cheetah", "cheetahs"]),
    ("How many days are in a week?", ["seven", "7"]),
    ("What is the capital of Spain?", ["Madrid"]),
    ("Which language is spoken in Brazil?", ["Portuguese"]),
    ("Which animal says moo?", ["cow", "cows", "cattle"]),
    ("Which month comes after March?", ["April"]),
]

# Words that answer the same kind of question. A reply that offers two of a kind has not chosen.
KINDS = [
    # Capitals, and other large cities of the countries that are asked about.
    "Paris Cairo Tokyo Ottawa Canberra Madrid Lyon Marseille Toulouse Bordeaux Lille Nantes Strasbourg Versailles "
    "Cannes Alexandria Giza Luxor Aswan Memphis Osaka Kyoto Yokohama Nagoya Sapporo Kobe Hiroshima Nara Toronto "
    "Montreal Vancouver Quebec Calgary Edmonton Winnipeg Halifax Sydney Melbourne Brisbane Perth Adelaide Darwin "
    "Hobart Barcelona Seville Valencia Bilbao Malaga Granada Toledo Zaragoza London Berlin Rome Milan Lisbon Brussels "
    "Amsterdam Vienna Geneva Zurich Bern Munich Dublin Athens Oslo Stockholm Copenhagen Helsinki Warsaw Prague "
    "Budapest Moscow Istanbul Ankara Baghdad Tehran Riyadh Dubai Delhi Mumbai Beijing Shanghai Seoul Bangkok Jakarta "
    "Nairobi Lagos Washington York Chicago Lima Brasilia Wellington Auckland",
    "yellow white green black red blue orange purple violet pink brown gray grey gold silver beige",
    "giraffe cheetah cow cattle elephant lion tiger leopard jaguar panther horse zebra camel moose bear whale ostrich "
    "falcon eagle gazelle antelope pronghorn greyhound rabbit hare kangaroo rhino hippo gorilla dog cat sheep goat pig "
    "duck chicken donkey buffalo",
    "Pacific Atlantic Indian Arctic Southern Antarctic",
    "two three four five six seven eight nine ten eleven twelve fourteen " + " ".join(map(str, range(1, 32))),
    "kitten kitty puppy pup cub calf foal chick lamb joey",
    "bee honeybee wasp hornet ant butterfly moth beetle fly termite ladybug mosquito",
    "Mercury Venus Earth Mars Jupiter Saturn Uranus Neptune Pluto",
    "cold warm cool chilly freezing frozen icy mild wet",
    "Portuguese Spanish English French German Italian Dutch Chinese Japanese",
    "January February March April May June July August September October November December",
]


def words(text: str) -> list[str]:
    """In lower case, and without a plural's s, so that "Spiders" matches "spider"."""
    found = re.findall(r"-?\d+(?:[.,]\d+)*|[^\W_]+", re.sub("n['’]t", " not", text.lower()))
    return [word.removesuffix("s") if len(word) > 2 else word for word in found]


ANSWERS = {word for _, answers in QUESTIONS for word in words(" ".join(answers))}
# Words that say nothing about a candidate.
FILLER = {
    *words("a an the this that it it's is are was be has have does do of on in to with as and too also instead then"),
    *words("what which how many though one i my think guess say answer correct right final boxed"),
    *words("would could might actually probably possibly maybe perhaps"),
}
DENIALS = set(words("not no never nor neither except wrong incorrect"))
HEDGES = set(words("maybe perhaps either"))
COMPARISONS = set(words("than unlike near before after followed"))
NOISE = re.compile(r"\bno(?:ne)? other than\b|^\d\. ", re.IGNORECASE | re.MULTILINE)
SENTENCE_END = re.compile(r"(?:[!?\n]|\.(?!\d))(?!\W{0,9}or\b)", re.IGNORECASE)
CLAUSE_END = re.compile(r"(?:[;:()]|,(?!\d)|\b(?:but|while|whereas)\b)(?!\W{0,9}or\b)", re.IGNORECASE)
TAKEN_BACK = re.compile(
    r"\b(?:wait|oops|kidding|wrong|incorrect|mistaken?|scratch that|take (?:that|it) back|never mind|i meant?"
    r"|second thoughts?|not (?:sure|right|correct|true|really|it)|don['’]t know)\b|^\W*(?:actually\W+)?no\s*(?:,|$)",
    re.IGNORECASE,
)
# Stands for a guess that is not a candidate: a hedge, a retraction, or an answer of some other kind.
UNSURE = "?"
# A later candidate that takes more words than this to get to belongs to a remark.
ASIDE = 3


class Guesses:
    """The guesses in a reply, in order. It is not told the answer, so no wording earns a second chance."""

    def __init__(self, reply: str, question: str, candidates: set[str]) -> None:
        self.topic = set(words(question)) - FILLER
        self.candidates = candidates - self.topic
        self.found: list[str] = []
        for sentence in SENTENCE_END.split(NOISE.sub("", reply)):
            self.read_sentence(sentence)

    def read_sentence(self, sentence: str) -> None:
        self.aside, said = 0, set(words(sentence))
        for clause in CLAUSE_END.split(sentence):
            if self.found and TAKEN_BACK.search(clause):
                self.found.append(UNSURE)
            self.read_clause(words(clause))
        # It has restated the question, and answered with no candidate.
        if not self.found and self.topic <= said and said - self.topic - FILLER and not said & DENIALS:
            self.found.append(UNSURE)

    def read_clause(self, clause: list[str]) -> None:
        if "answer" in clause or self.topic <= set(clause):
            self.aside = 0
        clause = [word for word in clause if word not in self.topic]
        for position, word in enumerate(clause):
            if word in self.candidates:
                self.read_candidate(word, clause[max(position - 4, 0) : position], clause[position + 1 : position + 9])
            elif word not in FILLER:
                self.aside += 1

    def read_candidate(self, word: str, before: list[str], after: list[str]) -> None:
        if DENIALS.intersection(before + after[:2]):
            if word in self.found:
                self.found.append(UNSURE)
            return
        # After the first, a candidate with more said about it is a remark, as in "yellow with brown spots".
        rest = [one for one in after if one not in FILLER]
        is_remark = self.found and (self.aside > ASIDE or not self.candidates.issuperset(set(rest) - {"or"}))
        if is_remark or COMPARISONS.intersection(before[-3:]):
            return
        self.found.append(word)
        self.aside = 0
        if "or" in rest[:1] + [one for one in before if one not in FILLER][-1:] or HEDGES.intersection(before):
            self.found.append(UNSURE)


def correct(reply: str, prompt: str, answer: list[str]) -> vf.Score:
    """1 if the reply's only guess is an accepted answer, and is not taken back.

    A guess is a word of the answer's kind, such as a city, or another question's answer. Looking for the answer
    anywhere in the reply would be simpler, but would pay a list of every city, as `env.audit()` shows.
    """
    accepted = set(words(" ".join(answer)))
    kinds = [kind for kind in map(words, KINDS) if accepted.intersection(kind)]
    found = Guesses(vf.extract.without_thinking(reply) or "", prompt, ANSWERS.union(accepted, *kinds)).found
    if not found or UNSURE in found:
        return vf.Score(0, "no single, firm guess")
    return vf.Score(accepted.issuperset(found), f"guessed {', '.join(dict.fromkeys(found))}")


def load() -> vf.Env:
    """24 questions with one-word answers. The reward is 1 or 0."""
    rows = [{"prompt": question, "answer": answers} for question, answers in QUESTIONS]
    return vf.Env(rows, rewards=[correct], system_prompt="Answer briefly.", name="trivia")
