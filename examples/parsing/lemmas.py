"""Lemmas as classes. The rule `lower:3:y` makes a word lower case, cuts three letters off, and adds y."""

from collections.abc import Sequence
from os.path import commonprefix

CASES = {'lower': str.lower, 'same': str, 'capital': str.capitalize}


def rules_of(lemmas: Sequence[str], words: Sequence[str]) -> list[str]:
    return [rule_of(lemma, word) for lemma, word in zip(lemmas, words, strict=True)]


def lemmas_of(rules: Sequence[str], words: Sequence[str]) -> list[str]:
    return [lemma_of(rule, word) for rule, word in zip(rules, words, strict=True)]


def rule_of(lemma: str, word: str) -> str:
    if lemma == '_' != word:
        return '_'
    n_shared = {case: len(commonprefix([change(word), lemma])) for case, change in CASES.items()}  # noqa: RUF071
    case = max(n_shared, key=n_shared.__getitem__)
    return f'{case}:{len(CASES[case](word)) - n_shared[case]}:{lemma[n_shared[case] :]}'


def lemma_of(rule: str, word: str) -> str:
    """A rule that does not fit the word leaves it as it is."""
    case, n_cut, ending = rule.split(':', 2)
    cased = CASES[case](word)
    lemma = cased[: len(cased) - int(n_cut)] + ending if int(n_cut) <= len(cased) else ''
    return ' '.join(lemma.split()) or word
