"""Writes the synthetic sample treebank: English-like sentences from a small random grammar, in UD style."""

from __future__ import annotations

import random
from dataclasses import dataclass, field
from pathlib import Path

WORDS = {
    'NOUN': 'baker ferry lantern garden pilot river letter window teacher harbour violin orchard map clerk bridge '
    'kettle sailor market poem engine meadow doctor parcel tower',
    'PROPN': 'Lisbon Oslo Kyoto Nairobi Quito Zürich Hanoi Tallinn',
    'PRON': 'she he they we you someone',
    'VERB': 'found painted watched carried opened followed repaired visited sold described borrowed drew',
    'ADJ': 'old quiet bright narrow heavy green curious distant small patient',
    'ADV': 'slowly often never finally quietly again',
    'DET': 'the a this every that',
    'ADP': 'in near behind with from under',
    'SCONJ': 'because while before although',
    'CCONJ': 'and or',
}


@dataclass
class Phrase:
    form: str
    tag: str
    relation: str
    left: list[Phrase] = field(default_factory=list)
    right: list[Phrase] = field(default_factory=list)

    def words(self, head: Phrase | None = None) -> list[tuple[Phrase, Phrase | None]]:
        before, after = ([pair for child in side for pair in child.words(self)] for side in (self.left, self.right))
        return [*before, (self, head), *after]


class Grammar:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)

    def word(self, tag: str, relation: str) -> Phrase:
        return Phrase(self.random.choice(WORDS[tag].split()), tag, relation)

    def sometimes(self, chance: float) -> bool:
        return self.random.random() < chance

    def nominal(self, relation: str, depth: int, case: Phrase | None = None) -> Phrase:
        if self.sometimes(0.2):
            phrase = self.word('PRON' if relation == 'nsubj' else 'PROPN', relation)
        else:
            phrase = self.word('NOUN', relation)
            phrase.left = [self.word('DET', 'det')]
            while self.sometimes(0.3):
                phrase.left.append(self.word('ADJ', 'amod'))
            if depth < 3 and self.sometimes(0.15):
                phrase.right.append(self.nominal('nmod', depth + 1, Phrase('of', 'ADP', 'case')))
        phrase.left = [case, *phrase.left] if case else phrase.left
        return phrase

    def clause(self, relation: str, depth: int) -> Phrase:
        verb = self.word('VERB', relation)
        verb.left = [self.nominal('nsubj', depth)] + [self.word('ADV', 'advmod')] * self.sometimes(0.25)
        verb.right = [self.nominal('obj', depth)]
        while self.sometimes(0.3):
            verb.right.append(self.nominal('obl', depth, self.word('ADP', 'case')))
        if depth < 3 and self.sometimes(0.3):
            link, link_relation, relation = self.random.choice([('SCONJ', 'mark', 'advcl'), ('CCONJ', 'cc', 'conj')])
            other = self.clause(relation, depth + 1)
            other.left.insert(0, self.word(link, link_relation))
            verb.right.append(other)
        return verb

    def sentence(self, name: str) -> str:
        root = self.clause('root', 0)
        root.right.append(Phrase('.', 'PUNCT', 'punct'))
        words = root.words()
        numbers = {id(word): number for number, (word, _) in enumerate(words, 1)}
        forms = [word.form for word, _ in words]
        forms[0] = forms[0].capitalize()
        lines = [f'# sent_id = {name}', f'# text = {" ".join(forms)}']
        for number, (form, (word, head)) in enumerate(zip(forms, words, strict=True), 1):
            arc = numbers.get(id(head), 0)
            lines.append(
                f'{number}\t{form}\t{word.form}\t{word.tag}\t_\t_\t{arc}\t{word.relation}\t{arc}:{word.relation}\t_'
            )
        return '\n'.join(lines) + '\n\n'


if __name__ == '__main__':
    for seed, (split, count) in enumerate({'train': 300, 'dev': 60}.items()):
        grammar = Grammar(seed)
        text = ''.join(grammar.sentence(f'synthetic-{split}-{number}') for number in range(1, count + 1))
        Path(__file__).with_name(f'{split}.conllu').write_text(text, encoding='utf-8')
