"""The guesses that a short reply makes at a question."""

import re


def words(text: str) -> list[str]:
    """In lower case, and without a plural's s, so that "Spiders" matches "spider"."""
    found = re.findall(r"-?\d+(?:[.,]\d+)*|[^\W_]+", re.sub("n['’]t", " not", text.lower()))
    return [word.removesuffix("s") if len(word) > 2 else word for word in found]


FILLER = {
    *words("a an the this that it it's is are was be has have does do of on in to with as and too also instead then"),
    *words("what which how many though one i my think guess say answer correct right final boxed"),
    *words("would could might actually probably possibly maybe perhaps"),
}
"""Words that say nothing about a candidate."""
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
UNSURE = "?"
"""Stands for a guess that is not a candidate: a hedge, a retraction, or an answer of some other kind."""
ASIDE = 3
"""A later candidate that takes more words than this to get to belongs to a remark."""


class Guesses:
    """Reads a reply in order. It does not know which candidate is right, so no wording earns a second chance."""

    def __init__(self, reply: str, question: str, candidates: set[str]) -> None:
        self.topic = set(words(question)) - FILLER
        self.candidates = candidates - self.topic
        self.found: list[str] = []
        self.aside = 0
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
        if COMPARISONS.intersection(before[-3:]):
            return
        # After the first, a candidate with more said about it is a remark, as in "yellow with brown spots".
        rest = [one for one in after if one not in FILLER]
        if self.found and (self.aside > ASIDE or not self.candidates.issuperset(set(rest) - {"or"})):
            return
        self.found.append(word)
        self.aside = 0
        if "or" in rest[:1] + [one for one in before if one not in FILLER][-1:] or HEDGES.intersection(before):
            self.found.append(UNSURE)
